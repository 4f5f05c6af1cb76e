"""Ranks and devices. In a single process every function here does the obvious thing."""

import atexit, ctypes, os, platform, zlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
import torch
import torch.distributed as dist
from torch import Tensor, nn
from support.cli import FINISHED, UserError

RANK = int(os.environ.get("RANK", 0))
SIZE = int(os.environ.get("WORLD_SIZE", 1))
LOCAL_SIZE = int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def device() -> torch.device:
    return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")


def autocast_type(precision: str = "auto") -> torch.dtype:
    """Unless one is named: bf16 on a device that computes in it, fp16 on an older GPU, and fp32 on another CPU."""
    if precision == "auto" and torch.cuda.is_available():
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    elif precision == "auto" and torch.backends.cpu.get_cpu_capability() == "AVX512":
        precision = "bf16" if torch.cpu.get_capabilities()["avx512_bf16"] else "fp32"
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)


def start() -> torch.device:
    """Join the other ranks. Tensors on a GPU travel by NCCL, and all else by gloo, which never waits for a GPU."""
    if torch.cuda.is_available():
        if (count := torch.cuda.device_count()) < LOCAL_SIZE:
            raise UserError(f"this machine has {count} GPUs for {LOCAL_SIZE} ranks; lower --nproc_per_node.")
        torch.cuda.set_device(device())
    elif platform.libc_ver()[0] == "glibc":
        # Keep freed memory. Otherwise every large tensor is mapped and zeroed anew, which is a third of a CPU step.
        mallopt, M_TRIM_THRESHOLD, M_MMAP_MAX = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
    if SIZE > 1 and not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=3))  # the others wait while the first opens the data
        # After an error, NCCL would wait for the other ranks.
        atexit.register(lambda: dist.destroy_process_group() if FINISHED.is_set() or backend == "gloo" else None)
    return device()


def share(items: Sequence) -> Sequence:
    """This rank's part of a list. Nothing is repeated to even out the parts."""
    return items[RANK::SIZE]


def collect(part: Sequence) -> list:
    """The inverse of `share`: every rank's results, in the order of the whole list."""
    parts: list[Any] = [part] * SIZE
    if SIZE > 1:
        dist.all_gather_object(parts, part)
    return [parts[i % SIZE][i // SIZE] for i in range(sum(map(len, parts)))]


def mean(numbers: dict[str, Any]) -> dict[str, float]:
    each = collect([{name: float(torch.as_tensor(x, dtype=torch.float64).detach()) for name, x in numbers.items()}])
    return {name: sum(theirs.get(name, 0.0) for theirs in each) / SIZE for name in each[0]}


def broadcast(value: Any) -> Any:
    """The first rank's value."""
    box = [value]
    if SIZE > 1:
        dist.broadcast_object_list(box)
    return box[0]


def broadcast_batchnorm(model: nn.Module) -> None:
    """Give every rank the first one's BatchNorm statistics. On GPUs, SyncBatchNorm has already kept them equal."""
    for name, buffer in model.named_buffers():
        if "running_" in name and SIZE > 1 and buffer.is_cpu:
            dist.broadcast(buffer, 0)


class AllGather(torch.autograd.Function):
    """dist.all_gather with a gradient, as in SimCLR and VICReg."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        parts = [torch.empty_like(x) for _ in range(SIZE)]
        dist.all_gather(parts, x)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        """Every rank's loss used this rank's rows, so their gradient is the sum over the ranks."""
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad)
        return grad.chunk(SIZE)[RANK]


def all_gather(x: Tensor) -> Tensor:
    """The rows of x from every rank: (b, ...) -> (SIZE b, ...). Gradients flow back to the rank they came from."""
    return AllGather.apply(x.contiguous()) if SIZE > 1 else x


def step_seed(seed: int, step: int) -> int:
    """Another seed for each step and rank. It follows from the step, so a resumed run draws the same dropout."""
    return zlib.crc32(str([seed, step, RANK]).encode())
