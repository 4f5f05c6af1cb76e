"""Signs that a folder lacks some of a clip's frames, or still has some of an earlier clip."""

import os
from pathlib import Path

import numpy as np

from support.errors import UserError
from support.reading.frame_choice import INTEGER
from support.reading.video import PAUSE

MIN_AGE = 0.02  # seconds between two extractions into one folder
MIN_FIRST_AGE = 2  # seconds. A camera may take less than this between its first two frames.
MIN_MIXED_AGE = 10  # seconds. A copy that writes frames in any order does not pause so long.
MIN_TO_COMPARE = 4  # frames


def count_in(names: list[str]) -> np.ndarray | None:
    """The number that changes. None for a single frame, or names such as minute_second_frame."""
    numbers = np.array(INTEGER.findall("/".join(names)), dtype=float)
    if len(numbers) == 0:
        return None
    numbers = numbers.reshape(len(names), -1)
    changing = numbers[:, np.ptp(numbers, axis=0) > 0]
    return changing[:, 0] if changing.shape[1] == 1 else None


def doubt_about(folder: Path, paths: list[str]) -> str | None:
    """A good folder can show these signs too, so none is refused. The paths may be in any order."""
    names = [path.rpartition("/")[2] for path in paths]
    counter = count_in(names)
    if counter is None:
        return None
    order = counter.argsort()
    in_order = [paths[t] for t in order]

    doubts = []
    steps = np.diff(counter[order])
    if steps.max() > PAUSE * np.median(steps):
        name = names[order[steps.argmax()]]
        cause = f"The numbers of the frames in {folder} leap after {name}"
        doubts.append(f"{cause}, so some may be missing")

    if counter.min() == 0 and starts_with_stale_frame(in_order):
        doubts.append(f"{in_order[0]} is older than the rest, so it may be left from another clip")

    stale = first_stale(in_order)
    if stale:
        cause = f"From {stale} on, there are frames older than those before them"
        doubts.append(f"{cause}, so they may be left from another clip")
    return ". ".join(doubts) or None


def starts_with_stale_frame(paths: list[str]) -> bool:
    """One script counts from 0, and FFmpeg from 1. So FFmpeg leaves that script's frame 0."""
    if len(paths) < MIN_TO_COMPARE:
        return False
    first, second, last = [os.path.getmtime(paths[t]) for t in (0, 1, -1)]
    return second - first > max(MIN_FIRST_AGE, abs(last - second))


def first_stale(paths: list[str]) -> str | None:
    """A short clip that is extracted over a longer one leaves that one's last frames."""
    if os.path.getmtime(paths[-1]) > os.path.getmtime(paths[0]) - MIN_AGE:  # as is usual
        return None
    written = np.array([os.path.getmtime(path) for path in paths])
    steps = np.diff(written)
    first = steps.argmin() + 1
    age = written[:first].min() - written[first:].max()
    jitter = -np.delete(steps, first - 1).min(initial=0)  # a copy may write them in any order
    ends_with_old_ones = age > max(MIN_AGE, 10 * jitter)
    # If every fifth frame was extracted over them, the old ones stand between the new.
    has_two_ages = np.diff(np.sort(written)).max() > MIN_MIXED_AGE
    return paths[first] if ends_with_old_ones or has_two_ages else None


def check_evenly_numbered(paths: list[str]) -> None:
    """A frame's time is its place in the folder. That is wrong after frames that are missing."""
    counter = count_in([os.path.basename(path) for path in paths])
    if counter is None:
        return

    steps = np.diff(counter)
    even = np.linspace(counter[0], counter[-1], len(counter))
    skips = steps.max() > PAUSE * steps.min()
    drifts = np.abs(counter - even).max() > steps.max()
    if skips or drifts:
        last_before_gap = paths[steps.argmax()]
        cause = f"frames are missing after {last_before_gap}, so the times of the rest are unknown"
        advice = "restore them, or number the frames 1, 2, 3 if they are evenly spaced"
        raise UserError(f"{cause}; {advice}.")


def doubt_about_times(folder: Path, paths: list[str]) -> str | None:
    """The first frames may be missing, too. But a camera's count also starts anywhere."""
    doubts = [doubt_about(folder, paths)]
    counter = count_in([os.path.basename(path) for path in paths[:2]])
    if counter is not None and counter[0] > 1:
        doubts.append(f"Times count from {paths[0]}, though its number suggests earlier frames")
    return ". ".join(doubt for doubt in doubts if doubt) or None
