"""DataLoader workers that keep error messages short, and outlast a request to stop."""

import atexit
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, get_worker_info

from support import ranks
from support.errors import UserError

MAX_WORKERS = 16


def count(requested: int | None, clips: int) -> int:
    """How many workers to start for so many clips."""
    if clips == 1:  # to start one would take longer than it saves
        return 0
    return min(clips, default_count() if requested is None else requested)


def default_count() -> int:
    """This rank's share of the cores beside a GPU, and none where the cores run the model."""
    if not torch.cuda.is_available():
        return 0
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):  # it knows which cores Slurm has given this job
        cores = len(os.sched_getaffinity(0))
    spare = cores // ranks.LOCAL_SIZE - 1
    return min(max(1, spare), MAX_WORKERS)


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


def raise_errors(loader: Iterable[Any]) -> Iterator[Any]:
    """The other half of CatchErrors, in the main process."""
    for item in loader:
        if isinstance(item, UserError):
            raise item
        yield item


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
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


@atexit.register
def kill_workers() -> None:
    """At exit, Python sends its workers SIGTERM and waits for them. Ours would not hear it."""
    for child in multiprocessing.active_children():
        if child.daemon and hasattr(signal, "SIGCHLD"):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or PyTorch reports it as an error
            child.kill()
