"""Fitting the work to the device: to its memory, and to its number type."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from model import MMSLT, worth_keeping
from support import ranks
from support.cli import out_of_memory

CHUNK = {"cuda": 256, "cpu": 64}  # frames of 224 px, where the batch does not fit whole
USABLE = 0.7  # of the memory. The rest is for the allocator's gaps, Python and other programs.


def device_bytes() -> float:
    """This rank's memory: what is free on its GPU, or its share of the machine's or the container's."""
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        return min(free + torch.cuda.memory_reserved(), total * torch.cuda.get_per_process_memory_fraction())
    listed = "".join(file.read_text() for file in Path("/proc/self").glob("cgroup"))  # Slurm's or Docker's limit
    groups = [Path("/sys/fs/cgroup", *group) for group in re.findall(r":(memory|):/(.*)", listed)]
    files = [
        x / name
        for group in groups
        for x in (group, *group.parents)
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    limits = [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min([psutil.virtual_memory().total, *limits]) / ranks.LOCAL_SIZE


def activation_bytes(work: Callable[[Tensor], Any], four: Tensor) -> float:
    """What autograd keeps for each item of a batch: half the difference between four items and two."""
    sizes = []
    for items in (four, four[:2]):
        saved: dict[int, Tensor] = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.data_ptr(), x), lambda x: x):  # noqa: B023
            work(items)
        sizes.append(sum(x.nbytes for x in saved.values()))
        saved.clear()
    return max(1.0, (sizes[0] - sizes[1]) / 2)


def plan_chunks(N: int, chunk: int, room: float, lean: float) -> list[str]:
    """What each chunk of N frames keeps. The activations of `room` frames fit, and convolutions are `lean` of them."""
    counts = ranks.collect([N])  # SyncBatchNorm needs the same chunks on every rank, none empty
    n = 1 if max(counts) <= room else min(math.ceil(max(counts) / chunk), *counts)
    spare = max(0.0, room * n / max(counts) - 1)  # in chunks, beside the one being computed
    some = min(n - 1, int(spare / lean))
    whole = min(some, int((spare - some * lean) / (1 - lean)))
    return ["none"] * (n - 1 - some) + ["convolutions"] * (some - whole) + ["all"] * (whole + 1)


def fit_to_device(model: MMSLT, args: Any, T: int, U: int = 0) -> None:
    """Measure what a step takes, with clips of up to T frames and sentences of up to U tokens, and plan ψ_vis's chunks.

    Frozen layers get a copy in autocast's type, to spare a cast in every step. So freeze and unfreeze before this.
    """
    device, dtype, psi_vis, S = (
        ranks.device(),
        ranks.autocast_type(args.precision),
        model.train().psi_vis,
        args.image_size,
    )
    fixed = sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in model.parameters())  # with AdamW's
    for layer in model.lm.modules() if dtype != torch.float32 else ():
        if (
            isinstance(layer, nn.Linear)
            and layer is not model.lm.lm_head
            and not any(x.requires_grad for x in layer.parameters())
        ):
            cast = [weight.to(dtype) for weight in layer.parameters()]
            layer.forward, fixed = lambda x, cast=cast: F.linear(x, *cast), fixed + cast[0].nbytes  # type: ignore
    if psi_vis:
        kept: list[int] = []
        convolutions = [x for x in psi_vis.modules() if isinstance(x, nn.Conv2d) and worth_keeping(x.weight, x.bias)]
        hooks = [x.register_forward_hook(lambda _, __, y: kept.append(y[0].nbytes)) for x in convolutions]
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            frame = activation_bytes(lambda x: psi_vis.features(x, False), torch.zeros(4, 3, S, S, device=device))
            SE = torch.zeros(4, 4, model.lm.config.d_model, device=device, requires_grad=True)
            token = activation_bytes(lambda x: model.psi_enc(inputs_embeds=x), SE) / 4
        for hook in hooks:
            hook.remove()
        clip = token * (T / 4 + 2 * U) + 16 * U * len(model.output_layer()[1])  # four copies of the logits
        room = (USABLE * min(ranks.collect([device_bytes()])) - fixed - args.batch_size / ranks.SIZE * clip) / frame
        room, lean = 0 if args.chunk_frames else room, max(1, sum(kept) / 2) / (frame + 1)
        chunk = args.chunk_frames or max(1, int(min(CHUNK[device.type] * (224 / S) ** 2, max(16, room / 2))))
        psi_vis.plan = lambda N: (
            plan_chunks(N, chunk, room, lean) if psi_vis.training else ["all"] * math.ceil(N / chunk)
        )
    for part in (psi_vis and psi_vis.backbone, model.psi_enc, model.psi_dec):
        if args.compile and part:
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
