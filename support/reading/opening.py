"""Opening the clips of a split, without stopping at a bad one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from support.console import progress
from support.errors import UserError
from support.reading import arrays
from support.reading.clips import Clip, Entry, open_clip
from support.reading.file_cache import FileCache
from support.reading.tables import NO_VALUE


@dataclass
class Opened:
    """The clip of each entry that could be opened, and the error of each that could not."""

    clips: dict[Entry, Clip] = field(default_factory=dict)
    errors: dict[Entry, UserError] = field(default_factory=dict)


def open_entries(entries: Sequence[Entry], cache: FileCache | None = None) -> Opened:
    """Try to open each entry as a clip with a sentence. With a cache, each is stamped too."""
    stamped = cache is not None
    cache = cache or FileCache()

    opened = Opened()
    for entry in progress(entries, "opening", unit="clip", delay=2):
        try:
            clip = open_clip(entry, cache, stamped)
            if not entry.text:
                raise entry.error(f"the sentence for {entry.name} is empty")
            if NO_VALUE.fullmatch(entry.text):
                raise entry.error(f"the sentence for {entry.name} is missing: it is {entry.text}")
        except UserError as error:
            opened.errors[entry] = error
        else:
            opened.clips[entry] = clip
    return opened


def feature_width(clips: Sequence[Clip]) -> int | None:
    """C, if the clips are features, and None if they are pictures. They must all be alike."""
    first_with: dict[int | None, Clip] = {}
    for clip in clips:
        width = arrays.open_array(clip.path).shape[1] if clip.is_features else None
        first_with.setdefault(width, clip)

    if len(first_with) > 1:
        kinds = []
        for width, clip in list(first_with.items())[:2]:
            kinds.append(f"{clip.path} has {f'{width} features a frame' if width else 'pictures'}")
        rule = "the clips must all be pictures, or all be features (T, C) with one C"
        raise UserError(f"{' and '.join(kinds)}; {rule}.")
    return next(iter(first_with), None)
