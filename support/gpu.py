"""What a GPU needs before any work: a check that it runs, and an attention kernel that is safe."""

import os
import re
from pathlib import Path

import torch

from support.errors import UserError, first_line

DEVICE_FILES = Path("/dev")


def is_present() -> bool:
    """Whether this process is meant to have an NVIDIA GPU, even if PyTorch cannot use it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    if not re.match(r"\s*(\d|GPU-|MIG-)", visible):  # such as "" or "-1"
        return False
    # Slurm leaves the files of other jobs' GPUs in sight, but out of reach.
    files = [file for file in DEVICE_FILES.glob("nvidia[0-9]*") if os.access(file, os.R_OK)]
    return bool(files) or torch.cuda.device_count() > 0


def check_it_runs(index: int) -> None:
    """With a driver too old for it, PyTorch would take the CPU. A card too old has no kernels."""
    try:
        torch.ones(1, device=f"cuda:{index}").sum().item()
    except (RuntimeError, AssertionError) as error:  # the latter is from a build without CUDA
        cause = f"PyTorch {torch.__version__} cannot use this machine's GPU ({first_line(error)})"
        advice = "install a build of it for this driver and card"
        raise UserError(f"{cause}; {advice}, or set CUDA_VISIBLE_DEVICES= for the CPU.") from None


def avoid_cudnn_attention() -> None:
    """On an H100 it is PyTorch's first choice. With a mask, its backward pass can give NaN at some
    lengths, and it makes a new plan for every shape, which here is every step."""
    torch.backends.cuda.enable_cudnn_sdp(False)
