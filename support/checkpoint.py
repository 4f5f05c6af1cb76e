"""Checkpoints: what was trained, and the settings to rebuild the rest, in one safetensors file."""

import dataclasses, json, os, re, zlib
from pathlib import Path
from typing import Any
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.optim import Optimizer
from model import MMSLT, Config, create_backbone
from support import authors, files, hub, language
from support.cli import Flags, UserError, flag, say

FORMAT = 2
PATHS = ("lm", "data", "frames", "descriptions_from")  # settings that may name a folder
DATA = ("data", "frames", "columns", "fps", "lang", "descriptions_from", "limit")
NETWORK = tuple(field.name for field in dataclasses.fields(Config))


def build(settings: dict[str, Any], device: torch.device, fresh: bool) -> tuple[MMSLT, language.Tokenizer]:
    """The network that these settings describe. One that is not `fresh` is about to be loaded, and skips ImageNet."""
    config = Config(**{name: settings[name] for name in NETWORK if name in settings})
    if not config.video and (config.mapper or not config.descriptions):
        raise UserError("--no-video needs --no-mapper, and descriptions to translate from.")
    config.imagenet &= fresh
    if config.video and fresh:
        with hub.loading(f"the backbone {config.backbone}"):
            create_backbone(config)
    tokenizer = language.Tokenizer(config.lm, settings["lang"])
    return MMSLT(config, language.load_lm(config.lm)).to(device), tokenizer


def trained(model: MMSLT) -> dict[str, Tensor]:
    """Every tensor that the hub cannot supply: the new parts, and what was ever trained of the language model."""
    state = model.state_dict(keep_vars=True)
    model.pretrained -= {name for name, x in state.items() if x.requires_grad}
    names = {id(x): name for name, x in state.items() if name not in model.pretrained}  # a tied weight has several
    return {name: state[name].detach() for name in names.values()}


def checksum(tensors: dict[str, Tensor], info: dict[str, Any]) -> int:
    value = zlib.crc32(json.dumps(info, sort_keys=True).encode())
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].cpu().flatten().view(torch.uint8).numpy().data, value)
    return value


def write(path: Path, tensors: dict[str, Tensor], settings: dict[str, Any], **info: Any) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    # A folder is recorded from the root and from here, so it is found when this file moves and when both do.
    folders = {key: os.path.abspath(settings[key]) for key in PATHS if os.path.exists(settings.get(key) or "")}
    nearby = {key: os.path.relpath(folder, path.parent) for key, folder in folders.items()}
    info |= {"format": FORMAT, "settings": settings | folders, "nearby": nearby}
    files.write(path, save(tensors, {"mmslt": json.dumps(info | {"checksum": checksum(tensors, info)})}))


