"""The flags that several commands share, and the checks of their values."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from support.errors import UserError
from support.splits import split_named

Fit = Literal["height", "crop", "none"]  # as in model.py, which is slow to import


@dataclass(frozen=True)
class Flags:
    """The base of every command's options. They are frozen, so no code can change a setting."""

    def check(self) -> None:
        """Refuse a bad value. A subclass calls this, and adds the checks of its own fields."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, float) and not math.isfinite(value):
                raise UserError(f"{flag(field.name)} must be a finite number.")


@dataclass(frozen=True)
class DataOptions(Flags):
    data: str = "data"
    """The data set's folder, whose layout is recognised, or one table with a split column."""
    frames: str | None = None
    """The folder that holds the clips, if they are not under --data."""
    columns: str | None = None
    """A table's columns, such as video=yid,text=raw-text. Also start, end, split, fps, name."""
    fps: float | None = None
    """The frame rate of folders of frames. It is known for the named data sets."""
    lang: str | None = None
    """The language of the sentences: de, zh, en and so on. It is known for the named data sets."""
    skip_bad_clips: bool = False
    """Leave out, and name, the clips that are missing or have no sentence."""
    out: str = "runs/mmslt"
    """The run's folder."""
    limit: int | None = None
    """A trial on the first N clips of each split, which is kept apart in OUT/trial-N."""

    # This is no flag. It names those of `columns`, `fps` and `lang` whose values came from a
    # checkpoint that may be of other data. What this data set says of itself overrides them.
    inherited: tyro.conf.Suppress[frozenset[str]] = frozenset()

    def check(self) -> None:
        super().check()
        require_positive(self, "fps", "limit")

    def folder(self, stage: str) -> Path:
        if self.limit:
            return Path(self.out, f"trial-{self.limit}", stage)
        return Path(self.out, stage)

    def best_checkpoint(self, stage: str) -> Path:
        """That of the stage. A trial that has not run the stage takes that of the full run."""
        for folder in (self.folder(stage), Path(self.out, stage)):
            if folder.exists():
                return folder / "best.safetensors"

        trials = sorted(Path(self.out).glob(f"trial-*/{stage}/best.safetensors"))
        if trials:
            limit = trials[0].parent.parent.name.removeprefix("trial-")
            advice = f"add --limit {limit}, or run {stage}.py without it"
            raise UserError(f"{self.out} has only a trial of {stage}.py; {advice}.")
        return Path(self.out, stage, "best.safetensors")


@dataclass(frozen=True)
class SearchOptions(Flags):
    max_new_tokens: int = 150
    """The longest translation."""
    beams: int = 8
    """The width of the beam search."""

    def check(self) -> None:
        super().check()
        require_positive(self, "max_new_tokens", "beams")


@dataclass(frozen=True)
class TranslationOptions(SearchOptions, DataOptions):
    checkpoint: str | None = None
    """One of ours or the authors', if it is not OUT/finetune/best.safetensors."""
    lm: str | None = None
    """The language model, if it has moved or the checkpoint is the authors'."""
    batch_size: int = 32
    """The most clips that a rank decodes together."""
    workers: int | None = None
    """Loader processes for each rank. Otherwise it takes the spare cores beside a GPU."""
    split: str | None = None
    """Take only these rows of a table with a split column: train, dev or test."""
    fit: Fit | None = None
    """How to fit a clip of another shape than the training clips, if not as in training."""

    def check(self) -> None:
        super().check()
        require_positive(self, "batch_size")
        require_not_negative(self, "workers")

    @property
    def split_name(self) -> str | None:
        """--split as this project spells it: val and valid are dev."""
        return None if self.split is None else split_named(self.split, "--split")


@dataclass(frozen=True)
class EvaluationOptions(TranslationOptions):
    split: str | None = None
    """The clips to translate: train, dev, or by default test. With --ref, the rows to take."""
    descriptions_from: str | None = None
    """The folder of the descriptions, if they are not the run's own."""
    hyp: str | None = None
    """Score this file of translations, and run no model."""
    ref: str | None = None
    """The references for --hyp: a text file, a table or a label file."""
    compare: str | None = None
    """Another system's translations, for a paired permutation test."""
    hyp_column: str | None = None
    """The column of the sentences, if --hyp is a table."""
    ref_column: str | None = None
    """The same for --ref."""
    compare_column: str | None = None
    """The same for --compare."""
    period: bool = False
    """Append " ." to each sentence, as SignJoey and many later papers do."""

    def check(self) -> None:
        super().check()
        if bool(self.hyp) != bool(self.ref):
            raise UserError("scoring files takes both --hyp and --ref.")
        for name in ("checkpoint", "limit"):
            if self.hyp and getattr(self, name):
                raise UserError(f"--{name} picks a model, and does not go with --hyp.")
        for name in ("hyp", "ref", "compare"):
            if getattr(self, f"{name}_column") and not getattr(self, name):
                raise UserError(f"--{name}-column needs --{name}.")


def require_positive(args: Flags, *names: str) -> None:
    for name in names:
        value = getattr(args, name)
        if value is not None and value <= 0:
            raise UserError(f"{flag(name)} must be more than zero.")


def require_not_negative(args: Flags, *names: str) -> None:
    for name in names:
        value = getattr(args, name)
        if value is not None and value < 0:
            raise UserError(f"{flag(name)} must be at least zero.")


def flag(name: str, value: object = None) -> str:
    """A setting as it is typed: --epochs, --epochs 80, --small-vocab or --no-mapper."""
    word = name.replace("_", "-")
    if value is False:
        return f"--no-{word}"
    if value is True or value is None:
        return f"--{word}"
    return f"--{word} {value}"


def changed_names(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """The settings that both have, with different values."""
    return [name for name in new if name in old and old[name] != new[name]]


def describe_change(name: str, old: object, new: object) -> str:
    return f"{name} was {old!r}, now {new!r}"


def fields_of(record: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the values that the dataclass has a field for."""
    names = [field.name for field in dataclasses.fields(record)]
    return {name: values[name] for name in names if name in values}
