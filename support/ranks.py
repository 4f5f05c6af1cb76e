"""Ranks and devices. torchrun starts one process, a rank, for each GPU.

In a single process, every function here does the obvious thing.
"""

import atexit
import os
import zlib
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from support import cli, gpu
from support.console import say
from support.errors import UserError
from support.speed import allocator

RANK = int(os.environ.get("RANK", 0))  # this process's number
SIZE = int(os.environ.get("WORLD_SIZE", 1))  # how many there are
LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))  # its number on this machine
LOCAL_SIZE = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # how many of them are on this machine


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", LOCAL_RANK)
    return torch.device("cpu")


def autocast_type(precision: str = "auto") -> torch.dtype:
    """The type that --precision stands for. "auto" is 16 bits where the device computes in them."""
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]

    if torch.cuda.is_available():
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float16

    uses_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if uses_avx512 and torch.cpu.get_capabilities()["avx512_bf16"]:
        return torch.bfloat16
    return torch.float32


def start() -> torch.device:
    """Take this rank's device, and join the other ranks."""
    gpus = torch.cuda.device_count()
    if torch.cuda.is_available() and gpus < LOCAL_SIZE:
        cause = f"this machine has {gpus} GPUs for {LOCAL_SIZE} ranks"
        raise UserError(f"{cause}; lower --nproc_per_node.")
    if gpu.is_present():
        gpu.check_it_runs(LOCAL_RANK)
    gpu.avoid_cudnn_attention()

    if torch.cuda.is_available():
        torch.cuda.set_device(device())
        say(f"Running on {SIZE} x {torch.cuda.get_device_name()}.")
    else:
        allocator.keep_freed_memory()
        say("Running on the CPU.")

    if SIZE > 1 and not dist.is_initialized():
        # Tensors on a GPU travel by NCCL. All else goes by gloo, which never waits for a GPU.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        # The other ranks wait while the first opens the data, which can take long.
        dist.init_process_group(backend, timeout=timedelta(hours=3))
        atexit.register(leave)
    return device()


def leave() -> None:
    """Close the connections, except after an error on a GPU, when NCCL would wait for ever."""
    if cli.FINISHED.is_set() or not torch.cuda.is_available():
        dist.destroy_process_group()


def share[Item](items: Sequence[Item]) -> Sequence[Item]:
    """This rank's part of a list. Nothing is repeated to even out the parts."""
    return items[RANK::SIZE]


def slice_of[Item](batch: Sequence[Item]) -> Sequence[Item]:
    """This rank's part of a training batch. `all_gather` then gives the batch in its own order."""
    size = len(batch) // SIZE
    return batch[RANK * size : (RANK + 1) * size]


def from_each[Item](value: Item) -> list[Item]:
    """Every rank's value, in the order of the ranks."""
    values = [value] * SIZE
    if SIZE > 1:
        dist.all_gather_object(values, value)
    return values


def collect[Item](part: Sequence[Item]) -> list[Item]:
    """The inverse of `share`: every rank's results, in the order of the whole list."""
    parts = from_each(part)
    count = sum(len(each) for each in parts)
    return [parts[i % SIZE][i // SIZE] for i in range(count)]


def from_first[Item](value: Item | None) -> Item:
    """The first rank's value. What the others pass is ignored."""
    box: list[Any] = [value]
    if SIZE > 1:
        dist.broadcast_object_list(box)
    return box[0]


def wait_for_first() -> None:
    from_first(None)


def mean(numbers: Mapping[str, Tensor | float]) -> dict[str, float]:
    """Each number's mean over the ranks. To read one that is on a GPU is to wait for the GPU."""
    mine = {}
    for name, number in numbers.items():
        mine[name] = number.item() if isinstance(number, Tensor) else number

    everyone = from_each(mine)
    means = {}
    for name in everyone[0]:
        means[name] = sum(theirs.get(name, 0.0) for theirs in everyone) / SIZE
    return means


class AllGather(torch.autograd.Function):
    """dist.all_gather with a gradient, as in SimCLR and VICReg."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        rows_by_rank = [torch.empty_like(x) for _ in range(SIZE)]
        dist.all_gather(rows_by_rank, x)
        return torch.cat(rows_by_rank)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        """Every rank's loss used this rank's rows, so their gradient is the sum over the ranks."""
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(SIZE)[RANK]


def all_gather(x: Tensor) -> Tensor:
    """The rows of x from every rank: (b, ...) -> (SIZE b, ...). Gradients flow back to each."""
    if SIZE == 1:
        return x
    return AllGather.apply(x.contiguous())


def step_seed(seed: int, step: int) -> int:
    """Another seed for each step and rank. So a resumed run draws the same dropout."""
    return zlib.crc32(str([seed, step, RANK]).encode())
