"""The optimiser and learning-rate schedule of both stages (Sec. A)."""

import math

from torch import nn
from torch.optim import AdamW

FINAL_LR = 1e-8


def adamw(model: nn.Module, lr: float, weight_decay: float) -> AdamW:
    """AdamW on whatever is not frozen. Biases, norms and τ, which have fewer than two axes, do not decay."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in weights if weight.dim() >= 2], "weight_decay": weight_decay},
        {"params": [weight for weight in weights if weight.dim() < 2], "weight_decay": 0.0},
    ]
    return AdamW(groups, lr=lr, betas=(0.9, 0.98), eps=1e-9, fused=True)


def cosine(step: int, steps: int, lr: float) -> float:
    return FINAL_LR + (lr - FINAL_LR) * (1 + math.cos(math.pi * step / steps)) / 2
