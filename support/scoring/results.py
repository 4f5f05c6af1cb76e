"""A score with all that is needed to publish it, as text and as JSON."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from support.console import LEADER
from support.runs.record import Record
from support.scoring import chrf
from support.scoring.significance import Difference, Interval

METRICS = {
    "bleu1": "BLEU-1",
    "bleu2": "BLEU-2",
    "bleu3": "BLEU-3",
    "bleu4": "BLEU-4",
    "rouge_l": "ROUGE-L",
    "chrf": "chrF",
}
FEATURES_NOTE = (
    "Trained on fixed features, which is not the paper's method: there is no augmentation, "
    "and the paper's Table C.6 loses 5.8 BLEU-4 by freezing the visual encoder."
)


@dataclass(frozen=True)
class Provenance:
    """What was evaluated, and on what."""

    seen: dict[str, int] | None  # how many of the clips were in the checkpoint's earlier splits
    resampled: int  # clips, to the rate of the training clips
    reshaped: int  # and to their shape
    fit: str
    round_trip: float | None  # the BLEU-4 of the training sentences, through the tokenizer
    warning: str | None
    split: str
    data: str
    beams: int
    max_new_tokens: int
    step: int | None
    weights: int | None  # their checksum
    stage_1: int | None  # the checksum of the weights that the run started from
    skipped: list[str]
    checkpoint: str
    clips_checksum: int
    trial: int | None  # the --limit of this evaluation, or of a run behind it
    code_checksum: int  # of the code that translated
    features: bool  # whether any of the training was on features
    seed: int | None  # these two are stage 2's
    commit: str | None
    training: list[Record]

    def notes(self) -> list[str]:
        """Sentences for whatever of this a reader of the scores should know."""
        notes = []
        if self.features:
            notes.append(FEATURES_NOTE)
        for run in self.training:
            if run.epochs_done is not None:
                which = f"{run.stage}.py"
                if run is not self.training[-1]:
                    which = f"The run of {which} that this model began from"
                notes.append(f"{which} was stopped after epoch {run.epochs_done}.")
        if self.resampled or self.reshaped:
            counts = f"{self.resampled} were resampled and {self.reshaped} reshaped"
            notes.append(f"To match the training clips, {counts} (--fit {self.fit}).")
        if self.round_trip is not None and self.round_trip < 100:
            cap = f"caps BLEU-4 at {self.round_trip:.2f}"
            notes.append(f"What the tokenizer cannot write {cap} on the training sentences.")
        if self.seen is None:
            notes.append("It is not known in full which clips the model has seen.")
        return notes


@dataclass(frozen=True)
class Result:
    scores: dict[str, float]
    intervals: dict[str, Interval]
    comparison: dict[str, Difference] | None  # with --compare
    sentences: int
    lang: str | None
    signature: str  # sacreBLEU's
    convention: str
    period: bool
    provenance: Provenance | None = None  # two files of sentences have none

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = {
            **self.scores,
            "intervals": self.intervals,
            "sentences": self.sentences,
            "lang": self.lang,
            "signature": self.signature,
            "chrf_signature": chrf.signature(),
            "convention": self.convention,
            "period": self.period,
        }
        if self.comparison is not None:
            stored["comparison"] = {name: asdict(each) for name, each in self.comparison.items()}
        if self.provenance is not None:
            stored |= asdict(self.provenance)
            if self.provenance.warning is None:
                del stored["warning"]
        return stored

    def summary(self) -> str:
        lines = [self.score_line(name) for name in METRICS]

        count = f"{self.sentences} sentences"
        if self.provenance and self.provenance.skipped:
            count += f", {len(self.provenance.skipped)} more left out"
        lines.append(f"{count}; {self.convention}")
        lines.append(f"BLEU {self.signature}; chrF {chrf.signature()}")
        if self.provenance:
            lines += self.provenance.notes()
        if self.provenance and self.provenance.warning:
            lines.append(self.provenance.warning)
        return "\n".join(lines)

    def score_line(self, name: str) -> str:
        low, high = self.intervals[name]
        line = f"{METRICS[name]:8}{self.scores[name]:6.2f}   95% interval {low:6.2f} to {high:6.2f}"
        if self.comparison is not None:
            versus = self.comparison[name]
            line += f"   other {versus.other:6.2f}, difference {versus.difference:+.2f}"
            line += f", p = {versus.p:.3f}"
        return line


def print_result(result: Result, as_json: bool) -> None:
    if LEADER:
        print(json.dumps(result.to_json()) if as_json else result.summary())
