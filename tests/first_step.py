"""Run each stage for one step, with dropout off and BatchNorm in eval mode, and save its loss and gradients.

first_step.py INPUTS OUT     alone, or under torchrun
"""

import sys
from pathlib import Path
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from helpers import call, pretrain_flags  # noqa: E402
import finetune  # noqa: E402
import pretrain  # noqa: E402
from model import MMSLT  # noqa: E402
from support import ranks  # noqa: E402

inputs, out = map(Path, sys.argv[1:])
MMSLT.train = lambda model, mode=True: torch.nn.Module.train(model, False)
torch.backends.cudnn.allow_tf32 = False
gradients = []
register_optimizer_step_pre_hook(
    lambda optimizer, *_: gradients.append(
        [p.grad.to("cpu", copy=True) for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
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
