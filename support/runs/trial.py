"""What a trial of a training stage has timed, and what follows from that for the full run."""

import math
import statistics
from dataclasses import dataclass, field

import numpy as np

from model import MMSLT
from support import projection, ranks
from support.console import LEADER
from support.projection import Whole, duration
from support.reading.clips import Clip
from support.reading.limits import MAX_FRAMES
from support.runs.options import RunOptions
from support.runs.training_data import TrainingData
from support.speed import memory
from support.speed.cache import CACHE_BYTES
from support.speed.planning import USABLE, Planner, token_activations


@dataclass(frozen=True)
class Step:
    epoch: int
    waiting_seconds: float  # for its batch
    working_seconds: float


@dataclass
class Timings:
    """Of this process alone."""

    steps: list[Step] = field(default_factory=list)
    dev_seconds: list[float] = field(default_factory=list)
    save_seconds: list[float] = field(default_factory=list)


def tell_full_cost(args: RunOptions, data: TrainingData, model: MMSLT, timings: Timings) -> None:
    if not LEADER or not timings.steps or not timings.dev_seconds:
        return
    train = Whole.of(data.corpus, "train")
    dev = Whole.of(data.corpus, "dev")
    trial_lengths = lengths_of(data.train, data)
    full_lengths = lengths_of(train.sample, data)

    # A step's time grows with its frames. The first of anything also pays for warming up.
    steps = train.count // args.batch_size
    longer = statistics.mean(full_lengths) / statistics.mean(trial_lengths)
    working = statistics.mean(step.working_seconds for step in timings.steps[1:] or timings.steps)
    cached_share = min(1, CACHE_BYTES / loaded_bytes(train.frames, data))
    waiting = waiting_seconds(timings.steps, cached_share)
    epoch_seconds = steps * longer * (working + waiting) + min(timings.save_seconds)
    dev_seconds = min(timings.dev_seconds) * dev.frames / projection.frames_in(data.dev)

    def total(epochs: int) -> str:
        passes = math.ceil(epochs / getattr(args, "eval_every", 1))
        return duration(epochs * epoch_seconds + passes * dev_seconds)

    time = f"{total(args.epochs)} for --epochs {args.epochs}"
    default_epochs = type(args).epochs
    if args.epochs != default_epochs:
        time += f", and {total(default_epochs)} for the default {default_epochs}"
    time += f" (an epoch takes {duration(epoch_seconds)}, and a dev pass {duration(dev_seconds)})"

    # The full run meets larger batches than the trial, which take more until the planner steps in.
    clips = args.batch_size // ranks.SIZE
    largest = largest_batch(full_lengths, clips, default_epochs * steps)
    more_frames = largest - largest_batch(trial_lengths, clips, len(timings.steps))
    more_positions = clips * (max(full_lengths) - max(trial_lengths)) / 4  # with their padding
    more_bytes = more_positions * token_activations(model).total
    peak = projection.peak_bytes()
    planned = 0.0
    if data.train[0].is_features:  # for which there is nothing to plan
        peak += max(0, more_bytes)
    else:
        wanted = peak + more_bytes + more_frames * frame_bytes(model)
        planned = USABLE * memory.device_bytes()
        peak = max(peak, min(wanted, planned))

    # While `last` is written, the one before it is still there.
    folder = args.folder(args.stage)
    disk_bytes = projection.bytes_in(folder) + args.last_checkpoint().stat().st_size
    projection.tell(train.count, time, peak, disk_bytes, most_bytes=planned)


def lengths_of(clips: list[Clip], data: TrainingData) -> list[int]:
    return [min(len(clip.at_rate(data.config.frame_rate)), MAX_FRAMES) for clip in clips]


def loaded_bytes(frames: float, data: TrainingData) -> float:
    """What so many frames take in the loader's cache. Features load as fast without it."""
    side = data.config.image_size * 256 / 224
    return frames * 3 * side**2


def waiting_seconds(steps: list[Step], cached_share: float) -> float:
    """A step's wait for its batch. After its first epoch, a trial may find every clip cached."""
    cold = [step.waiting_seconds for step in steps if step.epoch == steps[0].epoch]
    warm = [step.waiting_seconds for step in steps if step.epoch != steps[0].epoch]
    cold_wait = statistics.mean(cold[1:] or cold)  # the first batch also waits for the workers
    warm_wait = min(cold_wait, statistics.mean(warm or cold))
    return cached_share * warm_wait + (1 - cached_share) * cold_wait


def largest_batch(lengths: list[int], clips: int, steps: int) -> int:
    """The most frames that a rank meets in so many random batches."""
    batches = np.random.default_rng(0).choice(lengths, size=(min(steps, 100_000), clips))
    return int(batches.sum(axis=1).max())


def frame_bytes(model: MMSLT) -> float:
    """What ψ_vis takes for one more frame, as planning.py has measured it."""
    if model.psi_vis is None:
        return 0
    planner = model.psi_vis.backbone.plan
    assert isinstance(planner, Planner)
    return planner.frame.total + planner.input_bytes
