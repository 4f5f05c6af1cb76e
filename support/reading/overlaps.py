"""Clips that are listed twice, or that share frames with those of another split."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from support.reading.clips import Clip, Entry


class Stretch(NamedTuple):
    """Some frames in a row. `first` and `last` are as in Clip.extent."""

    recording: int  # its checksum
    first: int
    last: int


def stretch_of(clip: Clip) -> Stretch:
    """A clip that was opened without its checksums is known by its file."""
    if clip.footage is not None:
        return Stretch(*clip.footage)
    recording = clip.recording or hash(file_identity(clip.path))
    return Stretch(recording, *clip.extent)


def merged(stretches: Iterable[Stretch]) -> list[Stretch]:
    """The same frames, as stretches that are sorted and do not overlap."""
    result: list[Stretch] = []
    for stretch in sorted(stretches):
        if result and overlap(result[-1], stretch):
            earlier = result[-1]
            last = max(earlier.last, stretch.last)
            result[-1] = Stretch(earlier.recording, earlier.first, last)
        else:
            result.append(stretch)
    return result


def overlap(a: Stretch, b: Stretch) -> bool:
    return a.recording == b.recording and a.first <= b.last and b.first <= a.last


def shares_frames(clip: Clip, stretches: Sequence[Stretch]) -> bool:
    """The stretches must be `merged`. Then only the two nearest to the clip can overlap it."""
    own = stretch_of(clip)
    place = bisect.bisect(stretches, own)
    nearest = stretches[max(0, place - 1) : place + 1]
    return any(overlap(own, stretch) for stretch in nearest)


def leaks(clips: Sequence[Clip]) -> dict[Clip, str]:
    """A line for each clip that has frames of an earlier split."""
    by_split = defaultdict(list)
    for clip in clips:
        by_split[clip.split].append(clip)

    lines = {}
    earlier: dict[str, list[Stretch]] = {}
    for split, split_clips in by_split.items():
        for other, stretches in earlier.items():
            for clip in split_clips:
                if shares_frames(clip, stretches):
                    both = f"two splits, {other} and {split}"
                    lines[clip] = f"{clip.where}: frames of {clip.name} are in {both}"
        earlier[split] = merged(stretch_of(clip) for clip in split_clips)
    return lines


def repeats(entries: Sequence[Entry]) -> dict[Entry, str]:
    """A line for each clip that is listed twice, by its name in one split or as the same file."""
    first_with: dict[object, Entry] = {}
    lines = {}
    for entry in entries:
        if not entry.name:
            continue
        same_name = first_with.setdefault((entry.split, entry.name), entry)
        same_file = first_with.setdefault((file_identity(entry.path), entry.span), entry)
        first = same_name if same_name is not entry else same_file
        if first is entry:
            continue

        place = f"twice in {entry.split}"
        if first.split != entry.split:
            place = f"in two splits, {first.split} and {entry.split}"
        lines[entry] = f"{entry.where}: {entry.name} is listed {place} ({first.where})"
    return lines


def listed_twice(entries: Sequence[Entry]) -> list[str]:
    """A line for each of the `repeats`, and of the `leaks` among those that could be opened."""
    clips = [entry for entry in entries if isinstance(entry, Clip)]
    return list((leaks(clips) | repeats(entries)).values())


def file_identity(path: Path) -> object:
    """Equal for two links to one file."""
    try:
        stat = path.stat()
    except OSError:
        return path
    return stat.st_dev, stat.st_ino
