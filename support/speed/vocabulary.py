"""finetune.py --small-vocab: logits for the tokens of the training text, and for no others."""

import torch.nn.functional as F
from torch import Tensor, nn

from model import MMSLT
from support import ranks
from support.language import Tokenizer


class SomeRows(nn.Module):
    """An output layer that uses only some rows of its weight. It is the same weight, not a copy."""

    rows: Tensor

    def __init__(self, layer: nn.Linear, rows: Tensor) -> None:
        super().__init__()
        self.weight = layer.weight
        self.register_buffer("rows", rows, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight[self.rows])


def restrict_vocabulary(model: MMSLT, tokenizer: Tokenizer, vocab: Tensor) -> None:
    """From now on, logit i is that of the token vocab[i]. The model must still be on the CPU."""
    model.register_buffer("vocab", vocab)  # so that a checkpoint holds it
    tokenizer.vocab = vocab.to(ranks.device())

    lm = model.lm
    lm.lm_head = SomeRows(lm.lm_head, vocab)
    if hasattr(lm, "final_logits_bias"):  # mBART and BART add this to their logits
        lm.final_logits_bias = lm.final_logits_bias[:, vocab]
