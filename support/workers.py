"""Loader processes that keep clean error messages, and outlast a request to stop."""

import atexit, multiprocessing, os, signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from support import ranks
from support.cli import UserError


def default_workers() -> int:
    """This rank's share of the cores beside a GPU, and none where the cores run the model."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(16, max(1, cores // ranks.LOCAL_SIZE - 1)) if torch.cuda.is_available() else 0


def in_workers(read: Callable[[Any], Iterable], items: Sequence, workers: int) -> Iterable[tuple]:
    """(i, tensors, note) for each pair in read(items[i]). The workers take turns, so with one pair an item, in order.

    If reading fails, `tensors` is the message. Raised in a worker, it would reach the user wrapped in a traceback.
    """
    workers, pin = min(workers, len(items)) if len(items) > 1 else 0, torch.cuda.is_available()
    return DataLoader(Work(read, items), None, num_workers=workers, pin_memory=pin, worker_init_fn=ignore_signals)


class Work(IterableDataset):
    def __init__(self, read: Callable[[Any], Iterable], items: Sequence) -> None:
        self.read, self.items = read, items

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        for i in range(worker.id if worker else 0, len(self.items), worker.num_workers if worker else 1):
            try:
                yield from ((i, shared(x) if worker else x, note) for x, note in self.read(self.items[i]))
            except (UserError, OSError) as error:
                yield i, str(error), None


def shared(tensors: dict) -> dict:
    """Move tensors to shared memory now. Left to the queue's thread, a failure would drop the clip without an error."""
    try:
        return {name: x.share_memory_() for name, x in tensors.items()}
    except RuntimeError:
        raise UserError("shared memory is full; enlarge /dev/shm, or use --workers 0.") from None


def ignore_signals(worker: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach the workers too. They must last until the main process has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


@atexit.register
def kill_workers() -> None:
    """At exit Python sends its workers SIGTERM and waits for them, which ours would not hear."""
    for child in multiprocessing.active_children():
        if child.daemon and hasattr(signal, "SIGCHLD"):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch reports the death as an error
            child.kill()
