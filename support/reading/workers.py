"""DataLoader workers that keep error messages short, and outlast a request to stop."""

import atexit
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from support import ranks
from support.errors import UserError
from support.reading.clips import Clip

MAX_WORKERS = 16
MAX_THREADS = 4  # each holds a clip in memory
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def count(requested: int | None, clips: int) -> int:
    """How many workers to start for so many clips."""
    if clips == 1:  # to start one would take longer than it saves
        return 0
    return min(clips, default_count() if requested is None else requested)


def default_count() -> int:
    """This rank's share of the cores beside a GPU, and none where the cores run the model."""
    if not torch.cuda.is_available():
        return 0
    return min(max(1, cores_of_rank() - 1), MAX_WORKERS)


def cores_of_rank() -> int:
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):  # it knows which cores Slurm has given this job
        cores = len(os.sched_getaffinity(0))
    return max(1, cores // ranks.LOCAL_SIZE)


def start_method(workers: int) -> str | None:
    """On Linux, workers are forked, and so share what this process has read and imported.

    By Python's default, each would instead start anew in every epoch.
    """
    return "fork" if workers > 0 and sys.platform == "linux" else None


class CatchErrors(Dataset):
    """Hands a dataset's error over as the item. PyTorch would put a traceback in its message."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __getitem__(self, i: int) -> Any:
        try:
            sample = self.dataset[i]
            if get_worker_info() is not None:
                move_to_shared_memory(sample)
            return sample
        except (UserError, OSError) as error:
            return UserError(str(error))


def samples_of(loader: DataLoader, clips: Sequence[Clip]) -> Iterator[Any]:
    """The loader's samples. This is the other half of CatchErrors, in the main process."""
    if loader.num_workers == 0 and any(clip.is_video for clip in clips):
        items = in_threads(loader.dataset, loader.sampler)
    else:
        items = start(loader)
    try:
        for item in items:
            if isinstance(item, UserError):
                raise item
            yield item
    finally:
        # This stops the workers. Left to the garbage collector, it takes ten seconds for each.
        del items


def start(loader: DataLoader) -> Iterator[Any]:
    """Start any workers with the stop signals held back, until `ignore_signals` has run in each."""
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)


def in_threads(dataset: Dataset, order: Iterable[int]) -> Iterator[Any]:
    """Without workers, each core decodes a video of its own. FFmpeg lets other threads run."""
    threads = min(cores_of_rank(), MAX_THREADS)
    coming: deque[Future] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for i in order:
            coming.append(pool.submit(dataset.__getitem__, i))
            if len(coming) > threads:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()


def move_to_shared_memory(sample: Iterable[object]) -> None:
    """PyTorch would do it later, in a thread whose failure loses the clip without an error."""
    try:
        for field in sample:
            if isinstance(field, torch.Tensor):
                field.share_memory_()
    except RuntimeError:
        raise UserError("shared memory is full; enlarge /dev/shm, or use --workers 0.") from None


def ignore_signals(worker_id: int) -> None:
    """Ctrl-C and Slurm's SIGTERM reach the workers too. They must last until the run is saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@atexit.register
def kill_workers() -> None:
    """At exit, Python sends its workers SIGTERM and waits for them. Ours would not hear it."""
    for child in multiprocessing.active_children():
        if child.daemon and hasattr(signal, "SIGCHLD"):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or PyTorch reports it as an error
            child.kill()
