"""What a training run has reached: it is told of each step and epoch, and it logs, saves and resumes.

Everything random follows from the seed and the step number. So the weights, the optimiser and the step are the
whole state, and a resumed run repeats an uninterrupted one exactly.
"""

import contextlib, dataclasses, json, math, re, signal, time, zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal
import torch
from torch import Tensor
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer
from model import MMSLT, Config
from support import checkpoint, datasets, files, ranks
from support.checkpoint import Checkpoint
from support.cli import LEADER, UserError, Workers, differences, out_of_memory, progress, say

# What may change when a run resumes. The data, descriptions and language model are compared by content.
FREE = {"out", "checkpoint", "workers", "precision", "chunk_frames", "save_minutes", "tensorboard", "skip_bad_clips"}
FREE |= {"columns", "compile", "init_from", "log_every", *checkpoint.PATHS}
PARENT = "stage 1's weights"
AFRESH = "choose another --out, or rename that folder to start again"
PROGRESS = ("step", "history", "sums", "rates", "seconds")  # what a run resumes from, besides tensors
FACTS = ("epoch", "best_score", "identity", "ancestors", "seen")


@dataclasses.dataclass
class RunOptions(Config, datasets.DataOptions):
    """The flags of both stages."""

    descriptions_from: Annotated[str | None, "folder of another run's descriptions, or of the authors' files"] = None
    init_from: Annotated[str | None, "start a new run from any checkpoint, ours or the authors'"] = None
    seed: Annotated[int, "decides the initial weights, the order, the augmentation and the dropout", ">= 0"] = 0
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], "auto: 16 bits where the device has them"] = "auto"
    chunk_frames: Annotated[int | None, "frames in ψ_vis at a time (default: as many as fit)", "> 0"] = None
    compile: Annotated[bool, "run torch.compile on the backbone and the language model"] = False
    workers: Workers = None
    save_minutes: Annotated[float, "save this often, besides after each epoch", ">= 0"] = 15
    tensorboard: Annotated[bool, "also log to OUT/STAGE/tensorboard"] = True
    log_every: Annotated[int, "steps between the rows of OUT/STAGE/steps.jsonl", "> 0"] = 10
    stage: ClassVar[str]  # each stage declares these three
    epochs: int = 0
    batch_size: int = 0


def open_parent(args: RunOptions, named: str | None = None, needs_stage_1: bool = False) -> Checkpoint | None:
    """The checkpoint that a run starts from, if any: --init-from's, or stage 1's. `args` inherits its settings."""
    path = Path(args.init_from or named or args.best("pretrain"))
    is_own = path.resolve() == (args.folder(args.stage) / "last.safetensors").resolve()  # which can stand in for it
    if args.init_from:
        (parent := Checkpoint.read(path)).inherit_settings(args, checkpoint.NETWORK)
        parent.info |= {} if is_own else {"ancestors": [checkpoint.checksum(parent.tensors, {})]}  # these alone
        return parent
    if not needs_stage_1:
        return None
    parent = Checkpoint.read(path, "finetune" if is_own else "pretrain")
    done, due = len(files.read_log(path.parent)), parent.settings["epochs"]
    if not named and 0 < done < due:
        advice = f"finish it, or start from its best so far with --checkpoint {path}"
        raise UserError(f"stage 1 has done {done} of its {due} epochs; {advice}.")
    parent.inherit_settings(args, (*checkpoint.NETWORK, *checkpoint.DATA, "seed", "skip_bad_clips"))
    return parent


def digest(value: object) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


@contextlib.contextmanager
def open_state(args: RunOptions, model: MMSLT, data: tuple, parent: Any, **parts: Any) -> Iterator["State"]:
    """Hold the folder OUT/STAGE, and start from what is saved there. `data` is from data.py's open_training_data."""
    # `parts` are saved and restored with the model: any optimisers, schedulers and scalers, each under its keyword.
    state, B, dtype = State(args, model, data, parent, parts), args.batch_size, ranks.autocast_type(args.precision)
    groups = [group for part in parts.values() if isinstance(part, Optimizer) for group in part.param_groups]
    if {weight for group in groups for weight in group["params"]} - set(model.parameters()):
        raise UserError("a weight is trained that is not the model's, so it would not be saved; create it in model.py.")
    with contextlib.ExitStack() as stack:
        if LEADER:
            stack.enter_context(files.lock(state.folder))
        state.resume()
        origin = state.folder if state.step else parent.path if parent else "the initial weights"
        say(f"{args.stage}: global batch {B} = {ranks.SIZE} x {B // ranks.SIZE} ({ranks.device().type}, {dtype}).")
        say(f"Starting from {origin}, at step {state.step} of {(steps := state.steps_per_epoch * args.epochs)}.")
        state.bar = stack.enter_context(progress(None, args.stage, initial=state.step, total=steps, unit="step"))
        if args.tensorboard and LEADER and state.epoch < args.epochs:
            from torch.utils.tensorboard import SummaryWriter

            state.board = stack.enter_context(SummaryWriter(state.folder / "tensorboard", purge_step=state.step + 1))
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, state.on_signal))
        try:
            yield state
        except BaseException as error:
            if state.in_dev_pass:  # whatever ended it, the epoch's training is kept
                state.in_dev_pass = False
                state.save("last")
            if out_of_memory(error):
                raise UserError("the device ran out of memory; run again with a smaller --chunk-frames.") from None
            raise
    ranks.broadcast(None)  # no rank goes on before the files are there
    say(f"{args.stage} has finished. The best epoch is in {state.folder / 'best.safetensors'}.")


