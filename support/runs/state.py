"""What a run has reached. It is told of each step and epoch, and has them logged and saved.

Everything random follows from the seed and the step's number. So the weights, the optimiser and the
step are the whole state, and a resumed run repeats an uninterrupted one exactly.
"""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from model import MMSLT
from support import files, ranks
from support.console import LEADER, say
from support.errors import UserError, is_out_of_memory
from support.runs import optimizers, trial
from support.runs.diagnostics import PICTURE_FILE, Picture
from support.runs.lineage import Lineage
from support.runs.log import Example, Log
from support.runs.optimizers import Stateful
from support.runs.options import RunOptions
from support.runs.parent import Parent
from support.runs.saver import Saver
from support.runs.signals import StopRequest
from support.runs.training_data import TrainingData


@contextmanager
def open_state(
    args: RunOptions, model: MMSLT, data: TrainingData, parent: Parent | None, **stateful: Stateful
) -> Iterator["State"]:
    """Hold the folder OUT/STAGE, and go on from what is saved there.

    `stateful` has the optimisers, schedulers and scalers to save and restore with the model.
    """
    optimizers.check_weights_are_saved(stateful, model)
    lineage = Lineage(args, data, parent, model.lm.origin.checksum)
    saver = Saver(args, model, stateful, lineage, changed=parent.changed if parent else set())
    steps_per_epoch = len(data.train) // args.batch_size
    steps = args.epochs * steps_per_epoch

    with ExitStack() as stack:
        if LEADER:
            stack.enter_context(files.lock(saver.folder))
        state = State(args, model, saver, steps_per_epoch)
        announce(args, parent, state.step, steps)
        stack.enter_context(state.log.open(state.reached, steps))
        stack.enter_context(state.stop.listening())
        state.start()
        try:
            yield state
        except BaseException as error:
            state.stop.defer_interrupts()
            if state.in_dev_pass:  # whatever ended it, the epoch's training is kept
                saver.save(state.reached)
            if is_out_of_memory(error):
                advice = "run again with a smaller --chunk-frames"
                if data.train[0].is_features:
                    advice = "start again with --lm-bf16, or a smaller --batch-size"
                raise UserError(f"the device ran out of memory; {advice}.") from None
            raise

    ranks.wait_for_first()  # no rank goes on before the files are there
    say(f"{args.stage} has finished. The best epoch is in {saver.best_path}.")
    if args.limit:
        trial.tell_full_cost(args, data, model, state.timings)


def announce(args: RunOptions, parent: Parent | None, step: int, steps: int) -> None:
    shares = f"{ranks.SIZE} x {args.batch_size // ranks.SIZE}"
    hardware = f"{ranks.device().type}, {args.dtype}"
    say(f"{args.stage}: global batch {args.batch_size} = {shares} ({hardware}).")

    origin = "the initial weights"
    if step > 0:
        origin = str(args.folder(args.stage))
    elif parent is not None:
        origin = str(parent.checkpoint.path)
        for line in parent.report:
            say(line)
    say(f"Starting from {origin}, at step {step} of {steps}.")


@dataclass
class Pace:
    """The steps since the last row of the log."""

    steps: int = 0
    seconds: float = 0.0
    waiting_seconds: float = 0.0  # the part of them spent waiting for a batch


