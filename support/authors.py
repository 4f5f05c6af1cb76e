"""The files that the paper's authors released: best_checkpoint.pth and the *_SLdescriptions.* files."""

import argparse, functools, re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
import numpy as np
import torch
from torch import Tensor
from support.cli import UserError
from support.datasets import FORMATS, without_split
from support.video import Clip

NAMES = FORMATS["authors_tensors"]


def load(path: Path) -> Any:
    """torch.load for tensors and plain data alone. The tensors stay on disk until they are used."""
    allowed: list[Any] = [argparse.Namespace, (lambda *_: {}, "collections.defaultdict"), dict, list]
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        if asked := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(f"{path} asks for {asked[1]}, which could run code, so it is not loaded.") from None
        raise UserError(f"{path} is damaged, or is not a PyTorch file.") from None


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Their tensors under our names, and what our checkpoints say of themselves."""
    content = load(path)
    theirs = content.get("model") if isinstance(content, dict) else None
    if not isinstance(theirs, dict) or not all(isinstance(tensor, Tensor) for tensor in theirs.values()):
        raise UserError(f"{path} is not a checkpoint in the authors' layout.")
    tensors = {}
    for name, tensor in theirs.items():
        if not (prefix := next((prefix for prefix in NAMES if name.startswith(prefix)), None)):
            raise UserError(f"{path} holds {name}, which the authors' stage 2 network does not have.")
        tensors[NAMES[prefix] + name.removeprefix(prefix)] = tensor
    settings = {"image_size": getattr(content.get("args"), "input_size", 224)}
    return tensors, {"stage": "finetune", "settings": settings, "parts": {}, "authors": True}


@functools.cache
def read_descriptions(path: Path) -> dict[str, dict]:
    """Their describing script writes each clip's texts. Their notebook makes that {"texts": ..., "bert_feat": ...}."""
    content = load(path)
    if not isinstance(content, dict) or not all(isinstance(clip, list | dict) for clip in content.values()):
        raise UserError(f"{path} is not a description file in the authors' layout.")
    return {without_split(name): {"texts": clip} if isinstance(clip, list) else clip for name, clip in content.items()}


class AuthorsDescriptions:
    FILES = "[!.]*_SLdescriptions.*"

    def __init__(self, folder: Path) -> None:
        self.path, self.files = folder, sorted(folder.glob(self.FILES))
        self.settings: dict[str, Any] = {"mllm": "the authors' files"}
        self.splits = [file.suffix[1:] for file in self.files]

    def find(self, clip: Clip, field: str) -> Any:
        files = [read_descriptions(file) for file in self.files if file.suffix == f".{clip.split}"]
        entries = [file[name] for file in files for name in (clip.name, clip.path.name, clip.path.stem) if name in file]
        if not entries:
            raise UserError(f"no *_SLdescriptions.{clip.split} in {self.path} has descriptions for {clip.name}.")
        if (values := next((entry[field] for entry in entries if field in entry), None)) is None:
            advice = f"embed them with describe.py --texts-from {self.path}, and then leave out --descriptions-from"
            raise UserError(f"{self.path} holds texts without features; {advice}.")
        if len(values) != clip.frames:
            raise UserError(f"{clip.name} has {clip.frames} frames, but {len(values)} descriptions in {self.path}.")
        return values

    def check(self, clips: Sequence[Clip]) -> None:
        for clip in clips:
            self.find(clip, "bert_feat")

    def features(self, clip: Clip) -> np.ndarray:
        return self.find(clip, "bert_feat").detach().float().numpy()

    def texts(self, clip: Clip) -> list[str]:
        return self.find(clip, "texts")
