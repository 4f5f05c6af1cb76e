"""The ψ_vis that made a data set of features. A network may read those only if it has the same."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from model import MMSLT, freeze
from support.errors import UserError
from support.reading import arrays, manifest
from support.reading.clips import Clip
from support.reading.file_cache import FileCache
from support.runs.checkpoint import Checkpoint, checksum, read_header
from support.runs.header import Header

STAGE = "extract"
PREFIX = "psi_vis."
FLAGS = ("backbone", "imagenet", "image_size", "fit")  # that extraction settles for training
SETTINGS = (*FLAGS, "frame_rate", "aspect")
PICTURE_SETTINGS = ("image_size", "fit", "aspect")  # that decide what ψ_vis sees of a frame


def visual_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of ψ_vis, among a network's."""
    return {name: tensors[name] for name in tensors if name.startswith(PREFIX)}


def visual_checksum(tensors: Mapping[str, Tensor]) -> int:
    return checksum(visual_tensors(tensors))


@dataclass(frozen=True)
class Extractor:
    path: Path
    checksum: int  # of its weights

    @classmethod
    def of(cls, folder: Path) -> "Extractor | None":
        """None if the folder is not one of tools.extract."""
        listing = manifest.manifest_in(folder)
        if listing is None:
            return None
        path = folder / manifest.PSI_VIS_FILE
        if not path.is_file():
            raise UserError(f"{folder} lacks its {path.name}; copy the whole folder.")
        return cls(path, listing.psi_vis)

    @functools.cached_property
    def header(self) -> Header:
        return read_header(self.path)

    def is_in(self, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> bool:
        """Whether a network with these tensors and settings would make the very same features."""
        own = self.header.settings
        sees_the_same = all(settings.get(name) == own[name] for name in PICTURE_SETTINGS)
        return sees_the_same and visual_checksum(tensors) == self.checksum

    def load_into(self, model: MMSLT) -> None:
        """Training never runs it. The checkpoint holds it, so that it can translate a video."""
        tensors = Checkpoint.read(self.path, STAGE).tensors
        model.load_state_dict(tensors, strict=False)
        if visual_checksum(model.state_dict()) != self.checksum:
            raise UserError(f"{self.path} is not the ψ_vis of these features and this network.")
        freeze(model.psi_vis)


def check_model_reads(clip: Clip, model: MMSLT, cache: FileCache) -> None:
    """Refuse a clip of another kind than the model takes, or features of another ψ_vis."""
    if not model.config.video:  # it reads only descriptions
        return

    width = model.config.feature_width
    if width is not None and not clip.is_features:
        cause = "this model was trained on .npy features, and has no ψ_vis"
        raise clip.error(f"{cause}, so it cannot translate {clip.path}.")
    if width is not None and arrays.open_array(clip.path).shape[1] != width:
        raise clip.error(f"{clip.path} does not have the {width} features that this model takes.")
    if width is not None or not clip.is_features:
        return

    parent = clip.path.absolute().parent

    def is_from_own_psi_vis() -> bool:
        extractor = Extractor.of(parent.parent) if parent.name == manifest.V_FOLDER else None
        return extractor is not None and extractor.is_in(model.state_dict(), vars(model.config))

    if not cache.once(("extractor", parent), is_from_own_psi_vis):
        cause = f"{clip.path} is not from this model's ψ_vis"
        raise clip.error(f"{cause}; give the video, or run tools.extract with its --checkpoint.")
