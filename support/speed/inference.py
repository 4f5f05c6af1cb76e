"""A copy of a trained network that computes the same, faster, and cannot be trained."""

import copy

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from model import MMSLT, VisualEncoder
from support import ranks
from support.speed.chunks import InChunks
from support.speed.linear import replace_linears
from support.speed.search import share_among_beams


@torch.no_grad()
def for_inference(model: MMSLT) -> MMSLT:
    """It is in eval mode. It shares the language model's weights with `model`, and changes none."""
    shared = {id(weight): weight for weight in model.lm.parameters()}
    fast = copy.deepcopy(model, memo=shared).eval()

    if not model.config.lm_bf16:  # in which the sum would round away most of LoRA
        merge_lora(fast.lm)
        replace_linears(fast.lm)
    share_among_beams(fast.psi_dec)
    if fast.psi_vis is not None:
        backbone = chunked(fast.psi_vis).eval()
        device_has_bf16 = ranks.autocast_type() == torch.bfloat16
        backbone.runs_in_bf16 = backbone.was_trained_in_bf16 and device_has_bf16
    return fast


def chunked(psi_vis: VisualEncoder) -> InChunks:
    """Its backbone, which is first put in an InChunks if need be."""
    if not isinstance(psi_vis.backbone, InChunks):
        psi_vis.backbone = InChunks(psi_vis.backbone)
    return psi_vis.backbone


def merge_lora(lm: nn.Module) -> None:
    """Put one plain layer, W + (α/r) B A, in the place of each adapted one."""
    for name, layer in list(lm.named_modules()):
        if isinstance(layer, LoraLayer):
            plain = layer.get_base_layer()
            plain.weight = nn.Parameter(plain.weight.clone())  # peft merges in place
            layer.merge()
            lm.set_submodule(name, plain)
