"""A run's two checkpoints: best.safetensors, and last.safetensors, from which it resumes."""

import json
import math
import time
from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from model import MMSLT
from support import files, ranks
from support.console import LEADER
from support.errors import UserError
from support.runs import checkpoint, optimizers, weights
from support.runs.checkpoint import Checkpoint
from support.runs.header import Header, Progress
from support.runs.lineage import START_AGAIN, Lineage
from support.runs.optimizers import Stateful
from support.runs.options import RunOptions


class Saver:
    """`changed` names the tensors that the run's parent has given other values."""

    def __init__(
        self,
        args: RunOptions,
        model: MMSLT,
        stateful: dict[str, Stateful],
        lineage: Lineage,
        changed: set[str],
    ) -> None:
        self.args = args
        self.model = model
        self.stateful = stateful
        self.lineage = lineage
        self.folder = args.folder(args.stage)
        self.best_path = self.folder / "best.safetensors"
        self.last_path = args.last_checkpoint()
        self.best_score = -math.inf
        self.saved_at = time.monotonic()
        # A tensor of the language model is saved from its first change on, even if frozen later.
        self.changed = set(changed)
        self.hub_tensors = weights.hub_tensors(model)

    def note_what_trains(self) -> None:
        for name, tensor in self.hub_tensors.items():
            if tensor.requires_grad:
                self.changed.add(name)

    def weights(self) -> dict[str, Tensor]:
        return weights.to_save(self.model, self.changed)

    def minutes_since_save(self) -> float:
        return (time.monotonic() - self.saved_at) / 60

    def save(self, reached: Progress, score: float | None = None) -> bool:
        """Write `last`, and `best` too if no score was higher so far. Returns whether it is best.

        `score` is that of these very weights, so there is none in the middle of an epoch.
        """
        is_best = score is not None and score >= self.best_score
        if score is not None:
            self.best_score = max(score, self.best_score)

        if LEADER:
            tensors = self.weights()
            self.lineage.ancestors.append(checkpoint.checksum(tensors))
            # `last` comes first, because `best` can be made from it.
            with_optimizers = tensors | optimizers.tensors_of(self.stateful, self.model)
            header = self.header(reached, score, self.stateful)
            checkpoint.write(self.last_path, with_optimizers, header)
            if is_best:
                checkpoint.write(self.best_path, tensors, self.header(reached, score, stateful={}))
        self.write_settings()
        self.saved_at = time.monotonic()
        return is_best

    def write_settings(self) -> None:
        """settings.json is for people to read. Every command takes them from the checkpoints."""
        if LEADER:
            training = [asdict(record) for record in self.lineage.records]
            content = {"stage": self.args.stage, "commit": training[-1]["commit"]}
            content |= self.lineage.settings | {"training": training}
            text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
            files.write(self.folder / "settings.json", text.encode(errors="backslashreplace"))

    def header(
        self, reached: Progress, score: float | None, stateful: dict[str, Stateful]
    ) -> Header:
        return Header(
            stage=self.args.stage,
            settings=self.lineage.settings,
            run_flags=self.lineage.run_flags,
            lm=self.model.lm.origin.fingerprint,
            lm_checksum=self.model.lm.origin.checksum,
            tokenizer=self.lineage.tokenizer_fingerprint,
            encoder=self.lineage.encoder,
            round_trip=self.lineage.round_trip,
            trial=self.lineage.trial,
            training=[asdict(record) for record in self.lineage.records],
            progress=reached,
            epoch=len(reached.history),
            score=score,
            best_score=self.best_score,
            parts=optimizers.plain_state_of(stateful),
            identity=self.lineage.identity,
            ancestors=self.lineage.ancestors,
            footage=self.lineage.seen.footage,
            seen=self.lineage.seen.stamps,
        )

    def resume(self) -> Progress:
        """Restore the model and the optimisers. Returns how far the run had come."""
        last = self.read(self.last_path)
        best = self.read(self.best_path)
        if best is not None and best.header.score is not None:
            self.best_score = best.header.score
        if last is None or last.header.progress is None:
            return self.progress_without_last(best)

        self.changed |= weights.load(last, self.model)
        self.changed |= last.tensors.keys()
        optimizers.restore(self.stateful, last, self.model)
        reached = last.header.progress

        score = last.header.score
        last_is_best = score is not None and score == last.header.best_score
        best_is_current = best is not None and best.header.epoch == len(reached.history)
        had_a_best = bool(reached.history) and last.header.best_score != -math.inf
        if last_is_best and not best_is_current:  # `best` was deleted, or not yet written
            self.save(reached, score)
        elif had_a_best and best is None:
            raise UserError(
                f"{self.folder} lacks its best.safetensors; put it back, or copy last.safetensors "
                "to that name, to choose only among the epochs from there on."
            )
        return reached

    def progress_without_last(self, best: Checkpoint | None) -> Progress:
        """That of a new run, or of a finished one, which needs no `last`."""
        history = ranks.from_first(files.read_log(self.folder))
        if best is None and not history:
            return Progress()
        if best is not None and len(history) == self.args.epochs:
            return Progress(step=history[-1]["step"], history=history)
        cause = f"{self.folder} lacks the last.safetensors to go on from"
        raise UserError(f"{cause}; put it back, {START_AGAIN}.")

    def read(self, path: Path) -> Checkpoint | None:
        """A checkpoint in the folder, if it is there. It must be of this run."""
        found = None
        if LEADER and path.exists():
            found = Checkpoint.read(path, self.args.stage)
        saved: Checkpoint | None = ranks.from_first(found)
        if saved is not None:
            self.lineage.adopt(saved)
        return saved