class State:
    def __init__(self, args: RunOptions, model: MMSLT, saver: Saver, steps_per_epoch: int) -> None:
        self.args = args
        self.model = model
        self.saver = saver
        self.steps_per_epoch = steps_per_epoch
        self.log = Log(args)
        self.stop = StopRequest()
        self.pace = Pace()
        self.timings = trial.Timings()
        self.reached = saver.resume()
        self.in_dev_pass = False

    @property
    def step(self) -> int:
        """The number of steps that are done."""
        return self.reached.step

    @property
    def epoch(self) -> int:
        """The number of epochs that are done, dev pass and all."""
        return len(self.reached.history)

    @property
    def steps_in_this_epoch(self) -> int:
        return self.step - self.epoch * self.steps_per_epoch

    def start(self) -> None:
        if self.step == 0:
            self.saver.write_settings()
        self.start_clocks()
        if self.steps_in_this_epoch == self.steps_per_epoch:  # it had stopped in the dev pass
            self.start_dev_pass()

    def start_clocks(self) -> None:
        self.stepped_at = time.monotonic()  # the end of the last update
        self.waiting_since = self.stepped_at  # when the loop went on to ask for the next batch
        self.waited = 0.0  # for the latest batch

    def start_dev_pass(self) -> None:
        self.in_dev_pass = True
        self.stop.allow_interrupts()

    def start_step(self) -> None:
        """The batch has arrived."""
        self.waited = time.monotonic() - self.waiting_since
        self.pace.waiting_seconds += self.waited

    def end_step(self, losses: dict[str, Tensor]) -> None:
        """Count a step, and log and save if that is due. After a signal, save and stop."""
        self.count(losses)

        # Every rank must stop or save at the same step, so they all do if one has cause to.
        signal_number = self.stop.on_any_rank()
        is_time_to_save = self.saver.minutes_since_save() >= self.args.save_minutes
        should_save = any(ranks.from_each(is_time_to_save)) or signal_number != 0
        should_log = self.step == 1 or self.step % self.args.log_every == 0
        ends_epoch = self.steps_in_this_epoch == self.steps_per_epoch

        # To read a loss is to wait for the GPU, so most steps do not.
        if should_save or should_log or ends_epoch:
            self.reached.sums = ranks.mean(self.reached.sums)
            self.check_finite(self.reached.sums)
            self.log.bar.set_postfix(epoch=self.epoch + 1, refresh=False, **self.mean_losses())
        if should_save or ends_epoch:
            self.check_finite(self.saver.weights())
        if should_log:
            self.log_step(losses)
        self.log.bar.update()

        if should_save:
            self.saver.save(self.reached)
        if signal_number:
            raise KeyboardInterrupt(signal_number)
        if ends_epoch:
            self.start_dev_pass()
        self.waiting_since = time.monotonic()

    def count(self, losses: dict[str, Tensor]) -> None:
        now = time.monotonic()
        seconds = now - self.stepped_at
        self.stepped_at = now
        self.pace.steps += 1
        self.pace.seconds += seconds
        if self.args.limit:
            self.timings.steps.append(trial.Step(self.epoch, self.waited, seconds - self.waited))

        reached = self.reached
        reached.step += 1
        reached.seconds += seconds
        reached.rates = optimizers.learning_rates(self.saver.stateful)
        for name, loss in losses.items():
            reached.sums[name] = reached.sums.get(name, 0.0) + loss.detach().float()
        self.saver.note_what_trains()

    def log_step(self, losses: dict[str, Tensor]) -> None:
        gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        health: dict[str, Tensor | float] = {
            "tau": self.model.log_tau.exp(),
            "grad_norm": get_total_norm(gradients),
            "data_wait": self.pace.waiting_seconds / self.pace.seconds,
            "clips_per_second": self.pace.steps * self.args.batch_size / self.pace.seconds,
        }
        self.log.add_row(self.step, ranks.mean(losses | health) | self.reached.rates)
        self.pace = Pace()

    def mean_losses(self) -> dict[str, float]:
        """Over the steps of this epoch."""
        return {name: total / self.steps_in_this_epoch for name, total in self.reached.sums.items()}

    def check_finite(self, values: Mapping[str, Tensor | float]) -> None:
        """Stop before anything that is not finite can be saved."""
        for name, value in values.items():
            if torch.as_tensor(value).isfinite().all():
                continue
            advice = f"rename {self.saver.folder} and start again with a lower --lr"
            if self.args.dtype != torch.float32 and not self.args.lm_bf16:
                advice = f"go on from the last save with --precision fp32, or {advice}"
            raise UserError(f"{name} is not finite by step {self.step}; {advice}.")

    def end_epoch(
        self,
        dev: dict[str, float],
        score: float | None,
        examples: Sequence[Example] = (),
        picture: Picture | None = None,
    ) -> None:
        """Log the dev scores, and save. The epoch with the highest `score` is kept as the best.

        An epoch without a dev pass has no scores.
        """
        self.check_finite(dev)
        self.stop.defer_interrupts()
        self.in_dev_pass = False
        ended_at = time.monotonic()
        if dev:
            self.timings.dev_seconds.append(ended_at - self.waiting_since)

        reached = self.reached
        losses = self.mean_losses()
        row = {"epoch": self.epoch + 1, "step": self.step, **losses, **dev, **reached.rates}
        row["train_seconds"] = reached.seconds
        reached.history.append(row)
        reached.sums = {}
        reached.seconds = 0.0

        is_best = self.saver.save(reached, score)
        if is_best and picture is not None and LEADER:
            files.write(self.saver.folder / PICTURE_FILE, json.dumps(asdict(picture)))
        self.log.add_epoch(reached, losses, dev, examples, is_best)
        self.timings.save_seconds.append(time.monotonic() - ended_at)
        self.start_clocks()
