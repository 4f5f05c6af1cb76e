"""Where descriptions come from: a store of ours, or the authors' files."""

from pathlib import Path

from support.descriptions import authors
from support.descriptions.authors import AuthorsDescriptions
from support.descriptions.store import Store

Descriptions = Store | AuthorsDescriptions


def find_descriptions(place: Path) -> Descriptions:
    """Those in a folder, or in the folder of a file."""
    folder = place.parent if place.is_file() else place
    if any(folder.glob(authors.FILES)):
        return AuthorsDescriptions(folder)
    return Store(folder)


def open_descriptions(descriptions_from: str | None, out: str) -> Descriptions:
    """Those of --descriptions-from, or else the run's own."""
    if descriptions_from:
        return find_descriptions(Path(descriptions_from))
    return find_descriptions(Path(out, "descriptions"))
