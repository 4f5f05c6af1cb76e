"""The folder that tools.extract writes, and the file in it that lists the clips.

mmslt-features.json       the manifest. It is written last, so all that it lists is there.
psi_vis.safetensors       the ψ_vis that made the features, and its settings, as a checkpoint
V/STAMP.npy               a clip's V, float16 (T, C), named by the checksum of its frames
D/STAMP.npy               its D, float16 (T, C̄)
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from support import files
from support.errors import UserError
from support.reading.clips import Entry

FORMAT = 1
FILE = "mmslt-features.json"
PSI_VIS_FILE = "psi_vis.safetensors"
V_FOLDER = "V"
D_FOLDER = "D"


class Unfinished(UserError):
    """The folder has no manifest that can be read. The same command writes one."""


@dataclass(frozen=True)
class Listed:
    name: str
    split: str
    text: str
    file: str  # its name in both folders
    frames: int
    footage: tuple[int, int, int]  # the frames that it was made from, as a Stretch


@dataclass(frozen=True)
class Manifest:
    lang: str
    frame_rate: float | None  # that every clip was brought to
    psi_vis: int  # the checksum of its weights
    descriptions: dict[str, Any] | None  # describe.py's settings
    encoder: str | None  # ψ_de and its pooling
    limit: int | None  # if it holds only the first clips of each split
    counts: dict[str, int]  # by split, how many clips the data set has in all
    skipped: dict[str, list[str]]  # by split, the names of the clips that were left out
    clips: list[Listed]

    def entries(self, folder: Path, split: str | None) -> list[Entry]:
        entries = []
        for clip in self.clips:
            entry = Entry(
                name=clip.name,
                path=folder / V_FOLDER / clip.file,
                text=clip.text,
                split=clip.split,
                where=f"{folder / FILE}, clip {clip.name}",
                fps=self.frame_rate,
                listed_frames=clip.frames,
                footage=clip.footage,
            )
            if split in (None, clip.split):
                entries.append(entry)
        return entries

    def write(self, folder: Path) -> None:
        stored = {"format": FORMAT} | asdict(self)
        files.write(folder / FILE, json.dumps(stored, indent=1))


def manifest_in(folder: Path) -> Manifest | None:
    """None if the folder is not one of tools.extract."""
    path = folder / FILE
    if not path.is_file():
        if (folder / PSI_VIS_FILE).is_file():
            raise Unfinished(f"{folder} is not fully extracted; run the same tools.extract again.")
        return None

    try:
        stored = json.loads(files.read_text(path))
        if stored.pop("format") > FORMAT:
            raise UserError(f"{path} has a newer format than this release's; update mmslt.")
        clips = []
        for clip in stored.pop("clips"):
            clips.append(Listed(**clip | {"footage": tuple(clip["footage"])}))
        return Manifest(**stored, clips=clips)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Unfinished(f"{path} is damaged; run the same tools.extract again.") from None
