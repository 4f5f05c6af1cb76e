"""A checkpoint's file: tensors and a header, with a checksum of both, as safetensors."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from model import Config
from support import files
from support.errors import UserError
from support.runs import authors
from support.runs.header import FORMAT, Header, from_format_1
from support.runs.record import Record

PATHS = ("lm", "data", "frames", "descriptions_from")  # the settings that may name a folder
ZIP_SIGNATURE = b"PK\3\4"  # torch.save writes a zip file


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: dict[str, Tensor]
    header: Header

    @property
    def is_authors(self) -> bool:
        return self.header.format is None

    @property
    def records(self) -> list[Record]:
        """How its weights were trained. The authors' and earlier releases' files do not say."""
        records = [Record(**stored) for stored in self.header.training]
        if not records:
            seed = self.header.settings.get("seed")
            records = [Record(self.header.stage, seed, weights=checksum(self.tensors))]

        # `last` knows how far the run has come. For `best`, only the log beside it does.
        is_last = any(name.partition(".")[0] in self.header.parts for name in self.tensors)
        due = self.header.settings.get("epochs", 0)
        done = self.header.epoch if is_last else len(files.read_log(self.path.parent)) or due
        own = replace(records.pop(), is_last=is_last, epochs_done=done if done < due else None)
        return [*records, own]

    def check_tokenizer(self, fingerprint: int, lm: str) -> None:
        """With another, the same weights would write other words."""
        if self.header.tokenizer not in (None, fingerprint):
            cause = f"{self.path} was trained with another tokenizer than that of {lm}"
            raise UserError(f"{cause}; restore its files, or name the right model with --lm.")

    @classmethod
    def read(cls, path: str | Path, stage: str | None = None) -> "Checkpoint":
        """Ours or the authors', under any name. `stage` is the script that must have made it."""
        path = Path(path)
        if not path.is_file():
            advice = "check --init-from"
            if stage:
                advice = f"run {stage}.py, or name one with --checkpoint"
            if stage == "pretrain":  # a stage 2 that began with it needs it again to resume
                advice += " or --init-from"
            raise UserError(f"there is no checkpoint file {path}; {advice}.")

        with path.open("rb") as file:
            is_zip = file.read(4) == ZIP_SIGNATURE
        tensors, header = authors.read(path) if is_zip else read_ours(path)

        if stage and header.stage != stage:
            cause = f"{path} is a checkpoint of {header.stage}.py"
            raise UserError(f"{cause}, and this needs one of {stage}.py.")
        check_settings_are_known(header, path)
        return cls(path, tensors, header)


def check_settings_are_known(header: Header, path: Path) -> None:
    """A fork's network has settings of its own. Without them, it would translate wrongly."""
    known = {field.name for field in fields(Config)} | set(header.run_flags)
    for name in header.settings:
        if name not in known:
            raise unknown_setting(path, name)


def unknown_setting(path: Path, name: str) -> UserError:
    cause = f"{path} has the setting {name}, which this code does not know"
    return UserError(f"{cause}; open it with the code that wrote it.")


def checksum(tensors: dict[str, Tensor], stored: dict[str, Any] | None = None) -> int:
    """Of the tensors and a header as it is stored. That of weights alone serves as their name."""
    value = zlib.crc32(json.dumps(stored or {}, sort_keys=True).encode())
    for name in sorted(tensors):
        content = tensors[name].cpu().flatten().view(torch.uint8).numpy()
        value = zlib.crc32(content.data, value)
    return value


def write(path: Path, tensors: dict[str, Tensor], header: Header) -> None:
    # A folder is recorded both from the root and from this file. So it is found if the file moves
    # alone, and if the two move together.
    settings = dict(header.settings)
    nearby = {}
    for name in PATHS:
        if settings.get(name) and os.path.exists(settings[name]):
            settings[name] = os.path.abspath(settings[name])
            nearby[name] = os.path.relpath(settings[name], path.parent)

    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    stored = replace(header, settings=settings, nearby=nearby).to_json()
    stored["checksum"] = checksum(tensors, stored)
    files.write(path, save(tensors, metadata={"mmslt": json.dumps(stored)}))


def read_ours(path: Path) -> tuple[dict[str, Tensor], Header]:
    with open_ours(path) as (file, stored):
        names = file.keys()
        tensors = {name: file.get_tensor(name).clone() for name in names}
        if stored.pop("checksum") != checksum(tensors, stored):
            raise damaged(path)

    if stored["format"] == 1:
        stored = from_format_1(stored, checksum(tensors))
    return tensors, with_moved_folders(Header.from_json(stored), path)


def read_header(path: Path) -> Header:
    """The header alone. That is quick, and leaves the checksum unchecked."""
    with open_ours(path) as (_, stored):
        if stored["format"] > 1:
            return Header.from_json(stored)
    _, header = read_ours(path)  # part of a header of format 1 is computed from its tensors
    return header


@contextmanager
def open_ours(path: Path) -> Iterator[tuple[safe_open, dict[str, Any]]]:
    """The open file, and its header as it is stored."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            stored = json.loads(metadata["mmslt"])
            if stored["format"] > FORMAT:
                cause = f"{path} has format {stored['format']}, newer than this release's"
                raise UserError(f"{cause}; update mmslt.")
            yield file, stored
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise damaged(path) from None


def damaged(path: Path) -> UserError:
    return UserError(f"{path} is damaged, or is not an mmslt checkpoint.")


def with_moved_folders(header: Header, path: Path) -> Header:
    """Where a folder is gone from its old place but has moved with the file, take the new one."""
    settings = dict(header.settings)
    for name, relative in header.nearby.items():
        moved = path.parent / relative
        if not os.path.exists(settings[name]) and moved.exists():
            settings[name] = os.path.normpath(moved)
    return replace(header, settings=settings)
