"""Linear layers for inference. On x86, oneDNN is twice as fast for the few rows of a step."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IS_X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
USE_ONEDNN = IS_X86 and torch.backends.mkldnn.is_available()
# oneDNN copies the rows in and out. With AVX2, the plain product is as fast for many rows.
MAX_ROWS = 256 if torch.backends.cpu.get_cpu_capability() == "AVX2" else math.inf


class OneDNNLinear(nn.Module):
    """The same product as the layer's, on the same weights. It computes no gradients."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight.detach()
        self.bias = None if layer.bias is None else layer.bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[:-1].numel() > MAX_ROWS:
            return F.linear(x, self.weight, self.bias)
        return F.linear(x.to_mkldnn(), self.weight, self.bias).to_dense()


def replace_linears(network: nn.Module) -> None:
    """Put a OneDNNLinear in the place of each plain linear layer that is on an x86 CPU."""
    for name, layer in list(network.named_modules()):
        if USE_ONEDNN and type(layer) is nn.Linear and layer.weight.is_cpu:
            network.set_submodule(name, OneDNNLinear(layer))