class State:
    bar: Any = None
    board: Any = None

    def __init__(self, args: RunOptions, model: MMSLT, data: tuple, parent: Checkpoint | None, parts: dict) -> None:
        self.args, self.model, self.parts, (train, dev, descriptions) = args, model, parts, data
        self.folder, self.steps_per_epoch = args.folder(args.stage), len(train) // args.batch_size
        self.parent = parent.info if parent else {"ancestors": []}
        self.ancestors = self.parent["ancestors"][-1:]  # a checksum of each set of weights that led to these
        self.settings = {key: value for key, value in dataclasses.asdict(args).items() if key != "typed"}
        self.identity = {key: value for key, value in self.settings.items() if key not in FREE} | {
            "the data's checksum": digest([(clip.name, clip.text, clip.frames) for clip in train + dev]),
            "the checksum of the clips' pixels": digest([clip.stamp for clip in train + dev]),
            "describe.py's settings": descriptions.settings if descriptions else None,
            PARENT: self.ancestors[0] if parent else None,
        }
        self.seen = {"train": [], "dev": []} | self.parent.get("seen", {})  # the stamps of clips, for evaluate.py
        for split, clips in (("train", train), ("dev", dev)):
            self.seen[split] = sorted({*self.seen[split], *(clip.stamp for clip in clips)})
        self.step, self.seconds, self.best_score, self.signal, self.in_dev_pass = 0, 0.0, -math.inf, 0, False
        self.history: list[dict[str, Any]] = []  # the log: a row for each finished epoch
        self.sums: dict[str, Any] = {}  # of the losses, in this epoch
        self.rates: dict[str, float] = {}  # each optimiser's, in the latest step
        self.recent: list[tuple[float, float]] = []  # each unlogged step's seconds, and those spent waiting for data
        self.saved_at = self.stepped_at = time.monotonic()

    @property
    def epoch(self) -> int:
        return len(self.history)

    def on_signal(self, number: int, frame: object = None) -> None:
        """Ctrl-C or SIGTERM. A step is left to finish. In the dev pass no weight is changing, so that stops at once."""
        self.signal = number
        if number and self.in_dev_pass:
            raise KeyboardInterrupt(number)

    def record(self, losses: dict[str, Tensor], waited: float = 0.0) -> None:
        """Count a step. Logs and saves if that is due. After a signal it saves, and raises KeyboardInterrupt."""
        now, self.step = time.monotonic(), self.step + 1
        self.recent.append((now - self.stepped_at, waited))
        self.seconds, self.stepped_at = self.seconds + now - self.stepped_at, now
        for name, loss in losses.items():
            self.sums[name] = self.sums.get(name, 0.0) + loss.detach().float()
        for name, part in self.parts.items():
            if isinstance(part, Optimizer):
                self.rates["lr" if name == "optimizer" else f"lr_{name}"] = float(part.param_groups[0]["lr"])
        # All ranks must act at the same step, so each acts if any has cause to.
        stopping, due = max(ranks.collect([(self.signal, now - self.saved_at >= 60 * self.args.save_minutes)]))
        ends_epoch = self.step % self.steps_per_epoch == 0
        may_save, logs = bool(due or stopping or ends_epoch), self.step == 1 or self.step % self.args.log_every == 0
        if may_save or logs:  # to read a loss is to wait for the GPU
            self.sums = ranks.mean(self.sums)
            self.check_finite(self.sums, checkpoint.trained(self.model) if may_save else {})
            self.bar.set_postfix(epoch=self.epoch + 1, refresh=False, **self.mean_losses())
        if logs:
            self.log_step(losses)
        self.bar.update()
        if due or stopping:
            self.save("last")
        if stopping:
            raise KeyboardInterrupt(stopping)
        self.in_dev_pass = ends_epoch
        self.on_signal(self.signal)  # one that came in the meantime

    def log_step(self, losses: dict[str, Tensor]) -> None:
        seconds, waited = map(sum, zip(*self.recent, strict=True))
        norm = get_total_norm([weight.grad for weight in self.model.parameters() if weight.grad is not None])
        health = {"tau": self.model.log_tau.exp(), "grad_norm": norm, "data_wait": waited / seconds}
        speed, self.recent = {"clips_per_second": len(self.recent) * self.args.batch_size / seconds}, []
        self.log(ranks.mean(losses | health | speed) | self.rates)

    def log(self, numbers: dict[str, float], **more: Any) -> None:
        if LEADER:
            with (self.folder / "steps.jsonl").open("a") as file:
                print(json.dumps({"step": self.step, **numbers, **more}), file=file)
        for name, value in numbers.items() if self.board else ():
            self.board.add_scalar(name, value, self.step)

    def mean_losses(self) -> dict[str, float]:
        return {name: total / (self.step - self.epoch * self.steps_per_epoch) for name, total in self.sums.items()}

    def check_finite(self, *groups: dict[str, Any]) -> None:
        for name in (name for group in groups for name, x in group.items() if not torch.as_tensor(x).isfinite().all()):
            advice = f"rename {self.folder} and start again with a lower --lr"
            if ranks.autocast_type(self.args.precision) != torch.float32:
                advice = f"go on from the last save with --precision fp32, or {advice}"
            raise UserError(f"{name} is not finite by step {self.step}; {advice}.")

    def end_epoch(self, dev: dict[str, float], score: float, examples: Sequence[tuple[str, str]] = ()) -> bool:
        """Log the dev scores and any (reference, translation), and save. Returns whether no score was higher so far."""
        self.check_finite(dev)
        self.in_dev_pass, scores = False, self.mean_losses() | dev
        row = {"epoch": self.epoch + 1, "step": self.step, **scores, **self.rates, "train_seconds": self.seconds}
        self.history, self.sums, self.seconds = [*self.history, row], {}, 0.0
        is_best, self.best_score = score >= self.best_score, max(score, self.best_score)
        self.save("last", score)  # first, because the other two files can be made from it
        if is_best:
            self.save("best", score)
        self.write_log("log.jsonl", self.history)
        self.log(dev, epoch=self.epoch, examples=examples)
        say(f"epoch {self.epoch}: " + ", ".join(f"{k} {v:.3f}" for k, v in scores.items()) + " (best)" * is_best)
        for reference, translation in examples:
            say(f"  reference:   {reference}\n  translation: {translation}")
        self.stepped_at = time.monotonic()
        return is_best

    def write_log(self, name: str, rows: list[dict]) -> None:
        if LEADER and (rows or (self.folder / name).exists()):
            files.write(self.folder / name, "".join(json.dumps(row) + "\n" for row in rows))

    def save(self, name: Literal["best", "last"], score: float | None = None) -> None:
        """`score` is that of these very weights, so there is none in the middle of an epoch."""
        if LEADER:
            weights = checkpoint.trained(self.model)
            self.ancestors.append(checkpoint.checksum(weights, {}))
            tensors, parts = checkpoint.pack(self.parts if name == "last" else {}, self.model)
            info = {key: getattr(self, key) for key in PROGRESS + FACTS} | {"score": score, "parts": parts}
            info |= {"stage": self.args.stage, "lm": self.model.lm.config.fingerprint}
            checkpoint.write(self.folder / f"{name}.safetensors", weights | tensors, self.settings, **info)
        self.saved_at = time.monotonic()

    def read(self, name: str) -> Checkpoint | None:
        """A checkpoint in the folder, if there is one. It must be of this run."""
        path = self.folder / f"{name}.safetensors"
        if not (saved := ranks.broadcast(Checkpoint.read(path, self.args.stage) if LEADER and path.exists() else None)):
            return None
        if saved.info["identity"].get(PARENT) in self.parent["ancestors"]:
            self.identity[PARENT] = saved.info["identity"][PARENT]  # its own stage 1, which may have trained on
        if changed := differences(saved.info["identity"], self.identity):
            way = "--init-from" if self.args.init_from or saved.settings.get("init_from") else "--checkpoint"
            advice = f"go on as it began with {way} {path}, " * bool(re.match(rf"{PARENT} was \d", changed)) + AFRESH
            changed = changed.replace(PARENT, "init_from") if way == "--init-from" else changed
            raise UserError(f"{self.folder} holds a run with other settings ({changed}); {advice}.")
        self.ancestors = list(dict.fromkeys(saved.info["ancestors"] + self.ancestors))
        return saved

    def resume(self) -> None:
        last, best, self.history = self.read("last"), self.read("best"), ranks.broadcast(files.read_log(self.folder))
        if best and best.info["score"] is not None:
            self.best_score = best.info["score"]
        if last:
            last.load_into(self.model, self.parts)
            self.step, self.history, self.sums, self.rates, self.seconds = (last.info[key] for key in PROGRESS)
            self.in_dev_pass = self.step == (self.epoch + 1) * self.steps_per_epoch
            score, written = last.info["score"], best and best.info["epoch"] == self.epoch
            if score is not None and score == last.info["best_score"] and not written:
                self.best_score = score  # `last` is the best epoch, and `best` was deleted or not yet written
                self.save("best", score)
            elif self.history and not best:
                advice = "copy last.safetensors to that name, to choose only among the epochs from there on"
                raise UserError(f"{self.folder} lacks its best.safetensors; put it back, or {advice}.")
            self.write_log("log.jsonl", self.history)
        elif best and self.epoch == self.args.epochs:  # a finished run needs no `last`
            self.step = self.history[-1]["step"]
        elif best or self.history:
            raise UserError(f"{self.folder} lacks the last.safetensors to go on from; put it back, {AFRESH}.")
        self.write_log("steps.jsonl", [x for x in files.read_log(self.folder, "steps.jsonl") if x["step"] <= self.step])
        self.stepped_at = time.monotonic()
