"""Which of a model's tensors a checkpoint holds, and putting them back."""

from collections.abc import Collection

import torch
from torch import Tensor

from model import MMSLT
from support.errors import UserError
from support.runs.checkpoint import Checkpoint


def is_from_hub(name: str, model: MMSLT) -> bool:
    """Whether the language model came with this tensor. peft renames those that it adapts."""
    if not name.startswith("lm."):
        return False
    original = name.removeprefix("lm.").replace(".base_layer.", ".")
    return original in model.lm.origin.names


def hub_tensors(model: MMSLT) -> dict[str, Tensor]:
    tensors = model.state_dict(keep_vars=True)
    return {name: tensor for name, tensor in tensors.items() if is_from_hub(name, model)}


def to_save(model: MMSLT, changed: Collection[str] = ()) -> dict[str, Tensor]:
    """Every tensor that the hub cannot supply: the new ones, and its own that have `changed`."""
    name_of = {}  # by tensor, because a tied weight has several names and needs only one
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in changed or not is_from_hub(name, model):
            name_of[tensor] = name
    return {name: tensor.detach() for tensor, name in name_of.items()}


def stored_weights(checkpoint: Checkpoint, model: MMSLT) -> dict[str, Tensor]:
    """A checkpoint's tensors, without those of optimisers, or a vocabulary that is not in use."""
    others = set(checkpoint.header.parts)  # such as "optimizer"
    if not hasattr(model, "vocab"):
        others.add("vocab")
    tensors = checkpoint.tensors
    return {name: tensors[name] for name in tensors if name.partition(".")[0] not in others}


def has_its_lm(checkpoint: Checkpoint, model: MMSLT) -> bool:
    """Whether the model has the language model that one of our checkpoints was trained with."""
    header = checkpoint.header
    if header.lm_checksum is not None:
        return header.lm_checksum == model.lm.origin.checksum
    return header.lm == model.lm.origin.fingerprint


def load(checkpoint: Checkpoint, model: MMSLT) -> set[str]:
    """The checkpoint must fit the model exactly. Returns the names of the tensors it changed."""
    path = checkpoint.path
    stored = stored_weights(checkpoint, model)
    model_tensors = model.state_dict()
    if checkpoint.is_authors:  # their file has the frozen weights too, and no τ
        needed = set(model_tensors) - {"log_tau"}
    elif has_its_lm(checkpoint, model):
        needed = set(to_save(model))
    else:
        raise UserError(f"{path} was trained with another language model than {model.config.lm}.")

    misfit = f"{path} does not fit this network, as its flags and {model.config.lm} make it"
    for name in sorted(needed | set(stored)):
        if name not in stored:
            raise UserError(f"{misfit}: it lacks the tensor {name}.")
        if name not in model_tensors:
            raise UserError(f"{misfit}: it has an extra tensor {name}.")
        if stored[name].shape != model_tensors[name].shape:
            shapes = f"{list(stored[name].shape)}, not {list(model_tensors[name].shape)}"
            raise UserError(f"{misfit}: {name} has the shape {shapes}.")

    changed = copy_into(model, stored)

    # Two names of one tied weight share their memory, so the later has overwritten the earlier.
    for name in stored:
        if not same_values(model_tensors[name], stored[name]):
            cause = f"{name} is a tied weight, and should be the same tensor as its twin"
            raise UserError(f"{misfit}: {cause}.")
    return changed


def copy_into(model: MMSLT, tensors: dict[str, Tensor]) -> set[str]:
    """Returns the names of the tensors whose values this has changed."""
    model_tensors = model.state_dict()
    changed = {name for name in tensors if not same_values(model_tensors[name], tensors[name])}
    model.load_state_dict(tensors, strict=False)
    return changed


def same_values(current: Tensor, stored: Tensor) -> bool:
    return torch.equal(current.cpu(), stored.to(current.dtype))
