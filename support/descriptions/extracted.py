"""The descriptions in a folder of tools.extract, which has their features and not their texts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from support.errors import UserError
from support.reading import arrays
from support.reading.clips import Clip
from support.reading.manifest import D_FOLDER, Manifest


class ExtractedDescriptions:
    """It reads as a Store does."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        if manifest.descriptions is None:
            advice = "extract again with --descriptions-from, or train with --no-descriptions"
            raise UserError(f"{folder} was extracted without descriptions; {advice}.")
        self.path = folder / D_FOLDER
        self.settings = manifest.descriptions
        self.encoder = str(manifest.encoder)

    def check(self, clips: Sequence[Clip]) -> None:
        for clip in clips:
            file = self.path / clip.path.name
            if not file.is_file() or len(arrays.open_array(file)) != clip.frames:
                cause = f"{self.path.parent} has no descriptions for {clip.name}"
                raise UserError(f"{cause}; describe its {clip.split} split, and extract again.")

    def features(self, clip: Clip) -> np.ndarray:
        return arrays.read_rows(self.path / clip.path.name, range(clip.frames))

    def texts(self, clip: Clip) -> list[str]:
        return [""] * clip.frames
