"""How many frames go through ψ_vis at a time, and how many of them keep their activations."""

import functools
import math

import psutil
import torch

from model import VisualEncoder
from support import ranks

CHUNK = {"cuda": 256, "cpu": 64}  # frames of 224 px
FRAME_BYTES = 23e6  # ResNet18's activations for one such frame, in float32
OTHER_BYTES = 13e9  # room for everything else at full size, the first chunk included


@functools.cache
def device_bytes() -> float:
    if torch.cuda.is_available():
        return torch.cuda.mem_get_info()[1] * torch.cuda.get_per_process_memory_fraction()
    return min(psutil.virtual_memory().total / ranks.LOCAL_SIZE, 16e9)  # the rest is for the user's other programs


def plan_chunks(psi_vis: VisualEncoder, frames: int, size: int, chunk_frames: int | None, half: bool) -> None:
    """Set `chunks` and `kept`, alike on all ranks, as SyncBatchNorm needs. `kept` changes the speed and no number."""
    area = (size / 224) ** 2
    chunk = chunk_frames or math.ceil(CHUNK[ranks.device().type] / area)
    heft = sum(weight.numel() for weight in psi_vis.parameters()) / 11.2e6 * (psi_vis.width / 512) ** 0.5
    chunk_bytes = chunk * FRAME_BYTES * area * max(1, heft) / (1.8 if half else 1)  # an estimate, for other ResNets
    spare = 0.0 if chunk_frames else max(0.0, 0.8 * (device_bytes() - OTHER_BYTES))
    most_frames, minus_least_kept = ranks.largest(frames, -1 - int(spare / chunk_bytes))
    psi_vis.chunks, psi_vis.kept = math.ceil(most_frames / chunk), -minus_least_kept
