"""Saving and restoring what else has a state: optimisers, schedulers and scalers, by keyword.

An optimiser's tensors are stored by their weights' names, such as optimizer.log_tau.exp_avg. So
they do not depend on the order of its groups.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from model import MMSLT
from support.errors import UserError
from support.runs.checkpoint import Checkpoint


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


def optimizers_in(stateful: dict[str, Stateful]) -> dict[str, Optimizer]:
    return {key: each for key, each in stateful.items() if isinstance(each, Optimizer)}


def check_weights_are_saved(stateful: dict[str, Stateful], model: MMSLT) -> None:
    saved = set(model.parameters())
    for optimizer in optimizers_in(stateful).values():
        for group in optimizer.param_groups:
            if not saved.issuperset(group["params"]):
                cause = "a weight is trained that is not the model's, so it would not be saved"
                raise UserError(f"{cause}; create it in model.py.")


def learning_rates(stateful: dict[str, Stateful]) -> dict[str, float]:
    """For the logs: "lr", and for any further optimiser "lr_" and its keyword."""
    rates = {}
    for key, optimizer in optimizers_in(stateful).items():
        name = "lr" if key == "optimizer" else f"lr_{key}"
        rates[name] = float(optimizer.param_groups[0]["lr"])
    return rates


def tensors_of(stateful: dict[str, Stateful], model: MMSLT) -> dict[str, Tensor]:
    name_of: dict[Tensor, str] = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        name_of.setdefault(weight, name)  # the first of a tied weight's names

    tensors = {}
    for key, optimizer in optimizers_in(stateful).items():
        for weight, state in optimizer.state.items():
            for kind, value in state.items():
                tensors[f"{key}.{name_of[weight]}.{kind}"] = torch.as_tensor(value)
    return tensors


def plain_state_of(stateful: dict[str, Stateful]) -> dict[str, Any]:
    """The rest, which goes in the header. Of an optimiser, that is each group's learning rate."""
    plain: dict[str, Any] = {}
    for key, each in stateful.items():
        if isinstance(each, Optimizer):
            plain[key] = [float(group["lr"]) for group in each.param_groups]
        else:
            plain[key] = each.state_dict()
    return plain


def restore(stateful: dict[str, Stateful], checkpoint: Checkpoint, model: MMSLT) -> None:
    for key, each in stateful.items():
        plain = checkpoint.header.parts.get(key)
        if isinstance(each, Optimizer):
            restore_tensors(key, each, checkpoint, model)
            for group, rate in zip(each.param_groups, plain or [], strict=False):
                group["lr"] = rate  # a scheduler may go on from it
        elif plain:
            each.load_state_dict(plain)


def restore_tensors(key: str, optimizer: Optimizer, checkpoint: Checkpoint, model: MMSLT) -> None:
    weights = model.state_dict(keep_vars=True)
    for name, tensor in checkpoint.tensors.items():
        if not name.startswith(f"{key}."):
            continue
        weight_name, _, kind = name.removeprefix(f"{key}.").rpartition(".")
        weight = weights[weight_name]
        if tensor.shape == weight.shape:
            # A fused optimiser needs its state laid out in memory as the weight is.
            tensor = torch.empty_like(weight).copy_(tensor)
        optimizer.state[weight][kind] = tensor

    # Loading moves each tensor to the device on which the optimiser wants it.
    optimizer.load_state_dict(optimizer.state_dict())
