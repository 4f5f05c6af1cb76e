"""What a training run has reached: it is told of each step and epoch, and it logs, saves and resumes.

Everything random follows from the seed and the step number. So the weights, the optimiser and the step are the
whole state, and a resumed run repeats an uninterrupted one exactly.
"""

import json
import math
import signal
import time
import zlib
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from model import MMSLT, Config
from support import checkpoint, files, ranks
from support.checkpoint import Checkpoint
from support.cli import LEADER, LoaderOptions, Stopped, UserError, differences, out_of_memory, progress, say
from support.datasets import Clip, DataOptions
from support.descriptions import Descriptions

# What may change when a run resumes. The data, descriptions and language model are compared by content.
FREE = {"out", "checkpoint", "workers", "precision", "chunk_frames", "save_minutes", "tensorboard", "skip_bad_clips"}
FREE |= set(checkpoint.PATHS)
PARENT = "stage 1's weights"
PROGRESS = ("step", "history", "sums", "rates", "seconds")


@dataclass
class RunOptions(Config, DataOptions, LoaderOptions):
    """The flags of both stages."""

    descriptions_from: Annotated[str | None, "folder of another run's descriptions, or of the authors' files"] = None
    seed: Annotated[int, "decides the initial weights, the order, the augmentation and the dropout", ">= 0"] = 0
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], "auto: bf16 or fp16 on a GPU, else fp32"] = "auto"
    chunk_frames: Annotated[int | None, "frames in ψ_vis at a time (default at 224 px: GPU 256, CPU 64)", "> 0"] = None
    save_minutes: Annotated[float, "save this often, besides after each epoch", ">= 0"] = 15
    tensorboard: Annotated[bool, "also log to OUT/STAGE/tensorboard"] = False
    stage: ClassVar[str]  # each stage declares these three
    epochs: int = 0
    batch_size: int = 0


def stage_one(args: RunOptions, named: str | None) -> Checkpoint:
    """The checkpoint that stage 2 starts from. `args` inherits its settings."""
    folder, own = Path(args.out, "pretrain"), Path(args.out, "finetune/last.safetensors")
    path = Path(named or folder / "best.safetensors")
    parent = Checkpoint.read(path, "finetune" if path.resolve() == own.resolve() else "pretrain")
    done, due = len(files.read_log(folder)), parent.settings["epochs"]
    if not named and (folder / "log.jsonl").exists() and done < due:
        advice = f"finish it, or start from its best so far with --checkpoint {path}"
        raise UserError(f"stage 1 has done {done} of its {due} epochs; {advice}.")
    parent.inherit_settings(args, (*checkpoint.NETWORK, *checkpoint.DATA, "seed", "skip_bad_clips"))
    return parent


def digest(value: object) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


