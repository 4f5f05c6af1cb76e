"""The trained network, rearranged to compute the same numbers in less time."""

import copy
from itertools import chain, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from model import MMSLT

ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """F.linear. On an x86 CPU it goes to oneDNN, which is twice as fast for the few rows of a decoding step."""
    if ONEDNN and x.device.type == "cpu":
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


@torch.no_grad()
def for_inference(model: MMSLT) -> MMSLT:
    """A copy in eval mode with LoRA merged and BatchNorm folded. It shares the other weights, and changes none."""
    shared: dict[int, Any] = {id(x): x for x in chain(model.parameters(), model.buffers(), [model.psi_te])}
    fast = copy.deepcopy(model, shared).eval()
    layer: Any
    for module in [*fast.psi_enc.modules(), *fast.psi_dec.modules()]:
        for name, layer in list(module.named_children()):
            if isinstance(layer, LoraLayer):
                base: Any = layer.get_base_layer()
                setattr(module, name, Linear(layer.get_delta_weight("default").add_(base.weight), base.bias))
            elif isinstance(layer, nn.Linear) and layer.bias is not None and not isinstance(module, LoraLayer):
                setattr(module, name, Linear(layer.weight, layer.bias))
    for module in list(fast.psi_vis.modules()) if fast.psi_vis else []:
        if isinstance(module, ResNet | BasicBlock | Bottleneck | nn.Sequential):  # these call their children in order
            for (name, layer), (next_name, norm) in pairwise(list(module.named_children())):
                if isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm):
                    setattr(module, name, fuse_conv_bn_eval(layer, norm))
                    setattr(module, next_name, nn.Identity())
    return fast
