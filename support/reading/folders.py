"""Looking through the folders of a data set."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePosixPath

from support.reading import arrays
from support.reading.video import VIDEO_SUFFIXES
from support.splits import SPLITS, splits_in

HIDDEN = (".", "__MACOSX")  # how the names of hidden files start
CLIP_SUFFIXES = (*VIDEO_SUFFIXES, arrays.SUFFIX)
MAX_DEPTH = 8
MANY = 100  # a folder with so many entries holds clips or frames, and is not searched further


def names_in(folder: Path, most: int | None = None) -> list[str]:
    """The sorted names of what is in a folder, if it can be read, without hidden ones."""
    if not folder.is_dir() or not os.access(folder, os.R_OK):
        return []
    with os.scandir(folder) as listing:
        names = [entry.name for entry in islice(listing, most)]
    return sorted(name for name in names if not name.startswith(HIDDEN))


def levels(top: Path) -> Iterator[list[Path]]:
    """`top`, then the folders in it, then the folders in those, and so on."""
    level = [top]
    for _ in range(MAX_DEPTH):
        yield level
        below = []
        for folder in level:
            names = names_in(folder, most=MANY)
            if len(names) < MANY:
                below += [folder / name for name in names]
        level = [path for path in below if path.is_dir()]


def spellings_of(name: str) -> list[str]:
    """The ways to write a file's name. A clip may go without its suffix."""
    spelling = unicodedata.normalize("NFC", name)  # macOS stores é as two characters
    if name.lower().endswith(CLIP_SUFFIXES):
        return [spelling, spelling.rpartition(".")[0]]
    return [spelling]


def clips_under(root: Path) -> dict[str, list[Path]]:
    """The clips' files and the folders at any depth, under each way to write their names."""
    found = defaultdict(list)
    for folder, subfolders, file_names in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(HIDDEN))
        clips = sorted(name for name in file_names if name.lower().endswith(CLIP_SUFFIXES))
        for name in subfolders + clips:
            for spelling in spellings_of(name):
                found[spelling].append(Path(folder, name))
    return dict(found)


def is_of_other_split(path: Path, split: str | None) -> bool:
    """Whether one of the path's folders is named after another split."""
    named = [splits_in(folder) for folder in path.parent.parts]
    return split in SPLITS and any(splits and split not in splits for splits in named)


class Finder:
    """Finds the file that a table's cell means. It lists each folder only once."""

    def __init__(self) -> None:
        self.listings: dict[Path, dict[str, list[str]]] = {}
        self.trees: dict[Path, dict[str, list[Path]]] = {}

    def spellings(self, folder: Path) -> dict[str, list[str]]:
        """A folder's names, under each way to write them."""
        if folder not in self.listings:
            listing = defaultdict(list)
            for name in names_in(folder):
                for spelling in spellings_of(name):
                    listing[spelling].append(name)
            self.listings[folder] = dict(listing)
        return self.listings[folder]

    def find(self, root: Path, cell: str) -> list[Path]:
        """The files or folders under `root` that the cell can mean."""
        path = root / cell.replace("\\", "/")
        if path.exists():
            return [path]
        spelling = unicodedata.normalize("NFC", path.name)
        names = self.spellings(path.parent).get(spelling, [])
        return arrays.without_side_files([path.parent / name for name in names])

    def videos_named_like(self, folder: Path) -> list[Path]:
        names = self.spellings(folder.parent).get(unicodedata.normalize("NFC", folder.name), [])
        return [folder.parent / name for name in names if name.lower().endswith(VIDEO_SUFFIXES)]

    def search(self, root: Path, name: str, split: str | None) -> list[Path]:
        """The clips of this name at any depth under `root`, outside the other splits' folders."""
        if root not in self.trees:
            self.trees[root] = clips_under(root)
        wanted = PurePosixPath(name.replace("\\", "/"))
        paths = self.trees[root].get(unicodedata.normalize("NFC", wanted.name), [])
        folders = wanted.parent.parts
        if folders:  # the name may give the innermost ones, as anna/1.mp4 does
            paths = [path for path in paths if path.parent.parts[-len(folders) :] == folders]
        paths = [path for path in paths if not is_of_other_split(path.relative_to(root), split)]
        return arrays.without_side_files(paths)

    def find_root(self, cells: set[str], usual: Path, top: Path) -> Path:
        """The folder where the cells lead to clips: the usual one, or else one under `top`.

        Features count only in the usual one. Elsewhere they may lie beside the videos.
        """
        first_parts = {cell.partition("/")[0] for cell in cells}

        def has_clips(folder: Path) -> bool:
            if first_parts.isdisjoint(self.spellings(folder)):  # a quick way to rule it out
                return False
            paths = (path for cell in cells for path in self.find(folder, cell))
            return any(folder == usual or not arrays.is_array(path) for path in paths)

        if not cells or has_clips(usual):
            return usual
        for level in levels(top):
            for folder in level:
                if has_clips(folder):
                    return folder
        return usual
