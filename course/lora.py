"""LoRA written out, for assignment 4. model.py uses peft's, and this one must agree with that."""

import torch.nn.functional as F
from torch import Tensor, nn

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")  # of an attention, in mBART


class LoRA(nn.Module):
    """A frozen linear layer W, adapted by two thin ones, A and B."""

    def __init__(self, W: nn.Linear, r: int = 16, alpha: float = 32, dropout: float = 0.1) -> None:
        super().__init__()
        self.W = W.requires_grad_(False)
        self.A = nn.Linear(W.in_features, r, bias=False)
        self.B = nn.Linear(r, W.out_features, bias=False)
        nn.init.zeros_(self.B.weight)
        self.scale = alpha / r
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        """(..., width in) -> (..., width out)"""
        dropped = F.dropout(x, p=self.dropout, training=self.training)
        return self.W(x) + self.scale * self.B(self.A(dropped))


def add_lora(lm: nn.Module) -> None:
    """Adapt every projection of every attention."""
    for name, layer in list(lm.named_modules()):
        if name.endswith(PROJECTIONS) and isinstance(layer, nn.Linear):
            lm.set_submodule(name, LoRA(layer).to(layer.weight.device))
