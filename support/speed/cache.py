"""Keeping decoded clips in memory, so that a small data set is decoded in its first epoch only."""

from collections.abc import Callable

from torch import Tensor
from torch.utils.data import get_worker_info

from model import Config
from support.reading.clips import Clip
from support.reading.shapes import Shape

CACHE_BYTES = 500e6
type Loaded = tuple[Tensor, Shape | None]
type Load = Callable[[Clip, list[int], Config], Loaded]


class FrameCache:
    """It is called as `load` is, and keeps the results for one config until it is full."""

    def __init__(self, load: Load, enabled: bool) -> None:
        self.load = load
        self.room = CACHE_BYTES if enabled else 0
        self.kept: dict[tuple[Clip, tuple[int, ...]], Loaded] = {}

    def __call__(self, clip: Clip, indices: list[int], config: Config) -> Loaded:
        key = (clip, tuple(indices))
        if key in self.kept:
            frames, shape = self.kept[key]
            return frames.clone(), shape  # a copy, which the caller may change

        frames, shape = self.load(clip, indices, config)
        in_worker = get_worker_info() is not None  # whose memory ends with its epoch
        if frames.nbytes <= self.room and not in_worker:
            self.kept[key] = (frames.clone(), shape)
            self.room -= frames.nbytes
        return frames, shape
