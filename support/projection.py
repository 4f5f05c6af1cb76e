"""From a trial on a few clips, the hours, memory and disk that the whole data set will take."""

import random
import resource
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from support import ranks
from support.console import LEADER, say
from support.errors import UserError
from support.reading.clips import Clip, open_clip
from support.reading.corpus import Corpus
from support.reading.file_cache import FileCache

SAMPLED = 300  # clips of a split that are opened, to learn their lengths


@dataclass(frozen=True)
class Whole:
    """A split without --limit."""

    count: int
    sample: list[Clip]

    @classmethod
    def of(cls, corpus: Corpus, split: str) -> "Whole":
        entries = corpus.all_entries(split)
        cache = FileCache()
        sample = []
        for entry in random.Random(0).sample(entries, min(SAMPLED, len(entries))):
            try:
                sample.append(open_clip(entry, cache))
            except UserError:  # data.py reports it
                continue
        count = corpus.manifest.counts[split] if corpus.manifest else len(entries)
        return cls(count, sample)

    @property
    def frames(self) -> float:
        return self.count * frames_in(self.sample) / max(1, len(self.sample))


@dataclass(frozen=True)
class Cost:
    seconds: float
    disk_bytes: float


class Pace:
    """The seconds for each item of work that comes in batches."""

    def __init__(self) -> None:
        self.times = [time.monotonic()]
        self.counts: list[int] = []

    def add(self, count: int) -> None:
        self.times.append(time.monotonic())
        self.counts.append(count)

    @property
    def each(self) -> float:
        """The first batch waits for its model to load, so it counts only if it is the only one."""
        first = 1 if len(self.counts) > 1 else 0
        seconds = self.times[-1] - self.times[first]
        count = sum(self.counts[first:])
        return seconds / max(1, count)


def frames_in(clips: Sequence[Clip]) -> int:
    return sum(clip.frames for clip in clips)


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def peak_bytes() -> float:
    """The most that this rank has taken so far: of its GPU, or else of the machine."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def tell_for_one_pass(
    corpus: Corpus,
    splits: Sequence[str],
    timed: Sequence[Clip],
    cost: Cost,
    stored: Sequence[Clip],
    fixed_bytes: float = 0,
) -> None:
    """For a command whose cost grows with the frames: its time on `timed`, its disk on `stored`."""
    if not LEADER:
        return
    wholes = [Whole.of(corpus, split) for split in splits]
    frames = sum(whole.frames for whole in wholes)
    seconds = cost.seconds * frames / frames_in(timed)
    disk_bytes = fixed_bytes + cost.disk_bytes * frames / frames_in(stored)
    tell(sum(whole.count for whole in wholes), duration(seconds), peak_bytes(), disk_bytes)


def tell(
    clips: int, time: str, memory_bytes: float, disk_bytes: float, most_bytes: float = 0
) -> None:
    """`most_bytes` is how far the process may grow by keeping freed memory."""
    where = "GPU memory" if torch.cuda.is_available() else "memory"
    if ranks.SIZE > 1:
        where += f" on each of {ranks.SIZE} ranks"
    if most_bytes > memory_bytes:
        where += f" (with what it keeps for reuse, up to {size_in_words(most_bytes)})"
    say(f"Projected for all {clips:,} clips on this machine:")
    say(f"  time: {time}")
    say(f"  peak: {size_in_words(memory_bytes)} of {where}")
    say(f"  disk: {size_in_words(disk_bytes)}")


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{rounded(seconds)} seconds"
    if seconds < 3600:
        return f"{rounded(seconds / 60)} minutes"
    return f"{rounded(seconds / 3600)} hours"


def size_in_words(size: float) -> str:
    if size < 1e9:
        return f"{rounded(size / 1e6)} MB"
    return f"{rounded(size / 1e9)} GB"


def rounded(number: float) -> str:
    """To two digits, without an exponent."""
    return np.format_float_positional(number, precision=2, fractional=False, trim="-")
