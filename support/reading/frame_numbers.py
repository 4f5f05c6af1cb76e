"""Signs that a folder lacks some of a clip's frames, or still has some of an earlier clip."""

import os
from pathlib import Path

import numpy as np

from support.errors import UserError
from support.reading.frame_choice import INTEGER
from support.reading.frame_order import MAX_LEAP

MIN_AGE = 1  # seconds between two extractions into one folder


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

    steps = np.diff(counter[order])
    if steps.max() > MAX_LEAP * np.median(steps):
        name = names[order[steps.argmax()]]
        return f"The numbers of the frames in {folder} leap after {name}, so some may be missing"

    stale = first_stale([paths[t] for t in order])
    if stale:
        cause = f"From {stale} on, the frames are older than those before them"
        return f"{cause}, so they may be left from another clip"
    return None


def first_stale(paths: list[str]) -> str | None:
    """A short clip that is extracted over a longer one leaves that one's last frames."""
    if os.path.getmtime(paths[-1]) > os.path.getmtime(paths[0]) - MIN_AGE:  # as is usual
        return None
    written = np.array([os.path.getmtime(path) for path in paths])
    first = np.diff(written).argmin() + 1
    return paths[first] if written[first:].max() <= written[:first].min() - MIN_AGE else None


def check_evenly_numbered(paths: list[str]) -> None:
    """A frame's time is its place in the folder. That is wrong after frames that are missing."""
    counter = count_in([os.path.basename(path) for path in paths])
    if counter is None:
        return

    # Steps such as 1, 2, 1, 2 are those of a lower rate. Only a rare long step is a gap.
    steps = np.diff(counter)
    step = steps[steps <= 1.5 * np.quantile(steps, 0.9, method="lower")].mean()
    even = counter[0] + step * np.arange(len(counter))
    if np.abs(counter - even).max() > step:
        last_before_gap = paths[steps.argmax()]
        cause = f"frames are missing after {last_before_gap}, so the times of the rest are unknown"
        raise UserError(f"{cause}; restore them, or give each clip a folder of its own.")
