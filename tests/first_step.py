"""Run each stage for one step in eval mode, and save its loss and gradients.

first_step.py INPUTS OUT     alone, or under torchrun
"""

import sys
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from helpers import call, pretrain_flags

import finetune
import pretrain
from model import MMSLT
from support import ranks

inputs, out = map(Path, sys.argv[1:])
MMSLT.train = lambda model, mode=True: torch.nn.Module.train(model, False)
torch.backends.cudnn.allow_tf32 = False
gradients = []
register_optimizer_step_pre_hook(
    lambda optimizer, *_: gradients.append(
        [
            p.grad.to("cpu", copy=True)
            for group in optimizer.param_groups
            for p in group["params"]
            if p.grad is not None
        ]
    )
)
flags = [
    *pretrain_flags(inputs, out),
    "--descriptions-from",
    inputs,
    "--batch-size",
    8,
    "--lr",
    1e-8,
    "--precision",
    "fp32",
]
call(pretrain, *flags)
call(finetune, *flags, "--max-new-tokens", 8)
if ranks.RANK == 0:
    torch.save(gradients, out / "gradients.pt")
