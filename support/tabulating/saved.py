"""The results that evaluate.py has saved, and whether they may stand in one table."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from support import files
from support.errors import UserError
from support.options import fields_of
from support.runs.record import Record
from support.scoring.results import FEATURES_NOTE, METRICS, Provenance


@dataclass(frozen=True)
class Saved:
    path: Path  # of its .json file
    scores: dict[str, float]
    signature: str
    convention: str
    period: bool
    provenance: Provenance
    hypotheses: list[str]
    references: list[str]

    @property
    def tokenize(self) -> str:
        """sacreBLEU's name for the tokenizer. A signature may add a version, as in ja-mecab-0.9."""
        parts = dict(part.split(":", 1) for part in self.signature.split("|"))
        return "-".join(parts["tok"].split("-")[:2])


def read_saved(place: Path, split: str) -> Saved:
    """`place` is a run's folder, or a result's .json file."""
    path = place if place.is_file() else place / "eval" / f"{split}.json"
    if not path.is_file():
        raise UserError(f"there is no result {path}; run evaluate.py --out {place}.")

    try:
        stored = json.loads(files.read_text(path))
        values = {"warning": None} | stored
        values["training"] = [Record(**record) for record in stored["training"]]
        return Saved(
            path=path,
            scores={name: float(stored[name]) for name in METRICS},
            signature=stored["signature"],
            convention=stored["convention"],
            period=stored["period"],
            provenance=Provenance(**fields_of(Provenance, values)),
            hypotheses=read_texts(path.with_suffix(".txt"), stored["sentences"]),
            references=read_texts(path.with_suffix(".ref.txt"), stored["sentences"]),
        )
    except (ValueError, KeyError, TypeError):
        cause = f"{path} is damaged, or is not a result of a checkpoint from this release"
        raise UserError(f"{cause}; run evaluate.py again.") from None


def read_texts(path: Path, count: int) -> list[str]:
    """A line has a clip's name, a tab and its sentence, which has no tab."""
    lines = files.read_text(path).split("\n")
    texts = [line.rpartition("\t")[2] for line in lines if "\t" in line]
    if len(texts) != count:
        raise UserError(f"{path} has {len(texts)} of {count} sentences; run evaluate.py again.")
    return texts


def check_comparable(results: list[Saved]) -> None:
    first = results[0]
    for result in results[1:]:
        cause = why_not_comparable(first, result)
        if cause:
            raise UserError(
                f"{first.path} and {result.path} {cause}, so they cannot share a table."
            )

    trained_on: dict[int, Saved] = {}
    for result in results:
        checksum = result.provenance.training[-1].sentences_checksum
        if checksum is not None:
            trained_on.setdefault(checksum, result)
    if len(trained_on) > 1:
        one, other, *_ = trained_on.values()
        cause = f"{one.path} and {other.path} were trained on different sentences"
        raise UserError(f"{cause}, so they cannot share a table.")


def why_not_comparable(one: Saved, other: Saved) -> str | None:
    if one.provenance.split != other.provenance.split:
        return f"are of the {one.provenance.split} and the {other.provenance.split} split"
    if one.provenance.trial != other.provenance.trial:
        return "are not both full runs, nor trials with one --limit"
    if one.references != other.references:
        return "were scored on different sentences"
    if (one.signature, one.convention) != (other.signature, other.convention):
        return "were scored by different conventions (--period, --tokenize or sacreBLEU's version)"
    return None


def notes_on(groups: dict[str, list[Saved]]) -> list[str]:
    """What the reader of a table must know of its rows, which `groups` has by their labels."""
    first = next(iter(groups.values()))[0]
    count = f"{len(first.references)} {first.provenance.split} sentences"
    if first.provenance.skipped:
        count += f", with {len(first.provenance.skipped)} more left out"
    notes = [
        f"The mean and the standard deviation over seeds, on {count}.",
        "p is against the first row, by Banerjee's test over both seeds and sentences.",
        f"Scoring: {first.convention}; BLEU {first.signature}.",
    ]

    rows_with: dict[str, set[int]] = defaultdict(set)
    for number, results in enumerate(groups.values(), start=1):
        for result in results:
            if result.provenance.features:
                rows_with[FEATURES_NOTE].add(number)
            if result.provenance.warning:
                rows_with[result.provenance.warning].add(number)

    for note, numbers in rows_with.items():
        rows = " and ".join(f"row {number}" for number in sorted(numbers))
        notes.append(note if len(numbers) == len(groups) else f"For {rows}: {note}")
    return notes
