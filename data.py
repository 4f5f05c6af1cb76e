"""Sec. A: clips, augmentation and batches. As a command, it checks a data set before any training.

    python data.py --data DIR           decode every clip, and report each problem by file and row
    python data.py --data DIR --list    split, name, frames and text of each clip

A worker only decodes and resizes. The frames go to the device as uint8, and one warp there does the rest.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model import Config
from support import ranks, video
from support.cli import Argv, UserError, command, first_line, parse, progress, say
from support.datasets import Clip, DataOptions, Dataset, repeats
from support.descriptions import Descriptions, open_descriptions
from support.state import RunOptions
from support.workers import default_workers, in_workers

MAX_FRAMES = 500  # in training; the longest PHOENIX14T clip has 475
CACHE_BYTES = 500e6  # of decoded training clips. A laptop's data set fits, and its epochs take half the time.
PIECE = {"cpu": 8, "cuda": 128}  # frames at a time in translation; a CPU is fastest on what fits its cache


def thin(T: int) -> list[int]:
    """The frames of a clip that training uses: all of them, or MAX_FRAMES at even intervals."""
    return np.linspace(0, T - 1, min(T, MAX_FRAMES)).round().astype(int).tolist()


def resize(frame: np.ndarray, size: int) -> Tensor:
    """(height, width, 3) -> (3, 256, 256) for a crop of 224: bicubic, as Pillow does it, and the aspect ignored."""
    side = round(size * 256 / 224)
    return F.interpolate(torch.from_numpy(frame)[None].permute(0, 3, 1, 2), side, mode="bicubic", antialias=True)[0]


def center_crop(frames: Tensor, size: int) -> Tensor:
    edge = (frames.shape[-1] - size) // 2
    return frames[..., edge : edge + size, edge : edge + size]


def augment(frames: Tensor, source: tuple[int, int], size: int, rng: np.random.Generator) -> Tensor:
    """Draw one rotation, shift and crop for the whole clip. There is no flip, because handedness matters."""
    angle = rng.uniform(-30, 30) if rng.random() < 0.5 else 0.0
    dx, dy = rng.integers(-10, 11, 2) if rng.random() < 0.5 else (0, 0)
    left, top = rng.integers(0, frames.shape[-1] - size + 1, 2)
    return warp(frames, source, angle, (int(dx), int(dy)), (int(left), int(top)), size)


def warp(
    frames: Tensor, source: tuple[int, int], angle: float, shift: tuple[int, int], corner: tuple[int, int], size: int
) -> Tensor:
    """Rotate, shift and crop in one pass, filling with black: uint8 (T, 3, 256, 256) -> (T, 3, S, S).

    The angle and the shift apply to the frame as it was recorded, whose height and width are `source`.
    """
    (h, w), (dx, dy), (left, top) = source, shift, corner
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    # Where each output pixel comes from, with both axes running from -1 to 1: undo the shift, then the rotation.
    rotation = torch.tensor([[cos, -sin * h / w], [sin * w / h, cos]])
    theta = torch.cat([rotation, rotation @ torch.tensor([[-2 * dx / w], [-2 * dy / h]])], dim=1)
    grid = F.affine_grid(theta[None].to(frames.device, non_blocking=True), [1, *frames.shape[1:]], align_corners=False)
    grid = grid[:, top : top + size, left : left + size].expand(len(frames), -1, -1, -1)
    return F.grid_sample(frames.float(), grid, align_corners=False).round_().to(torch.uint8)


def augmented_views(recorded: dict[int, np.ndarray], size: int) -> dict[str, Tensor]:
    """For the report: a few frames as evaluation sees them, and three times as training does."""
    frames, source = torch.stack([resize(frame, size) for frame in recorded.values()]), recorded[min(recorded)].shape
    draws = {f"Training, draw {n}": augment(frames, source[:2], size, np.random.default_rng(n + 1)) for n in (1, 2, 3)}
    return {"As evaluation sees it": center_crop(frames, size)} | draws


class Batch(NamedTuple):
    frames: Tensor  # uint8 (N, 3, S, S): the clips end to end
    lengths: list[int]  # each clip's T
    texts: list[str]  # the spoken sentences SL
    D: Tensor | None  # (N, C̄), the description features


Piece = tuple[Tensor, tuple[int, ...], Tensor | None]  # resized frames, their recorded height and width, and their D


class Loader:
    """Turns clips into batches on the device."""

    def __init__(self, config: Config, descriptions: Descriptions | None = None, workers: int | None = None) -> None:
        self.size, self.descriptions = config.image_size, descriptions
        self.workers = default_workers() if workers is None else workers
        self.device = ranks.device()
        self.cache: dict[Path, list[Piece]] = {}
        self.room = 0 if self.workers else CACHE_BYTES  # a worker's cache would end with its epoch

    def epoch(self, clips: Sequence[Clip], args: RunOptions, epoch: int, step: int) -> Iterator[Batch]:
        """This rank's share of each batch of an epoch, shuffled and augmented, from the run's `step` on."""
        B, steps = args.batch_size, len(clips) // args.batch_size  # the few clips left over differ in each epoch
        order = np.random.default_rng([args.seed, epoch]).permutation(len(clips)).tolist()
        mine = ranks.share(order[(step - epoch * steps) * B : steps * B])
        return self.batches([clips[i] for i in mine], B // ranks.SIZE, [(args.seed, epoch, i) for i in mine])

    def batches(self, clips: Sequence[Clip], batch_size: int, seeds: Sequence[Any] | None = None) -> Iterator[Batch]:
        """The clips in the order given. With a seed for each they are augmented, and without, cropped at the centre."""
        loaded = self.load(self.read_thinned, clips)
        for start in range(0, len(clips), batch_size):
            videos, features = [], []
            for i, frames, source, D in islice(loaded, batch_size):
                rng = np.random.default_rng(seeds[i]) if seeds else None
                videos.append(augment(frames, source, self.size, rng) if rng else center_crop(frames, self.size))
                features.append(D)
            texts = [clip.text for clip in clips[start : start + batch_size]]
            D = torch.cat(features) if self.descriptions else None
            yield Batch(torch.cat(videos), [len(frames) for frames in videos], texts, D)

    def pieces(self, clips: Sequence[Clip]) -> Iterator[tuple[int, Tensor, Tensor | None]]:
        """For translation: every frame, a few at a time, as (index of the clip, frames, D). Clips may interleave."""
        for i, frames, _, D in self.load(self.read_whole, clips):
            yield i, center_crop(frames, self.size), D

    def load(self, read: Callable, clips: Sequence[Clip]) -> Iterator[tuple[int, Tensor, tuple[int, int], Any]]:
        """Run `read` in the workers, and bring what it yields to the device."""
        for i, (frames, source, D) in in_workers(read, clips, self.workers):
            D = None if D is None else D.to(self.device, non_blocking=True)
            yield i, frames.to(self.device, non_blocking=True), source, D

    def read_thinned(self, clip: Clip) -> list[Piece]:
        pieces = self.cache.get(clip.path) or list(self.read(clip, thin(clip.frames), MAX_FRAMES))
        if clip.path not in self.cache and self.room > 0:
            self.cache[clip.path] = pieces
            self.room -= sum(part.nbytes for part in pieces[0] if isinstance(part, Tensor))
        return pieces

    def read_whole(self, clip: Clip) -> Iterator[Piece]:
        return self.read(clip, list(range(clip.frames)), PIECE[self.device.type])

    def read(self, clip: Clip, used: list[int], piece: int) -> Iterator[Piece]:
        """A worker's part: decode and resize the `used` frames, and yield them `piece` at a time."""
        D = torch.from_numpy(self.descriptions.features(clip)[used]) if self.descriptions else None
        frames = []
        for n, frame in enumerate(video.read_frames(clip.path, clip.frames, used), 1):
            frames.append(resize(frame, self.size))
            if len(frames) == piece or n == len(used):
                yield torch.stack(frames), frame.shape[:2], None if D is None else D[n - len(frames) : n]
                frames = []


