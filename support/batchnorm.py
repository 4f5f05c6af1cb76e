"""BatchNorm on several ranks."""

import torch
import torch.distributed as dist
from torch import nn

from model import MMSLT
from support import ranks


def synchronise(model: MMSLT) -> None:
    """On several GPUs, take BatchNorm's statistics over all ranks. PyTorch cannot on a CPU."""
    if ranks.SIZE > 1 and torch.cuda.is_available():
        convert(model)


def convert(model: MMSLT) -> None:
    """Put a SyncBatchNorm in the place of each BatchNorm."""
    if model.config.backbone.startswith("timm/"):
        # Some of timm's BatchNorms include their activation, which PyTorch's function would drop.
        from timm.layers import convert_sync_batchnorm

        convert_sync_batchnorm(model)
    else:
        nn.SyncBatchNorm.convert_sync_batchnorm(model)


def copy_from_first_rank(net: nn.Module) -> None:
    """Evaluate with the statistics that are saved. On GPUs, all ranks have the same already."""
    if ranks.SIZE == 1:
        return
    for name, buffer in net.named_buffers():
        if "running_" in name and buffer.is_cpu:
            dist.broadcast(buffer, src=0)
