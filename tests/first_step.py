"""Run each stage for one step, without dropout, and save its loss and gradients.

first_step.py INPUTS OUT MODE PRECISION [FLAGS OF STAGE 1]     alone, or under torchrun

In the mode "eval", BatchNorm keeps its statistics. In "sync" it trains, in two chunks, and several
ranks use the SyncBatchNorm that GPUs would.
"""

import sys
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import cpu_sync_batchnorm
from helpers import call, resnet_flags

import finetune
import pretrain
from model import MMSLT
from support import batchnorm, ranks
from support.speed.planning import Planner

inputs, out = map(Path, sys.argv[1:3])
mode, precision, *stage_1_flags = sys.argv[3:]
torch.backends.cudnn.allow_tf32 = False

if mode == "eval":
    MMSLT.train = lambda model, mode=True: torch.nn.Module.train(model, False)
else:
    torch.nn.functional.dropout = lambda x, *args, **options: x
    Planner.__call__ = lambda planner, frames: ["convolutions", "all"]
    if ranks.SIZE > 1 and not torch.cuda.is_available():
        cpu_sync_batchnorm.install()
        batchnorm.synchronise = batchnorm.convert

gradients = []


def keep_gradients(optimizer, *_):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    gradients.append([x.grad.to("cpu", copy=True) for x in weights if x.grad is not None])


register_optimizer_step_pre_hook(keep_gradients)
flags = [*resnet_flags(inputs, out), "--descriptions-from", inputs]
flags += ["--batch-size", 8, "--lr", 1e-8, "--precision", precision]
call(pretrain, *flags, *stage_1_flags)
call(finetune, *flags, "--max-new-tokens", 8)
if ranks.RANK == 0:
    torch.save(gradients, out / "gradients.pt")
    print(cpu_sync_batchnorm.calls["backward"])
