"""Checkpoints: what was trained, and the settings to rebuild the rest, in one safetensors file."""

import json
import os
import zlib
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from model import MMSLT, Config
from support import authors, files, hub
from support.cli import Flags, UserError, flag, say
from support.language import Tokenizer, load_lm

FORMAT = 1
PATHS = ("lm", "data", "frames", "descriptions_from")  # settings that may name a folder
DATA = ("data", "frames", "lang", "descriptions_from")
NETWORK = tuple(field.name for field in fields(Config))


def build(settings: dict[str, Any], device: torch.device, fresh: bool) -> tuple[MMSLT, Tokenizer]:
    """The network that these settings describe. One that is not `fresh` is about to be loaded, and skips ImageNet."""
    config = Config(**{name: settings[name] for name in NETWORK if name in settings})
    if not config.video and (config.mapper or not config.descriptions):
        raise UserError("--no-video needs --no-mapper, and descriptions to translate from.")
    tokenizer, lm = Tokenizer(config.lm, settings["lang"]), load_lm(config.lm)
    with hub.loading(f"the backbone {config.backbone}"):
        model = MMSLT(replace(config, imagenet=config.imagenet and fresh), lm)
    return model.to(device), tokenizer


def trained(model: MMSLT) -> dict[str, Tensor]:
    """Everything but the language model's frozen weights."""
    state = model.state_dict()
    return {name: state[name] for name in state if "lora_" in name or not name.startswith(("lm.", "psi_te."))}


def fingerprint(model: MMSLT) -> int:
    """A checksum of a few values from each frozen matrix, which tells one language model from another."""
    matrices = [weight for name, weight in model.lm.named_parameters() if "lora_" not in name and weight.dim() == 2]
    samples = {weight.detach()[-1, :16].cpu().numpy().tobytes() for weight in matrices}
    return zlib.crc32(b"".join(sorted(samples)))


def checksum(tensors: dict[str, Tensor], info: dict[str, Any]) -> int:
    value = zlib.crc32(json.dumps(info, sort_keys=True).encode())
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].flatten().numpy().data, value)
    return value


def write(path: Path, tensors: dict[str, Tensor], settings: dict[str, Any], **info: Any) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    # A folder is recorded from the root and from here, so it is found when this file moves and when both do.
    folders = {key: os.path.abspath(settings[key]) for key in PATHS if os.path.isdir(settings.get(key) or "")}
    nearby = {key: os.path.relpath(folder, path.parent) for key, folder in folders.items()}
    info |= {"format": FORMAT, "settings": settings | folders, "nearby": nearby}
    files.write(path, save(tensors, {"mmslt": json.dumps(info | {"checksum": checksum(tensors, info)})}))


@dataclass
class Checkpoint:
    path: Path
    tensors: dict[str, Tensor]
    info: dict[str, Any]

    @classmethod
    def read(cls, path: str | Path, stage: str) -> "Checkpoint":
        """Ours or the authors', whatever the file is called. `stage` is the script that should have written it."""
        path = Path(path)
        if not path.is_file():
            raise UserError(f"there is no checkpoint file {path}; run {stage}.py, or name one with --checkpoint.")
        with path.open("rb") as file:
            is_zip = file.read(4) == b"PK\3\4"
        if is_zip:
            tensors, settings = authors.read_checkpoint(path)
            found = cls(path, tensors, {"stage": "finetune", "settings": settings, "authors": True})
        else:
            found = cls.read_ours(path)
        if found.info["stage"] != stage:
            raise UserError(f"{path} is a checkpoint of {found.info['stage']}.py, and this needs one of {stage}.py.")
        return found

    @classmethod
    def read_ours(cls, path: Path) -> "Checkpoint":
        try:
            with safe_open(path, "pt") as file:
                info = json.loads((file.metadata() or {})["mmslt"])
                if info["format"] > FORMAT:
                    raise UserError(f"{path} has format {info['format']}, newer than this release's; update mmslt.")
                tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
            if info.pop("checksum") != checksum(tensors, info):
                raise ValueError
        except (SafetensorError, KeyError, ValueError):
            raise UserError(f"{path} is damaged, or is not an mmslt checkpoint.") from None
        for key, relative in info["nearby"].items():
            if not os.path.isdir(info["settings"][key]) and (path.parent / relative).is_dir():
                info["settings"][key] = os.path.normpath(path.parent / relative)
        return cls(path, tensors, info)

    @property
    def settings(self) -> dict[str, Any]:
        return self.info["settings"]

    def hand_down(self, args: Flags, names: tuple[str, ...]) -> None:
        """Give `args` these settings, except where the command line has its own, and say which it overrides."""
        for name in (name for name in names if name in self.settings):
            old, new = self.settings[name], getattr(args, name, None)
            if name not in args.typed:
                if not (name == "frames" and "data" in args.typed):  # another data set has its own frames
                    setattr(args, name, old)
            elif old != new and old != os.path.abspath(str(new)):
                say(f"{flag(name, new)} overrides the checkpoint's {name} ({old}).")

    def network(self, device: torch.device, **overrides: Any) -> tuple[MMSLT, Tokenizer]:
        settings = self.settings | {name: value for name, value in overrides.items() if value is not None}
        if "lang" not in settings:
            raise UserError("the authors' checkpoint does not name its language; give --lang de or --lang zh.")
        if not overrides.get("lm") and "lm" in self.info.get("nearby", {}) and not os.path.isdir(settings["lm"]):
            raise UserError(f"the language model is no longer in {settings['lm']}; name its folder with --lm.")
        model, tokenizer = build(settings, device, fresh=False)
        self.load_into(model)
        return model, tokenizer

    def load_into(self, model: MMSLT) -> None:
        """Every tensor must have its place, and every place its tensor."""
        ours = {name: tensor for name, tensor in self.tensors.items() if not name.startswith("optimizer.")}
        if "vocab" in ours:
            model.vocab = ours["vocab"].to(model.log_tau.device)
        if self.info.get("authors"):  # their file has the frozen weights too, and no τ
            state = model.state_dict()
            places = {name: state[name] for name in state if not name.startswith(("psi_te.", "log_tau"))}
        elif self.info["lm"] == fingerprint(model):
            places = trained(model)
        else:
            raise UserError(f"{self.path} was trained with another language model than {model.config.lm}.")
        misfit = f"{self.path} does not fit the network built on {model.config.lm}"
        for name in sorted(places.keys() | ours.keys()):
            if name not in ours or name not in places:
                raise UserError(f"{misfit}: it {'has an extra' if name in ours else 'lacks the'} tensor {name}.")
            if (shape := ours[name].shape) != places[name].shape:
                raise UserError(f"{misfit}: {name} has the shape {list(shape)}, not {list(places[name].shape)}.")
        first: dict[int, str] = {}  # tied weights have several names for one place
        for name, place in places.items():
            twin = first.setdefault(place.data_ptr(), name)
            if twin == name:
                place.copy_(ours[name])
            elif not torch.equal(ours[twin], ours[name]):
                raise UserError(f"{misfit}: {twin} and {name} should be the same tensor.")
