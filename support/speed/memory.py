"""How much memory there is, and how much a frame takes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from support import ranks

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
LIMIT_FILES = ("memory.max", "memory.limit_in_bytes")  # of cgroups' versions 2 and 1


def device_bytes() -> float:
    """This rank's memory: what is free on its GPU, or its share of the machine's."""
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        allowed = total * torch.cuda.get_per_process_memory_fraction()
        return min(free + torch.cuda.memory_reserved(), allowed)
    limits = [psutil.virtual_memory().total, *container_limits()]
    return min(limits) / ranks.LOCAL_SIZE


def container_limits() -> list[int]:
    """Slurm and Docker set them, on the control groups of this process or on their parents."""
    if not OWN_CGROUPS.exists():
        return []
    folders = []
    for controller, path in re.findall(r":(memory|):/(.*)", OWN_CGROUPS.read_text()):
        group = CGROUPS / controller / path
        folders += [group, *group.parents]

    limits = []
    for folder in folders:
        for name in LIMIT_FILES:
            file = folder / name
            text = file.read_text().strip() if file.exists() else ""
            if text.isdigit():  # and not "max"
                limits.append(int(text))
    return limits


def input_bytes(image_size: int) -> float:
    """What a frame takes before the backbone: as loaded and cropped, in uint8, and in float32."""
    return 3 * image_size**2 * (1.3 + 1 + 4)


@dataclass(frozen=True)
class Activations:
    """The bytes that autograd keeps for one item of a batch."""

    total: float
    convolutions: float  # the outputs of all the convolutions but the first


def measure_activations(work: Callable[[Tensor], object], items: Tensor) -> Activations:
    """Run `work` on half of the items, and on all. The difference leaves out the weights."""
    half = len(items) // 2
    fewer = saved_by_autograd(work, items[:half])
    more = saved_by_autograd(work, items)
    total = (more.total - fewer.total) / (len(items) - half)
    return Activations(total, convolutions=more.convolutions / len(items))


def saved_by_autograd(work: Callable[[Tensor], object], items: Tensor) -> Activations:
    """The bytes kept for all these items together."""
    saved: dict[int, Tensor] = {}  # by address, because several operators may keep one tensor

    def note(tensor: Tensor) -> Tensor:
        saved.setdefault(tensor.data_ptr(), tensor)
        return tensor.detach()

    # With a gradient for the input, frozen layers count too. They may be unfrozen later.
    with saved_tensors_hooks(note, lambda tensor: tensor):
        work(items.clone().requires_grad_())

    total = sum(tensor.nbytes for tensor in saved.values())
    convolutions = [x.nbytes for x in saved.values() if "convolution" in str(x.grad_fn).lower()]
    saved.clear()  # the tensors' graph refers to this dict, so neither would ever be freed
    return Activations(total, sum(convolutions[1:]))