def open_training_data(args: RunOptions, described: bool) -> tuple[list[Clip], list[Clip], Descriptions | None]:
    """The train and dev clips, and their descriptions if those are wanted. `args` gets what the data decides."""
    if args.batch_size % ranks.SIZE:
        raise UserError(f"--batch-size {args.batch_size} is global, and {ranks.SIZE} ranks cannot divide it.")
    dataset = Dataset(args)
    args.lang = dataset.lang
    train, dev = dataset.clips("train"), dataset.clips("dev")
    if len(train) < args.batch_size:
        raise UserError(f"{len(train)} training clips are less than one batch; lower --batch-size.")
    if twice := repeats(train + dev):
        say(f"{len(twice)} clips are listed twice, such as {twice[0]}.")
    if long := sum(clip.frames > MAX_FRAMES for clip in train):
        say(f"Thinning {long} of {len(train)} training clips evenly to {MAX_FRAMES} frames.")
    descriptions = open_descriptions(args.out, args.descriptions_from, train + dev) if described else None
    if descriptions:
        args.description_width = descriptions.features(train[0]).shape[1]
    return train, dev, descriptions


def unreadable(clips: list[Clip]) -> Iterable[str]:
    def decode(clip: Clip) -> str:
        try:
            for _ in video.read_frames(clip.path, clip.frames):
                pass
        except (UserError, OSError) as error:
            return f"{clip.where}: {first_line(error)}"
        return ""

    with ThreadPoolExecutor() as pool:
        yield from filter(None, progress(pool.map(decode, clips), "decoding", total=len(clips), unit="clip"))


@dataclass
class Options(DataOptions):
    list: Annotated[bool, "print split, name, frames and text of each clip, without decoding"] = False
    quick: Annotated[bool, "check without decoding, which finds all but damage inside a file"] = False


@command
def main(argv: Argv) -> None:
    args = parse(Options, argv, __doc__)
    dataset = Dataset(args)
    say(f"{dataset.top}: {dataset.layout}")
    clips = []
    for split in dataset.splits:
        clips += (rows := dataset.checked(split))
        T = [clip.frames for clip in rows if clip.frames]
        lengths = f", {sum(T):,} frames ({min(T)} to {max(T)} a clip, median {statistics.median(T):g})" if T else ""
        (say if args.list else print)(f"{split}: {len(rows):,} clips{lengths}")
    if args.list:
        print("".join(f"{clip.split}\t{clip.name}\t{clip.frames}\t{clip.text}\n" for clip in clips), end="")
    report = say if args.list else print
    problems = [clip.problem for clip in clips if clip.problem] + repeats(clips)
    for line in dataset.notes + problems:
        report(line)
    for line in unreadable([] if args.list or args.quick else [clip for clip in clips if not clip.problem]):
        problems.append(line)
        report(line)
    if problems:
        raise UserError(f"the data set has {len(problems):,} problem{'s' * (len(problems) > 1)}.")
    say("No problems found.")


if __name__ == "__main__":
    main()
