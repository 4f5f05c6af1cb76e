"""Fitting the work into the device's memory."""

import math
from collections.abc import Callable
from typing import Any
import psutil
import torch
from torch import Tensor
from model import MMSLT
from support import ranks
from support.cli import out_of_memory

CHUNK = {"cuda": 256, "cpu": 64}  # frames of 224 px
OTHER_BYTES = 13e9  # room for all but ψ_vis's activations at full size, and for one chunk of those


def saved_bytes(work: Callable[[], Any]) -> int:
    """The size of what autograd keeps of `work` for the backward pass."""
    saved: dict[int, Tensor] = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.data_ptr(), x.detach()), lambda x: x):
        work()
    return sum(x.nbytes for x in saved.values())


def plan_chunks(model: MMSLT, chunk_frames: int | None, dtype: torch.dtype) -> None:
    """Before training, tell ψ_vis how many frames make a chunk, and how many chunks may keep their activations."""
    psi_vis, size, device = model.psi_vis, model.config.image_size, ranks.device()
    if psi_vis is None:
        return
    frames = torch.zeros(4, 3, size, size, dtype=torch.uint8, device=device)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        frame_bytes = saved_bytes(lambda: psi_vis.features(frames, update_statistics=False))
        frame_bytes -= saved_bytes(lambda: psi_vis.features(frames[:2], update_statistics=False))  # less the weights
    psi_vis.chunk_frames = chunk_frames or math.ceil(CHUNK[device.type] * (224 / size) ** 2)
    memory = min(psutil.virtual_memory().total / ranks.LOCAL_SIZE, 16e9)  # the rest is for the user's other programs
    if device.type == "cuda":
        memory = torch.cuda.mem_get_info()[1] * torch.cuda.get_per_process_memory_fraction()
    spare = 0.0 if chunk_frames else max(0.0, 0.8 * (min(ranks.collect([memory])) - OTHER_BYTES))
    psi_vis.kept_chunks = 1 + int(spare / (psi_vis.chunk_frames * max(1, frame_bytes / 2)))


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
