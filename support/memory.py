"""Fitting the work to the device: to its memory, and to its number type."""

import ctypes, functools, math, platform, re
from collections.abc import Callable
from pathlib import Path
from typing import Any
import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from model import MMSLT
from support import ranks
from support.cli import out_of_memory

CHUNK = {"cuda": 256, "cpu": 64}  # frames of 224 px, where the batch does not fit whole
CGROUPS, LIMITS = Path("/sys/fs/cgroup"), ("memory.max", "memory.limit_in_bytes")  # of versions 2 and 1
USABLE = 0.7  # of the memory. The rest is for the allocator's gaps, Python and other programs.


def device_bytes() -> float:
    """This rank's memory: what is free on its GPU, or its share of the machine's or the container's."""
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        return min(free + torch.cuda.memory_reserved(), total * torch.cuda.get_per_process_memory_fraction())
    listed = "".join(file.read_text() for file in Path("/proc/self").glob("cgroup"))  # Slurm's or Docker's limit
    groups = [CGROUPS / kind / path for kind, path in re.findall(r":(memory|):/(.*)", listed)]
    files = [folder / name for group in groups for folder in (group, *group.parents) for name in LIMITS]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))]) / ranks.LOCAL_SIZE


def activation_bytes(work: Callable[[Tensor], Any], four: Tensor) -> tuple[float, float]:
    """What autograd keeps for each item of a batch, and how much of that is from convolutions after the stem."""
    saved: list[dict[int, Tensor]] = []
    with saved_tensors_hooks(lambda x: saved[-1].setdefault(x.data_ptr(), x).detach(), lambda x: x):
        for items in (four[:2], four):  # the difference leaves out the weights
            saved.append({})
            work(items)
    convolutions = [x.nbytes for x in saved[1].values() if "Convolution" in str(x.grad_fn)]
    more, less = (sum(x.nbytes for x in saved.pop().values()) for _ in range(2))  # the graph holds on to the list
    return 2 + (more - less) / 2, 1 + sum(convolutions[1:]) / 4  # never zero, even if ψ_vis is frozen


def plan_chunks(N: int, chunk: int, room: float, lean: float, on_gpu: bool) -> list[str]:
    """What each chunk of N frames keeps. The activations of `room` frames fit, and convolutions are `lean` of them."""
    counts = ranks.collect([N])  # SyncBatchNorm needs the same chunks on every rank, none empty
    if not on_gpu and room < 2 * N and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # give back what the last step freed, or the heap's gaps grow until it dies
    # A CPU is no faster on one large chunk, and its heap would grow by half as much again.
    n = 1 if on_gpu and max(counts) <= room else min(math.ceil(max(counts) / chunk), *counts)
    spare = max(0.0, room * n / max(counts) - 1)  # in chunks, beside the one being computed
    some = min(n - 1, int(spare / lean))
    whole = min(some, int((spare - some * lean) / (1 - lean)))
    return ["none"] * (n - 1 - some) + ["convolutions"] * (some - whole) + ["all"] * (whole + 1)


def fit_to_device(model: MMSLT, args: Any, T: int, U: int = 0) -> None:
    """Prepare for steps on clips of up to T frames and sentences of up to U tokens. Freeze and unfreeze before this."""
    device, dtype, psi_vis = ranks.device(), ranks.autocast_type(args.precision), model.train().psi_vis
    fixed = sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in model.parameters())  # with AdamW's
    for layer in (*model.psi_enc.modules(), *model.psi_dec.modules()) if dtype != torch.float32 else ():
        if isinstance(layer, nn.Linear) and not any(weight.requires_grad for weight in layer.parameters()):
            cast = [weight.to(dtype) for weight in layer.parameters()]  # once, where autocast would in every step
            layer.forward, fixed = lambda x, cast=cast: F.linear(x, *cast), fixed + cast[0].nbytes  # type: ignore
    if psi_vis:
        frames = torch.zeros(4, 3, args.image_size, args.image_size, device=device)
        SE = torch.zeros(4, 1, model.lm.config.d_model, device=device, requires_grad=True)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            frame, lean = activation_bytes(lambda x: psi_vis.features(x, update_statistics=False), frames)
            token, _ = activation_bytes(lambda x: model.psi_enc(inputs_embeds=x), SE)
        clip = token * (T / 4 + 2 * U) + 16 * U * len(model.output_layer()[1])  # with four copies of the logits
        free = USABLE * min(ranks.collect([device_bytes()])) - fixed - args.batch_size / ranks.SIZE * clip
        room, best = 0 if args.chunk_frames else free / frame, CHUNK[device.type] * (224 / args.image_size) ** 2
        chunk = args.chunk_frames or math.ceil(min(best, max(16, room / 2)))
        plan = functools.partial(plan_chunks, chunk=chunk, room=room, lean=lean / frame, on_gpu=device.type == "cuda")
        psi_vis.plan = lambda N: plan(N) if psi_vis.training else ["all"] * math.ceil(N / chunk)
    for part in filter(None, (psi_vis and psi_vis.backbone, model.psi_enc, model.psi_dec) if args.compile else ()):
        part.compile(dynamic=True)  # in place, so the weights keep their names


class InHalves:
    """Wraps work(items) -> results. A batch that the device cannot hold is halved, and so is any as large after it."""

    def __init__(self, work: Callable[[Any], list]) -> None:
        self.work, self.too_many = work, math.inf

    def __call__(self, items: Any) -> list:
        if len(items) < self.too_many:
            try:
                return self.work(items)
            except RuntimeError as error:
                if len(items) == 1 or not out_of_memory(error):
                    raise
                self.too_many = len(items)
        return self(items[: len(items) // 2]) + self(items[len(items) // 2 :])
