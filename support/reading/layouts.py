"""The layouts in which data sets are distributed, and how to tell which one a folder has."""

import re
from dataclasses import dataclass
from pathlib import Path

from support.errors import UserError
from support.reading.folders import levels, names_in
from support.reading.manifest import Manifest
from support.splits import SPLIT_WORDS, split_named

SPLIT = f"(?P<split>{SPLIT_WORDS})"
ALL_SPLITS = "all"  # in the place of a split, for one file that lists the clips of them all


@dataclass(frozen=True)
class Layout:
    name: str
    files: str  # a pattern for the names of its annotation files, in lower case
    clips: str = "."  # the folder where its clips usually are, seen from the annotations
    lang: str | None = None
    fps: float | None = None
    aspect: float | None = None  # of its frames as distributed: their width over their height

    def split_of(self, file_name: str) -> str | None:
        """The split that a file of this name lists, or None if it is no annotation file."""
        match = re.fullmatch(self.files, file_name.lower())
        if match is None:
            return None
        if "split" not in match.groupdict():
            return ALL_SPLITS
        return split_named(match["split"], file_name)


OWN_TABLES = Layout("own tables", rf"{SPLIT}\.[ct]sv")
PHOENIX14T = Layout(
    "PHOENIX14T",
    rf"phoenix-2014-t\.{SPLIT}\.corpus\.csv",
    clips="../../features/fullFrame-210x260px",
    lang="de",
    fps=25,
    aspect=210 / 260,
)
CSL_DAILY = Layout(
    "CSL-Daily", r"split_1\.txt", clips="../sentence_frames-512x512", lang="zh", fps=30, aspect=1
)
HOW2SIGN = Layout("How2Sign", rf"how2sign_realigned_{SPLIT}\.csv", clips="raw_videos", lang="en")
LABEL_FILES = Layout("label files", rf"labels\.{SPLIT}")

LAYOUTS = [OWN_TABLES, PHOENIX14T, CSL_DAILY, HOW2SIGN, LABEL_FILES]  # the first that fits is taken


def extracted(manifest: Manifest) -> Layout:
    """That of tools.extract. It is not searched for, because it may lie inside another data set."""
    return Layout("extracted features", "", lang=manifest.lang, fps=manifest.frame_rate)


def recognise(top: Path) -> tuple[Layout, dict[str, Path]]:
    """The layout of --data, and the annotation file of each split or of ALL_SPLITS."""
    if not top.exists():
        advice = "name the data set's folder or table with --data"
        raise UserError(f"there is no folder {top}; {advice}.")

    if top.is_file():
        for layout in LAYOUTS:
            if layout.split_of(top.name):
                return layout, {ALL_SPLITS: top}
        return OWN_TABLES, {ALL_SPLITS: top}

    for level in levels(top):
        names = {folder: names_in(folder) for folder in level}
        for layout in LAYOUTS:
            files = annotation_files(layout, names)
            if files:
                return layout, files

    expected = "PHOENIX14T, CSL-Daily, How2Sign, label files, or train.csv, dev.csv and test.csv"
    raise UserError(
        f"{top} holds no data set: expected {expected}. --data may also name one table."
    )


def annotation_files(layout: Layout, names: dict[Path, list[str]]) -> dict[str, Path]:
    """Those of the layout, by split, among the names in these folders."""
    files: dict[str, Path] = {}
    for folder in names:
        for name in names[folder]:
            split = layout.split_of(name)
            if split is None:
                continue
            if split in files:
                both = f"both {files[split]} and {folder / name}"
                raise UserError(f"{both} could be the {split} split; keep one.")
            files[split] = folder / name
    return files
