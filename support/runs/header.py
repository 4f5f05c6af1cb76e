"""What a checkpoint says of itself, and how that is read from each format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from support.files import LogRow
from support.options import fields_of

FORMAT = 3
Settings = dict[str, Any]  # a run's flags, and what its data decided, by name
PARENT = "stage 1's weights"  # the key in `identity` of the weights that the run started from

# The settings of releases up to 0.3.0 that are not the network's. Later ones list their own.
RELEASED_RUN_FLAGS = (
    *("data", "frames", "columns", "fps", "lang", "skip_bad_clips", "out", "limit"),
    *("descriptions_from", "init_from", "seed", "precision", "chunk_frames", "compile", "workers"),
    *("save_minutes", "tensorboard", "log_every", "epochs", "batch_size", "lr", "weight_decay"),
    *("lam", "align", "start_at_mean", "dm_loss", "max_new_tokens", "beams", "label_smoothing"),
    *("checkpoint", "from_scratch", "freeze_visual", "small_vocab"),
)


@dataclass
class Progress:
    """How far a run has come. With the tensors, this is all that it needs to resume."""

    step: int = 0
    history: list[LogRow] = field(default_factory=list)  # a row for each finished epoch
    sums: dict[str, Any] = field(default_factory=dict)  # of each loss, over this epoch's steps
    rates: dict[str, float] = field(default_factory=dict)  # each optimiser's, in the latest step
    seconds: float = 0.0  # that this epoch's steps have taken


@dataclass(frozen=True)
class Header:
    stage: str
    settings: Settings
    format: int | None = FORMAT  # None for the authors' checkpoint
    # The settings that only steered the run. All the others are needed to rebuild the network.
    run_flags: Sequence[str] = RELEASED_RUN_FLAGS
    # For each setting that names a folder, the way to it from the checkpoint.
    nearby: dict[str, str] = field(default_factory=dict)
    lm: int | None = None  # the language model's fingerprint
    lm_checksum: int | None = None  # and its checksum
    tokenizer: int | None = None  # the fingerprint of its tokenizer
    encoder: str | None = None  # the ψ_de whose features it was trained with, if that is known
    round_trip: float | None = None  # the BLEU-4 of its training sentences through the tokenizer
    trial: int | None = None  # the --limit of this run, or of one that it started from
    # The runs that made these weights, this one last, each as a record.py's Record.
    training: list[dict[str, Any]] = field(default_factory=list)

    progress: Progress | None = None  # None in the authors' checkpoint, and in a best of format 1
    epoch: int = 0
    score: float | None = None  # of these weights, on dev. None in the middle of an epoch.
    best_score: float | None = None
    # The state of each optimiser, scheduler and scaler, apart from its tensors.
    parts: dict[str, Any] = field(default_factory=dict)

    # These two are explained in lineage.py,
    identity: dict[str, Any] = field(default_factory=dict)
    ancestors: list[int] = field(default_factory=list)
    # and these two in seen.py.
    footage: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)
    seen: dict[str, list[int]] | None = None

    @property
    def own_checksums(self) -> list[int]:
        """Those of the weights that this run has saved, without those that it started from."""
        earlier = [found for found in self.ancestors[:-1] if found != self.identity.get(PARENT)]
        return earlier + self.ancestors[-1:]

    def to_json(self) -> dict[str, Any]:
        """In a file, the fields of `progress` stand beside the others."""
        stored = dict(vars(self))
        progress = stored.pop("progress")
        return stored | (vars(progress) if progress else {})

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Header":
        progress = None
        if "step" in stored:
            progress = Progress(**fields_of(Progress, stored))
        values = {"trial": stored["settings"].get("limit")} | fields_of(cls, stored)
        return cls(**values, progress=progress)


def from_format_1(stored: dict[str, Any], weights_checksum: int) -> dict[str, Any]:
    """The same facts under today's names. Format 1 recorded no clips, frame rate or shape."""
    parent = stored["identity"].get(PARENT)
    return stored | {
        "ancestors": [parent, weights_checksum] if parent else [weights_checksum],
        "parts": {"optimizer": [], "scaler": stored.get("scaler")},
        "score": stored.get("merit"),
    }
