"""Looking through the folders of a data set."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from support.reading.video import VIDEO_SUFFIXES

MAX_DEPTH = 8
MANY = 100  # a folder with so many entries holds clips or frames, and is not searched further


def names_in(folder: Path, most: int | None = None) -> list[str]:
    """The sorted names of what is in a folder, if it can be read, without hidden ones."""
    if not folder.is_dir() or not os.access(folder, os.R_OK):
        return []
    with os.scandir(folder) as listing:
        names = [entry.name for entry in islice(listing, most)]
    return sorted(name for name in names if not name.startswith((".", "__MACOSX")))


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


class Finder:
    """Finds the file that a table's cell means. It lists each folder only once."""

    def __init__(self) -> None:
        self.listings: dict[Path, dict[str, list[str]]] = {}

    def spellings(self, folder: Path) -> dict[str, list[str]]:
        """A folder's names under each way to write them. A video may go without its suffix."""
        if folder not in self.listings:
            listing = defaultdict(list)
            for name in names_in(folder):
                spelling = unicodedata.normalize("NFC", name)  # macOS stores é as two characters
                listing[spelling].append(name)
                if name.lower().endswith(VIDEO_SUFFIXES):
                    listing[spelling.rpartition(".")[0]].append(name)
            self.listings[folder] = dict(listing)
        return self.listings[folder]

    def find(self, root: Path, cell: str) -> list[Path]:
        """The files or folders under `root` that the cell can mean."""
        path = root / cell.replace("\\", "/")
        if path.exists():
            return [path]
        spelling = unicodedata.normalize("NFC", path.name)
        names = self.spellings(path.parent).get(spelling, [])
        return [path.parent / name for name in names]

    def find_root(self, cells: set[str], usual: Path, top: Path) -> Path:
        """The folder where the cells lead to files: the usual one, or else one under `top`."""
        first_parts = {cell.partition("/")[0] for cell in cells}

        def has_clips(folder: Path) -> bool:
            if first_parts.isdisjoint(self.spellings(folder)):  # a quick way to rule it out
                return False
            return any(self.find(folder, cell) for cell in cells)

        if not cells or has_clips(usual):
            return usual
        for level in levels(top):
            for folder in level:
                if has_clips(folder):
                    return folder
        return usual
