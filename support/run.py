"""A training run: the order of the clips, the update, and saving and resuming.

Everything random follows from the seed and the step number. So the weights, the optimiser and the step are the
whole state, and a resumed run repeats an uninterrupted one exactly.
"""

import json
import math
import signal
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from data import MAX_FRAMES, Batch, Loader
from evaluate import check_language
from model import MMSLT
from support import checkpoint, files, ranks
from support.checkpoint import Checkpoint
from support.cli import LEADER, Stopped, UserError, differences, progress, say, stop
from support.datasets import Dataset, repeats
from support.descriptions import open_descriptions
from support.language import Tokenizer, check_frames
from support.memory import plan_chunks
from support.optimizer import cosine
from support.settings import FREE, RunOptions

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Run:
    """Opens the data and holds OUT/STAGE. `metric` picks the best epoch: the lowest if it is a loss."""

    def __init__(self, stage: str, args: RunOptions, metric: str, parent: Checkpoint | None = None) -> None:
        self.stage, self.args, self.metric, self.parent = stage, args, metric, parent
        self.folder, self.device = Path(args.out, stage), ranks.start()
        if args.batch_size % ranks.SIZE:
            raise UserError(f"--batch-size {args.batch_size} is global, and {ranks.SIZE} ranks cannot divide it.")
        if args.image_size < 32:
            raise UserError("--image-size must be at least 32.")
        self.open_data()
        self.steps_per_epoch = len(self.train) // args.batch_size  # the few clips left over differ from epoch to epoch
        self.step, self.best, self.seconds = 0, -math.inf, 0.0
        self.history: list[dict[str, Any]] = []
        self.sums: dict[str, Any] = {}  # of the logged losses, in this epoch
        self.signal = 0  # the one that asked this rank to stop
        self.board: Any = None
        self.similarity: list[list[float]] = []  # stage 1's cosines for the first dev batch, which the report shows
        self.precision = ranks.fast_precision() if args.precision == "auto" else args.precision
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        torch.manual_seed(args.seed)

    def open_data(self) -> None:
        args, dataset = self.args, Dataset(self.args)
        args.lang = dataset.lang
        self.train, self.dev = dataset.clips("train"), dataset.clips("dev")
        clips = self.train + self.dev
        check_language([clip.text for clip in self.dev], args.lang)
        if len(self.train) < args.batch_size:
            raise UserError(f"{len(self.train)} training clips are less than one batch; lower --batch-size.")
        if twice := repeats(clips):
            say(f"{len(twice)} clips are listed twice, such as {twice[0]}.")
        if long := sum(clip.frames > MAX_FRAMES for clip in self.train):
            say(f"Thinning {long} of {len(self.train)} training clips evenly to {MAX_FRAMES} frames.")
        descriptions = None
        if args.descriptions and (self.stage == "pretrain" or not args.mapper):
            descriptions = open_descriptions(args.out, args.descriptions_from, clips)
            args.description_width = descriptions.features(clips[0]).shape[1]
        self.loader = Loader(args.image_size, descriptions, args.workers)
        self.settings = {key: value for key, value in asdict(args).items() if key != "typed"}
        self.identity = {key: value for key, value in self.settings.items() if key not in FREE}
        self.identity["the data's checksum"] = digest([(clip.name, clip.text, clip.frames) for clip in clips])
        self.identity["describe.py's settings"] = descriptions.settings if descriptions else None
        if self.parent:
            self.identity["stage 1's settings"] = digest(self.parent.info["identity"])
            self.identity["stage 1's weights"] = checkpoint.checksum(self.parent.tensors, {})

    def __enter__(self) -> "Run":
        with ExitStack() as self.closing:
            self.saved: dict[str, Checkpoint] = {}
            if LEADER:
                self.closing.enter_context(files.lock(self.folder))
                paths = [self.folder / f"{name}.safetensors" for name in ("best", "last")]
                self.saved = {path.stem: Checkpoint.read(path, self.stage) for path in paths if path.exists()}
            self.saved = ranks.from_leader(self.saved)
            for saved in self.saved.values():
                if "checkpoint" in self.args.typed:  # it may be the best so far of a stage 1 that has since gone on
                    saved.info["identity"].pop("stage 1's weights", None)
                if changed := differences(saved.info["identity"], self.identity):
                    raise UserError(f"{self.folder} holds a run with other settings ({changed}); choose another --out.")
            self.closing = self.closing.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self.closing.close()

    def network(self) -> tuple[MMSLT, Tokenizer]:
        """The network on its device: stage 1's if there is one, and otherwise a new one."""
        if self.parent:
            model, tokenizer = self.parent.network(self.device, **self.settings)
        else:
            model, tokenizer = checkpoint.build(self.settings, self.device, fresh="last" not in self.saved)
        tokenizer.check_lengths(self.train + self.dev, model.lm.config.max_position_embeddings)
        check_frames(self.dev, model.lm.config.max_position_embeddings)  # stage 2 translates them whole
        if ranks.SIZE > 1 and self.device.type == "cuda":
            nn.SyncBatchNorm.convert_sync_batchnorm(model)
        self.model, self.lm = model, checkpoint.fingerprint(model)
        return model, tokenizer

    def start(self, optimizer: torch.optim.Optimizer) -> nn.Module:
        """Resume if there is a saved state. Returns the network to train through, which under torchrun is in DDP."""
        self.optimizer, origin = optimizer, str(self.parent.path) if self.parent else "the initial weights"
        if best := self.saved.get("best"):
            if best.info["lm"] != self.lm:
                raise UserError(f"{self.folder} holds a run with another language model; choose another --out.")
            self.best = best.info["merit"]
        if last := self.saved.get("last"):
            self.restore(last)
            origin = f"{last.path}, step {self.step} of {self.steps_per_epoch * self.args.epochs}"
        self.saved.clear()
        B, where = self.args.batch_size, f"{self.device.type}, {self.precision}"
        say(f"{self.stage}: {len(self.train)} clips, global batch {B} = {ranks.SIZE} x {B // ranks.SIZE} ({where}).")
        say(f"Starting from {origin}.")
        if self.args.tensorboard and LEADER:
            from torch.utils.tensorboard import SummaryWriter

            self.board = self.closing.enter_context(
                SummaryWriter(self.folder / "tensorboard", purge_step=self.step + 1)
            )
        for number in SIGNALS:
            self.closing.callback(signal.signal, number, signal.signal(number, self.ask_to_stop))
        self.saved_at = time.monotonic()
        return DistributedDataParallel(self.model) if ranks.SIZE > 1 else self.model

    def ask_to_stop(self, number: int, frame: object) -> None:
        self.signal = number

    def epochs(self) -> Iterator[int]:
        yield from range(len(self.history), self.args.epochs)
        self.write_log()
        ranks.from_leader(None)  # no rank goes on before the files are there
        say(f"{self.stage} has finished. The best epoch is in {self.folder / 'best.safetensors'}.")

    def batches(self, epoch: int) -> Iterator[Batch]:
        """This rank's share of each global batch that the epoch has not yet trained on."""
        args, per_epoch, B = self.args, self.steps_per_epoch, self.args.batch_size
        order = np.random.default_rng([args.seed, epoch]).permutation(len(self.train)).tolist()
        mine = ranks.share(order[(self.step - epoch * per_epoch) * B : per_epoch * B])
        batches = self.loader.batches(
            [self.train[i] for i in mine], B // ranks.SIZE, [(args.seed, epoch, i) for i in mine]
        )
        self.model.train()
        started = time.monotonic() - self.seconds
        label = f"{self.stage} epoch {epoch + 1}/{args.epochs}"
        with progress(None, label, initial=self.step, total=per_epoch * args.epochs, unit="step") as bar:
            for batch in batches:
                due = time.monotonic() - self.saved_at >= 60 * args.save_minutes
                due_somewhere, stopping = ranks.largest(due, self.signal)  # so that all ranks act at the same step
                if due_somewhere or stopping:
                    self.settle()
                    self.save()
                if stopping:
                    raise Stopped(stopping)
                if psi_vis := self.model.psi_vis:
                    plan_chunks(
                        psi_vis, len(batch.frames), args.image_size, args.chunk_frames, self.precision != "fp32"
                    )
                torch.manual_seed(digest([args.seed, self.step, ranks.RANK]))
                yield batch
                if self.device.type == "cpu" or self.step % 20 == 0:  # to look at a loss is to wait for the GPU
                    self.settle(weights=False)
                    bar.set_postfix(self.means(), refresh=False)
                self.seconds = time.monotonic() - started
                bar.update()
        self.settle()
        self.seconds = time.monotonic() - started

    def autocast(self) -> torch.autocast:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled=self.precision != "fp32")

    def update(self, loss: Tensor, log: dict[str, Tensor] | None = None) -> None:
        """One step down the gradient of `loss`. The terms in `log` are only logged."""
        for group in self.optimizer.param_groups:
            group["lr"] = cosine(self.step, self.steps_per_epoch * self.args.epochs, self.args.lr)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.step += 1
        for name, value in {"loss": loss, **(log or {})}.items():
            self.sums[name] = self.sums.get(name, 0.0) + value.detach().float()

    def means(self) -> dict[str, float]:
        steps = self.step - len(self.history) * self.steps_per_epoch
        return {name: float(total) / steps for name, total in self.sums.items()}

    def settle(self, weights: bool = True) -> None:
        """Average the logged losses over the ranks, and stop before anything that is not finite can be saved."""
        self.sums = {name: ranks.mean(torch.as_tensor(total, device=self.device)) for name, total in self.sums.items()}
        tensors = [*self.sums.values(), *(checkpoint.trained(self.model).values() if weights else ())]
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise UserError(
                f"the loss or the weights are not finite by step {self.step}; what was saved before is unharmed, "
                "and a lower --lr or --precision fp32 may help."
            )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, with the first rank's BatchNorm statistics. An interruption saves the epoch's training."""
        self.model.eval()
        for name, buffer in self.model.named_buffers():
            if "running_" in name and ranks.SIZE > 1:
                torch.distributed.broadcast(buffer, 0)
        try:
            with torch.no_grad(), ExitStack() as handlers:
                for number in SIGNALS:  # the weights are at rest, so there is no need to wait for the end
                    handlers.callback(signal.signal, number, signal.signal(number, stop))
                if self.signal:
                    raise Stopped(self.signal)
                yield
        except BaseException:
            self.save()
            raise

    def end_epoch(self, **dev: float) -> None:
        if not math.isfinite(dev[self.metric]):
            raise UserError(f"{self.metric} is not finite at step {self.step}; what was saved before is unharmed.")
        scores, epoch = self.means() | dev, len(self.history) + 1
        lr = cosine(self.step - 1, self.steps_per_epoch * self.args.epochs, self.args.lr)
        self.history.append({"epoch": epoch, "step": self.step, **scores, "lr": lr, "train_seconds": self.seconds})
        self.sums, self.seconds = {}, 0.0
        merit = -dev[self.metric] if "loss" in self.metric else dev[self.metric]
        if improved := merit >= self.best:  # best first: if last is never written, the epoch is merely run again
            self.best = merit
            self.write("best", checkpoint.trained(self.model), merit=merit, scores=dev, epoch=epoch)
            if self.similarity and LEADER:
                cosines = {
                    "texts": [clip.text for clip in self.dev[: len(self.similarity)]],
                    "cosines": self.similarity,
                }
                files.write(self.folder / "similarity.json", json.dumps(cosines))
        self.save()
        self.write_log()
        say(f"epoch {epoch}: " + ", ".join(f"{k} {v:.3f}" for k, v in scores.items()) + " (best)" * improved)
        if self.board:
            for name, value in (scores | {"lr": lr}).items():
                self.board.add_scalar(name, value, self.step)

    def write(self, name: str, tensors: dict[str, Tensor], **info: Any) -> None:
        if LEADER:
            info |= {"stage": self.stage, "identity": self.identity, "lm": self.lm}
            checkpoint.write(self.folder / f"{name}.safetensors", tensors, self.settings, **info)

    def write_log(self) -> None:
        if LEADER:
            files.write(self.folder / "log.jsonl", "".join(json.dumps(row) + "\n" for row in self.history))

    def save(self) -> None:
        tensors = checkpoint.trained(self.model)
        for name, weight in self.model.named_parameters():
            tensors |= {f"optimizer.{name}.{key}": x for key, x in self.optimizer.state.get(weight, {}).items()}
        sums = {name: float(total) for name, total in self.sums.items()}
        state = {"step": self.step, "history": self.history, "sums": sums, "seconds": self.seconds}
        self.write("last", tensors, **state, scaler=self.scaler.state_dict(), epoch=len(self.history))
        self.saved_at = time.monotonic()

    def restore(self, last: Checkpoint) -> None:
        last.load_into(self.model)
        for name, weight in self.model.named_parameters():
            if f"optimizer.{name}.step" in last.tensors:
                state = self.optimizer.state[weight]
                state["step"] = last.tensors[f"optimizer.{name}.step"].to(self.device)
                for key in ("exp_avg", "exp_avg_sq"):  # laid out in memory as the weight is, which fused AdamW needs
                    state[key] = torch.empty_like(weight).copy_(last.tensors[f"optimizer.{name}.{key}"])
        self.step, self.history, self.sums, self.seconds = (
            last.info[k] for k in ("step", "history", "sums", "seconds")
        )
        if last.info["scaler"]:
            self.scaler.load_state_dict(last.info["scaler"])


def digest(value: object) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())
