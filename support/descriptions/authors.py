"""The descriptions that the paper's authors released: a *_SLdescriptions.SPLIT for each split."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from support import torch_files
from support.descriptions.store import NOT_FITTED
from support.errors import UserError
from support.reading.clips import Clip
from support.splits import without_split

FILES = "[!.]*_SLdescriptions.*"
MLLM = "the authors' files"  # in the place of a model's name, which the files do not give
Field = Literal["texts", "bert_feat"]  # a list of T texts, and a tensor of shape (T, 768)


@functools.cache
def read_file(path: Path) -> dict[str, dict[Field, Any]]:
    """Each clip's fields. Their script writes only texts, and their notebook adds the features."""
    content = torch_files.load(path)
    error = UserError(f"{path} is not a description file in the authors' layout.")
    if not isinstance(content, dict):
        raise error

    clips: dict[str, dict[Field, Any]] = {}
    for name, value in content.items():
        if isinstance(value, list):
            clips[without_split(name)] = {"texts": value}
        elif isinstance(value, dict):
            clips[without_split(name)] = value
        else:
            raise error
    return clips


class AuthorsDescriptions:
    """It reads as a Store does."""

    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.files = sorted(folder.glob(FILES))
        self.splits = [file.suffix.removeprefix(".") for file in self.files]
        self.settings: dict[str, Any] = NOT_FITTED | {"mllm": MLLM}

    def check(self, clips: Sequence[Clip]) -> None:
        for clip in clips:
            self.find(clip, "bert_feat")

    def features(self, clip: Clip) -> np.ndarray:
        return self.find(clip, "bert_feat").detach().float().numpy()

    def texts(self, clip: Clip) -> list[str]:
        return self.find(clip, "texts")

    def find(self, clip: Clip, field: Field) -> Any:
        records = self.records_of(clip)
        if not records:
            files = f"*_SLdescriptions.{clip.split} in {self.path}"
            raise UserError(f"no {files} has descriptions for {clip.name}.")

        found = [record[field] for record in records if field in record]
        if not found:
            raise UserError(
                f"{self.path} holds texts without features; embed them with describe.py "
                f"--texts-from {self.path}, and then leave out --descriptions-from."
            )
        values = found[0]
        if len(values) != clip.frames:
            counts = f"{clip.frames} frames, but {len(values)} descriptions"
            raise UserError(f"{clip.name} has {counts} in {self.path}.")
        return values

    def records_of(self, clip: Clip) -> list[dict[Field, Any]]:
        """What the files of its split have under the clip's name, or under that of its file."""
        records = []
        for file, split in zip(self.files, self.splits, strict=True):
            if split != clip.split:
                continue
            clips = read_file(file)
            for name in (clip.name, clip.path.name, clip.path.stem):
                if name in clips:
                    records.append(clips[name])
        return records