class State:
    """Holds the folder OUT/STAGE for the length of a `with` block, and starts from what is saved there.

    `parts` are saved and restored with the model: any optimisers, schedulers and scalers, each under its keyword.
    """

    def __init__(
        self,
        args: RunOptions,
        model: MMSLT,
        data: tuple[list[Clip], list[Clip], Descriptions | None],
        parent: Checkpoint | None = None,
        **parts: Any,
    ) -> None:
        self.args, self.model, self.parent, self.parts = args, model, parent, parts
        train, dev, descriptions = data
        self.folder, self.steps_per_epoch = Path(args.out, args.stage), len(train) // args.batch_size
        self.settings = {key: value for key, value in asdict(args).items() if key != "typed"}
        self.identity = {key: value for key, value in self.settings.items() if key not in FREE}
        self.identity["the data's checksum"] = digest([(clip.name, clip.text, clip.frames) for clip in train + dev])
        self.identity["describe.py's settings"] = descriptions.settings if descriptions else None
        self.ancestors = parent.info["ancestors"][-1:] if parent else []  # checksums of the weights that led to these
        self.identity[PARENT] = self.ancestors[0] if parent else None
        self.step, self.seconds, self.best_score = 0, 0.0, -math.inf
        self.history: list[dict[str, Any]] = []  # the log: a row for each finished epoch
        self.sums: dict[str, Any] = {}  # of the losses, in this epoch
        self.rates: dict[str, float] = {}  # each optimiser's, in the latest step
        self.signal, self.in_dev_pass = 0, False

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""
        return len(self.history)

    def __enter__(self) -> "State":
        args, steps, origin = self.args, self.steps_per_epoch * self.args.epochs, self.parent and self.parent.path
        with ExitStack() as self.closing:
            saved = {}
            if LEADER:
                self.closing.enter_context(files.lock(self.folder))
                paths = [self.folder / f"{name}.safetensors" for name in ("best", "last")]
                saved = {path.stem: Checkpoint.read(path, args.stage) for path in paths if path.exists()}
            saved, self.history = ranks.broadcast((saved, files.read_log(self.folder)))
            if saved or self.history:
                self.resume(saved.get("best"), saved.get("last"))
                origin = self.folder
            B, device = args.batch_size, f"{ranks.device().type}, {ranks.autocast_type(args.precision)}"
            say(f"{args.stage}: global batch {B} = {ranks.SIZE} x {B // ranks.SIZE} ({device}).")
            say(f"Starting from {origin or 'the initial weights'}, at step {self.step} of {steps}.")
            self.bar = self.closing.enter_context(progress(None, args.stage, initial=self.step, total=steps))
            self.board = None
            if args.tensorboard and LEADER:
                from torch.utils.tensorboard import SummaryWriter

                writer = SummaryWriter(self.folder / "tensorboard", purge_step=self.step + 1)
                self.board = self.closing.enter_context(writer)
            for number in (signal.SIGINT, signal.SIGTERM):
                self.closing.callback(signal.signal, number, signal.signal(number, self.on_signal))
            self.closing = self.closing.pop_all()
        self.in_dev_pass = self.step == (self.epoch + 1) * self.steps_per_epoch
        self.saved_at = self.stepped_at = time.monotonic()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        in_dev_pass, self.in_dev_pass = self.in_dev_pass, False
        with self.closing:
            if error is None:
                ranks.broadcast(None)  # no rank goes on before the files are there
                say(f"{self.args.stage} has finished. The best epoch is in {self.folder / 'best.safetensors'}.")
            elif in_dev_pass:  # whatever ended it, the epoch's training is kept
                self.save("last")
        if out_of_memory(error):
            raise UserError("the device ran out of memory; run again with a smaller --chunk-frames.")

    def on_signal(self, number: int, frame: object = None) -> None:
        """Ctrl-C or SIGTERM. A step is left to finish. In the dev pass no weight is changing, so that stops at once."""
        self.signal = number
        if number and self.in_dev_pass:
            raise Stopped(number)

    def record(self, losses: dict[str, Tensor]) -> None:
        """Count a step. Saves if that is due. After a signal it saves, and raises Stopped."""
        now, self.step = time.monotonic(), self.step + 1
        self.seconds, self.stepped_at = self.seconds + now - self.stepped_at, now
        for name, loss in losses.items():
            self.sums[name] = self.sums.get(name, 0.0) + loss.detach().float()
        for name, part in self.parts.items():
            if isinstance(part, Optimizer):
                self.rates["lr" if name == "optimizer" else f"lr_{name}"] = float(part.param_groups[0]["lr"])
        # All ranks must act at the same step, so each acts if any has cause to.
        due, stopping = ranks.maximum(now - self.saved_at >= 60 * self.args.save_minutes, self.signal)
        ends_epoch = self.step % self.steps_per_epoch == 0
        may_save = bool(due or stopping or ends_epoch)
        if may_save or self.step % 20 == 0 or not torch.cuda.is_available():  # to read a loss is to wait for the GPU
            self.sums = {name: ranks.mean(torch.tensor(float(total))).item() for name, total in self.sums.items()}
            self.check_finite(self.sums, checkpoint.trained(self.model) if may_save else {})
            self.bar.set_postfix(epoch=self.epoch + 1, refresh=False, **self.mean_losses())
        self.bar.update()
        if due or stopping:
            self.save("last")
        if stopping:
            raise Stopped(stopping)
        self.in_dev_pass = ends_epoch
        self.on_signal(self.signal)  # one that came in the meantime

    def mean_losses(self) -> dict[str, float]:
        return {name: total / (self.step - self.epoch * self.steps_per_epoch) for name, total in self.sums.items()}

    def check_finite(self, *groups: dict[str, Any]) -> None:
        for name in (name for group in groups for name, x in group.items() if not torch.as_tensor(x).isfinite().all()):
            advice = f"rename {self.folder} and start again with a lower --lr"
            if ranks.autocast_type(self.args.precision) != torch.float32:
                advice = f"go on from the last save with --precision fp32, or {advice}"
            raise UserError(f"{name} is not finite by step {self.step}; {advice}.")

    def end_epoch(self, dev: dict[str, float], score: float) -> bool:
        """Log the dev scores, and save. Returns whether this is the best epoch so far, by the highest score."""
        self.check_finite(dev)
        self.in_dev_pass, scores = False, self.mean_losses() | dev
        row = {"epoch": self.epoch + 1, "step": self.step, **scores, **self.rates, "train_seconds": self.seconds}
        self.history, self.sums, self.seconds = [*self.history, row], {}, 0.0
        is_best, self.best_score = score >= self.best_score, max(score, self.best_score)
        self.save("last", score)  # first, because the other two files can be made from it
        if is_best:
            self.save("best", score)
        self.write_log()
        say(f"epoch {self.epoch}: " + ", ".join(f"{k} {v:.3f}" for k, v in scores.items()) + " (best)" * is_best)
        if self.board:
            for name, value in (scores | self.rates).items():
                self.board.add_scalar(name, value, self.step)
        self.stepped_at = time.monotonic()
        return is_best

    def write_log(self) -> None:
        if LEADER and self.history:
            files.write(self.folder / "log.jsonl", "".join(json.dumps(row) + "\n" for row in self.history))

    def save(self, name: Literal["best", "last"], score: float | None = None) -> None:
        """`score` is that of these very weights, so there is none in the middle of an epoch."""
        if LEADER:
            tensors, parts = checkpoint.trained(self.model), {}
            self.ancestors.append(checkpoint.checksum(tensors, {}))
            for key, part in self.parts.items() if name == "last" else ():
                if isinstance(part, Optimizer):
                    tensors |= checkpoint.optimizer_tensors(key, part, self.model)
                    parts[key] = [float(group["lr"]) for group in part.param_groups]
                else:
                    parts[key] = part.state_dict()
            info = {key: getattr(self, key) for key in (*PROGRESS, "identity", "ancestors", "best_score", "epoch")}
            info |= {"stage": self.args.stage, "lm": self.model.lm.config.fingerprint, "score": score, "parts": parts}
            checkpoint.write(self.folder / f"{name}.safetensors", tensors, self.settings, **info)
        self.saved_at = time.monotonic()

    def resume(self, best: Checkpoint | None, last: Checkpoint | None) -> None:
        elsewhere = f"choose another --out, or rename {self.folder} to start again"
        for saved in filter(None, (best, last)):
            if self.parent and saved.info["identity"].get(PARENT) in self.parent.info["ancestors"]:
                self.identity[PARENT] = saved.info["identity"][PARENT]  # its own stage 1, which may have trained on
            if changed := differences(saved.info["identity"], self.identity):
                if changed.startswith(PARENT) and last:
                    elsewhere += f", or go on as it began with --checkpoint {last.path}"
                raise UserError(f"{self.folder} holds a run with other settings ({changed}); {elsewhere}.")
            self.ancestors = list(dict.fromkeys(self.ancestors + saved.info["ancestors"]))
        if best and best.info["score"] is not None:
            self.best_score = best.info["score"]
        if not last:
            if not best or self.epoch < self.args.epochs:
                raise UserError(f"{self.folder} lacks the last.safetensors to go on from; put it back, {elsewhere}.")
            best.load_into(self.model)
            self.step = self.history[-1]["step"]
            return
        last.load_into(self.model)
        for key, part in self.parts.items():
            if isinstance(part, Optimizer):
                last.load_optimizer(key, part, self.model)
            elif state := last.info["parts"].get(key):
                part.load_state_dict(state)
        self.step, self.history, self.sums, self.rates, self.seconds = (last.info[key] for key in PROGRESS)
        score = last.info["score"]
        if score is not None and score == last.info["best_score"] and not (best and best.info["epoch"] == self.epoch):
            self.best_score = score  # `last` is the best epoch, and `best` was deleted or not yet written
            self.save("best", score)
        elif self.history and not best:
            raise UserError(
                f"{self.folder} lacks its best.safetensors; put it back, or copy last.safetensors to that name "
                "to choose only among the epochs from there on."
            )
        self.write_log()