def pack(parts: dict[str, Any], model: MMSLT) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The state of optimisers and the like: tensors with names such as optimizer.log_tau.exp_avg, and plain data."""
    tensors: dict[str, Tensor] = {}
    plain = {}
    for key, part in parts.items():
        plain[key] = [float(g["lr"]) for g in part.param_groups] if isinstance(part, Optimizer) else part.state_dict()
        for name, weight in model.named_parameters() if isinstance(part, Optimizer) else ():
            tensors |= {f"{key}.{name}.{kind}": torch.as_tensor(x) for kind, x in part.state.get(weight, {}).items()}
    return tensors, plain


def read_ours(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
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
        if not os.path.exists(info["settings"][key]) and (path.parent / relative).exists():
            info["settings"][key] = os.path.normpath(path.parent / relative)
    if info["format"] == 1:  # the same facts under today's names. It recorded no clips, frame rate or shape.
        info["ancestors"] = [*filter(None, [info["identity"].get("stage 1's weights")]), checksum(tensors, {})]
        info["parts"] = {"optimizer": [], "scaler": info.get("scaler")}
        info |= {"rates": {}, "score": info.get("merit"), "best_score": None}
    return tensors, info


@dataclasses.dataclass
class Checkpoint:
    path: Path
    tensors: dict[str, Tensor]
    info: dict[str, Any]
    settings: dict[str, Any]  # the flags of the run that wrote it

    @classmethod
    def read(cls, path: str | Path, stage: str | None = None) -> "Checkpoint":
        """Ours or the authors', whatever the file is called. `stage` is the script that should have written it."""
        if not (path := Path(path)).is_file():
            advice = f"run {stage}.py, or name one with --checkpoint" if stage else "check --init-from"
            raise UserError(f"there is no checkpoint file {path}; {advice}.")
        with path.open("rb") as file:
            tensors, info = (authors.read_checkpoint if file.read(4) == b"PK\3\4" else read_ours)(path)  # a zip
        if stage not in (None, info["stage"]):
            raise UserError(f"{path} is a checkpoint of {info['stage']}.py, and this needs one of {stage}.py.")
        return cls(path, tensors, info, info["settings"])

    def inherit_settings(self, args: Flags, names: tuple[str, ...]) -> None:
        """Give `args` these settings, except where the command line has its own, and say which it overrides."""
        for name in (name for name in names if name in self.settings):
            old, new = self.settings[name], getattr(args, name, None)
            if name not in args.typed:
                if "data" in args.typed and name in ("frames", "columns"):  # other data has its own frames and times
                    old = re.sub(r"\w+ *= *(,|$)", "", old) if old and name == "columns" else None
                setattr(args, name, old)
            elif old != new and old != os.path.abspath(str(new)):
                say(f"{flag(name, new)} overrides the checkpoint's {name} ({old}).")

    def network(self, device: torch.device, **overrides: Any) -> tuple[MMSLT, language.Tokenizer]:
        settings = self.settings | {name: value for name, value in overrides.items() if value is not None}
        if "lang" not in settings:
            raise UserError("the authors' checkpoint does not name its language; give --lang de or --lang zh.")
        if not overrides.get("lm") and "lm" in self.info.get("nearby", {}) and not os.path.isdir(settings["lm"]):
            raise UserError(f"the language model is no longer in {settings['lm']}; name its folder with --lm.")
        model, tokenizer = build(settings, device, fresh=False)
        self.load_into(model)
        return model, tokenizer

    def initialise(self, model: MMSLT) -> set[str]:
        """For --init-from: give a new network each part that fits whole, such as psi_vis. Returns the other parts."""
        places, ours = model.state_dict(), self.tensors
        fit = {name for name in places if name in ours and ours[name].shape == places[name].shape}
        new = {name.split(".")[0] for name in trained(model).keys() - fit}
        new |= {"lm"} if self.info.get("lm") not in (None, model.lm.config.fingerprint) else set()
        taken = {name: ours[name] for name in fit if name.split(".")[0] not in new}
        model.pretrained -= {name for name in taken if not torch.equal(taken[name], places[name].cpu())}
        model.load_state_dict(taken, strict=False)
        took = ", ".join(sorted({name.split(".")[0] for name in taken}))
        say(f"Took {took or 'nothing'} from {self.path}. New: {', '.join(sorted(new)) or 'nothing'}.")
        return new

    def load_into(self, model: MMSLT, parts: dict[str, Any] | None = None) -> None:
        """Every tensor must have its place, and every place its tensor."""
        ours = {name: x for name, x in self.tensors.items() if name.partition(".")[0] not in self.info["parts"]}
        if "vocab" in ours:
            model.vocab = ours["vocab"].to(model.log_tau.device)
        places = model.state_dict()
        if self.info.get("authors"):  # their file has the frozen weights too, and no τ
            needed = places.keys() - {"log_tau"}
        elif self.info["lm"] == model.lm.config.fingerprint:
            needed = set(trained(model))
        else:
            raise UserError(f"{self.path} was trained with another language model than {model.config.lm}.")
        model.pretrained -= ours.keys()  # so they are saved again, even if they are frozen from now on
        misfit = f"{self.path} does not fit this network, as its flags and {model.config.lm} make it"
        for name in sorted(needed | ours.keys()):
            if name not in ours or name not in places:
                raise UserError(f"{misfit}: it {'has an extra' if name in ours else 'lacks the'} tensor {name}.")
            if (shape := ours[name].shape) != places[name].shape:
                raise UserError(f"{misfit}: {name} has the shape {list(shape)}, not {list(places[name].shape)}.")
        model.load_state_dict(ours, strict=False)
        for name in (name for name in ours if not torch.equal(places[name].cpu(), ours[name].to(places[name].dtype))):
            raise UserError(f"{misfit}: {name} is a tied weight, and should be the same tensor as its twin.")
        for key, part in (parts or {}).items():
            if isinstance(part, Optimizer):
                self.load_optimizer(key, part, dict(model.named_parameters()))
            elif state := self.info["parts"].get(key):
                part.load_state_dict(state)

    def load_optimizer(self, key: str, optimizer: Optimizer, weights: dict[str, Any]) -> None:
        for name in (name for name in self.tensors if name.startswith(f"{key}.")):
            place, _, kind = name.removeprefix(f"{key}.").rpartition(".")
            weight, x = weights[place], self.tensors[name]
            # A fused optimiser needs its state laid out in memory as the weight is.
            optimizer.state[weight][kind] = torch.empty_like(weight).copy_(x) if x.shape == weight.shape else x
        optimizer.load_state_dict(optimizer.state_dict())  # which moves each tensor to the device it is wanted on
        for group, lr in zip(optimizer.param_groups, self.info["parts"].get(key, []), strict=False):
            group["lr"] = lr  # a scheduler may go on from it
