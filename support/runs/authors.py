"""The checkpoint that the paper's authors released, best_checkpoint.pth."""

from pathlib import Path

from torch import Tensor

from support import torch_files
from support.descriptions.sources import AUTHORS_ENCODER
from support.errors import UserError
from support.runs.header import Header

# How each of their tensors' names starts, and how ours does.
PREFIXES = {
    "backbone.resnet.": "psi_vis.backbone.",
    "descriptproj.encoder.": "psi_dm.",
    "conv.temporal_conv.0.": "psi_ma.branches.0.0.conv.",
    "conv.temporal_conv.1.": "psi_ma.branches.0.0.norm.",
    "conv.temporal_conv.4.": "psi_ma.branches.0.1.conv.",
    "conv.temporal_conv.5.": "psi_ma.branches.0.1.norm.",
    "projector.encoder.": "psi_ma.mlp.",
    "mbart.base_model.model.": "lm.",
}


def read(path: Path) -> tuple[dict[str, Tensor], Header]:
    """Their tensors under our names, and a header with the little that their file says."""
    content = torch_files.load(path)
    theirs = content.get("model") if isinstance(content, dict) else None
    if not isinstance(theirs, dict) or not all(isinstance(x, Tensor) for x in theirs.values()):
        raise UserError(f"{path} is not a checkpoint in the authors' layout.")

    tensors = {our_name(name, path): tensor for name, tensor in theirs.items()}
    settings = {"image_size": getattr(content.get("args"), "input_size", 224)}
    return tensors, Header("finetune", settings, format=None, encoder=AUTHORS_ENCODER)


def our_name(name: str, path: Path) -> str:
    for their_prefix, our_prefix in PREFIXES.items():
        if name.startswith(their_prefix):
            return our_prefix + name.removeprefix(their_prefix)
    raise UserError(f"{path} holds {name}, which the authors' stage 2 network does not have.")
