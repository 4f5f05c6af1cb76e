"""Sec. A: clips, augmentation and batches. As a command, it checks a data set before any training.

    python data.py --data DIR           decode every clip, and report each problem by file and row
    python data.py --data DIR --list    split, name, frames and text of each clip

A worker only decodes and resizes. The frames go to the device as uint8, and one warp there augments the batch.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, NamedTuple
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from model import Config
from support import checkpoint, language, ranks, state
from support.cli import LEADER, UserError, command, progress, say
from support.datasets import DataOptions, Dataset, repeats
from support.descriptions import Descriptions, open_descriptions
from support.video import Clip, read_frames
from support.workers import default_workers, in_workers

CACHE_BYTES = 500e6  # of decoded training clips. A laptop's data set fits, and its epochs take half the time.
PIECE = {"cpu": 8, "cuda": 128}  # frames at a time in translation; a CPU is fastest on what fits its cache
Pair = tuple[int, int]
Streams = dict[str, Tensor]  # inputs by name, each with a row for every frame


def thin(T: int) -> list[int]:
    """The frames of a clip that training uses: all of them, or language.MAX_FRAMES at even intervals."""
    return np.linspace(0, T - 1, min(T, language.MAX_FRAMES)).round().astype(int).tolist()


def fit(shape: Sequence[int], aspect: float | None) -> Pair:
    """The height and width of the largest part of a frame that has this aspect. Within 2% is near enough."""
    h, w = shape[:2]
    if not aspect or math.isclose(w / h, aspect, rel_tol=0.02):
        return h, w
    return min(h, max(1, round(w / aspect))), min(w, max(1, round(h * aspect)))


def resize(frame: np.ndarray, config: Config) -> Tensor:
    """(height, width, 3) -> (3, 256, 256) for S = 224: its middle in the training clips' shape, made square."""
    (h, w), side = fit(frame.shape, config.aspect), round(config.image_size * 256 / 224)
    middle = torch.from_numpy(frame)[None, (frame.shape[0] - h) // 2 :, (frame.shape[1] - w) // 2 :][:, :h, :w]
    return F.interpolate(middle.permute(0, 3, 1, 2), side, mode="bicubic", antialias=True)[0]  # as Pillow does it


def center_crop(frames: Tensor, size: int) -> Tensor:
    edge = (frames.shape[-1] - size) // 2
    return frames[..., edge : edge + size, edge : edge + size]


def augment(source: Pair, side: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Draw one rotation, shift and crop for the whole clip. There is no flip, because handedness matters."""
    angle = rng.uniform(-30, 30) if rng.random() < 0.5 else 0.0
    shift = rng.integers(-10, 11, 2) if rng.random() < 0.5 else np.zeros(2)
    return affine(source, angle, shift, rng.integers(0, side - size + 1, 2), side, size)


def affine(source: Pair, angle: float, shift: np.ndarray, corner: np.ndarray, side: int, size: int) -> np.ndarray:
    """Where each output pixel comes from, (2, 3), with x and y from -1 to 1: undo the crop, the shift and the rotation.

    The angle and the shift apply to the frame as it was recorded, whose height and width are `source`.
    """
    (h, w), cos, sin = source, math.cos(math.radians(angle)), math.sin(math.radians(angle))
    centre = (2 * corner + size) / side - 1 - 2 * shift / (w, h)
    return np.array([[cos, -sin * h / w], [sin * w / h, cos]]) @ np.column_stack([np.eye(2) * size / side, centre])


def warp(frames: Tensor, theta: np.ndarray, size: int) -> Tensor:
    """Apply each frame's `affine`, filling with black: uint8 (N, 3, 256, 256) and (N, 2, 3) -> (N, 3, S, S)."""
    room = torch.cuda.get_device_properties().total_memory / 16 if frames.is_cuda else 1e8
    at_once = math.ceil(room / (12 * frames[0].numel()))  # in float32; on an 80 GB card, the paper's whole batch
    warped, thetas = [], torch.from_numpy(theta).float().to(frames.device, non_blocking=True)
    for x, matrices in zip(frames.split(at_once), thetas.split(at_once), strict=True):
        grid = F.affine_grid(matrices, [len(x), 3, size, size], align_corners=False)
        warped.append(F.grid_sample(x.float(), grid, align_corners=False).round_().to(torch.uint8))
    return torch.cat(warped)


def augmented_views(recorded: list[np.ndarray], config: Config) -> dict[str, Tensor]:
    """For the report: a few frames as evaluation sees them, and three times as training does."""
    frames, S = torch.stack([resize(frame, config) for frame in recorded]), config.image_size
    views = {"As evaluation sees it": center_crop(frames, S)}
    for n in (1, 2, 3):
        theta = augment(fit(recorded[0].shape, config.aspect), frames.shape[3], S, np.random.default_rng(n + 1))
        views[f"Training, draw {n}"] = warp(frames, theta[None].repeat(len(frames), 0), S)
    return views


class Batch(NamedTuple):
    frames: Tensor  # uint8 (N, 3, S, S): the clips end to end
    lengths: list[int]  # each clip's T
    texts: list[str]  # the spoken sentences SL
    streams: Streams  # the other inputs, each (N, ...): the description features "D", if they are read
    waited: float = 0.0  # seconds, for the clips to be read


def join(pieces: Sequence[Streams]) -> Streams:
    return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}


class Loader:
    """Turns clips into batches on the device, at the frame rate and in the shape that `config` has."""

    def __init__(self, config: Config, descriptions: Descriptions | None = None, workers: int | None = None) -> None:
        self.config, self.descriptions, self.device = config, descriptions, ranks.device()
        self.workers = default_workers() if workers is None else workers
        self.cache: dict[Clip, list[tuple[Streams, Pair]]] = {}
        self.room = 0 if self.workers else CACHE_BYTES  # a worker's cache would end with its epoch
        self.said: set[str] = set()

    def epoch(self, clips: Sequence[Clip], args: state.RunOptions, epoch: int, step: int) -> Iterator[Batch]:
        """This rank's share of each batch of an epoch, shuffled and augmented, from the run's `step` on."""
        B, steps = args.batch_size, len(clips) // args.batch_size  # the few clips left over differ in each epoch
        order = np.random.default_rng([args.seed, epoch]).permutation(len(clips)).tolist()
        mine = ranks.share(order[(step - epoch * steps) * B : steps * B])
        return self.batches([clips[i] for i in mine], B // ranks.SIZE, [(args.seed, epoch, i) for i in mine])

    def batches(self, clips: Sequence[Clip], batch_size: int, seeds: Sequence[Any] | None = None) -> Iterator[Batch]:
        """The clips in the order given. With a seed for each they are augmented, and without, cropped at the centre."""
        loaded, S = self.load(self.read_thinned, clips), self.config.image_size
        for start in range(0, len(clips), batch_size):
            asked, pieces, thetas = time.monotonic(), [], []
            for i, piece, source in islice(loaded, batch_size):
                if isinstance(piece, str):
                    raise UserError(piece)
                pieces.append(piece)
                if seeds:
                    thetas.append(augment(source, piece["frames"].shape[3], S, np.random.default_rng(seeds[i])))
            waited, lengths = time.monotonic() - asked, [len(piece["frames"]) for piece in pieces]
            frames = (streams := join(pieces)).pop("frames")
            frames = warp(frames, np.repeat(thetas, lengths, axis=0), S) if seeds else center_crop(frames, S)
            yield Batch(frames, lengths, [clip.text for clip in clips[start : start + batch_size]], streams, waited)

    def load(self, read: Callable, clips: Sequence[Clip]) -> Iterator[tuple[int, Any, Any]]:
        """Run `read` in the workers. Yields a clip's index, a piece on the device or an error, and its shape."""
        for i, piece, shape in in_workers(read, clips, self.workers):
            if not isinstance(piece, str):
                self.report_changes(clips[i], *shape)
                piece = {name: x.to(self.device, non_blocking=True) for name, x in piece.items()}
            yield i, piece, shape and fit(shape, self.config.aspect)

    def report_changes(self, clip: Clip, h: int, w: int) -> None:
        """Say so the first time that a clip is resampled, and the first time that one is cropped."""
        rate, shape, changes = self.config.frame_rate, fit((h, w), self.config.aspect), {}
        if "rate" not in self.said and clip.at_rate(rate) != list(range(clip.frames)):
            changes["rate"] = f"resampled from {clip.frames} frames to {len(clip.at_rate(rate))}, at {rate:g} a second"
        if "shape" not in self.said and shape != (h, w):
            changes["shape"] = f"cropped from {w}x{h} to the central {shape[1]}x{shape[0]}"
        if changes:
            self.said |= changes.keys()
            say(f"To match the training clips, {clip.name} is {' and '.join(changes.values())}, and others likewise.")

    def read_thinned(self, clip: Clip) -> list[tuple[Streams, Pair]]:
        pieces = self.cache.get(clip) or list(self.read(clip, thinned=True))
        if clip not in self.cache and self.room > 0:
            self.cache[clip] = pieces
            self.room -= sum(x.nbytes for x in pieces[0][0].values())
        return pieces

    def read(self, clip: Clip, thinned: bool = False) -> Iterator[tuple[Streams, Pair]]:
        """A worker's part: decode and resize. Training takes a clip in one piece, and translation in many."""
        used = clip.at_rate(self.config.frame_rate)
        used, step = ([used[t] for t in thin(len(used))], len(used)) if thinned else (used, PIECE[self.device.type])
        streams = {"D": self.descriptions.features(clip)} if self.descriptions else {}  # these reach MMSLT.encode
        decoded = ((resize(frame, self.config), frame.shape[:2]) for frame in read_frames(clip, used))
        for t in range(0, len(used), step):
            frames, shapes = zip(*islice(decoded, step), strict=True)
            piece = {name: torch.from_numpy(rows[used[t : t + step]]) for name, rows in streams.items()}
            yield piece | {"frames": torch.stack(frames)}, shapes[0]


def open_training_data(args: state.RunOptions, described: bool) -> Any:
    """The train and dev clips, and their descriptions if those are wanted. `args` gets what the data decides."""
    if args.batch_size % ranks.SIZE:
        raise UserError(f"--batch-size {args.batch_size} is global, and {ranks.SIZE} ranks cannot divide it.")
    if not LEADER:  # the first rank does the work
        *data, (args.lang, args.frame_rate, args.aspect, args.description_width) = ranks.broadcast([])
        return data
    dataset = Dataset(args)
    args.lang, train, dev = dataset.lang, dataset.clips("train"), dataset.clips("dev")
    if len(train) < args.batch_size:
        raise UserError(f"{len(train)} training clips are less than one batch; lower --batch-size.")
    if twice := repeats(train + dev):
        say(f"{len(twice)} clips are listed twice, such as {twice[0]}.")
    if (last := args.folder(args.stage) / "last.safetensors").exists():  # a run goes on as it began
        settings = checkpoint.Checkpoint.read(last, args.stage).settings
        args.frame_rate, args.aspect = settings.get("frame_rate"), settings.get("aspect")
    else:  # those of the typical clip
        shapes = [next(read_frames(clip, [0])).shape for clip in train[:: len(train) // 32 + 1]]
        args.frame_rate = statistics.median_low(clip.fps or 0 for clip in train) or None
        args.aspect = statistics.median_low(w / h for h, w, _ in shapes)
    if not args.frame_rate:
        say("The clips' frame rate is not known, so this model will resample no video; a new run can be given --fps.")
    if long := sum(len(clip.at_rate(args.frame_rate)) > language.MAX_FRAMES for clip in train):
        say(f"Thinning {long} of {len(train)} training clips evenly to {language.MAX_FRAMES} frames.")
    if descriptions := open_descriptions(args, train + dev) if described else None:
        args.description_width = descriptions.features(train[0]).shape[1]
    ranks.broadcast([train, dev, descriptions, (args.lang, args.frame_rate, args.aspect, args.description_width)])
    return train, dev, descriptions


@dataclass
class Options(DataOptions):
    list: Annotated[bool, "print split, name, frames and text of each clip, without decoding"] = False
    quick: Annotated[bool, "check without decoding, which finds all but damage inside a file"] = False


@command
def main(args: Options) -> None:
    dataset, clips, report = Dataset(args), [], say if args.list else print
    say(f"{dataset.top}: {dataset.layout}")
    for split in dataset.splits:
        clips += (rows := dataset.checked(split))
        T = [clip.frames for clip in rows if clip.frames]
        lengths = f", {sum(T):,} frames ({min(T)} to {max(T)} a clip, median {statistics.median(T):g})" if T else ""
        report(f"{split}: {len(rows):,} clips{lengths}")
    if args.list:
        print("".join(f"{clip.split}\t{clip.name}\t{clip.frames}\t{clip.text}\n" for clip in clips), end="")
    elif not args.quick:
        with ThreadPoolExecutor() as pool:
            decoded = pool.map(lambda clip: clip.problem or clip.checked(decode=True), clips)
            list(progress(decoded, "decoding", total=len(clips), unit="clip"))
    problems = [clip.problem for clip in clips if clip.problem] + repeats(clips)
    for line in problems:
        report(line)
    if problems:
        raise UserError(f"the data set has {len(problems):,} problem{'s' * (len(problems) > 1)}: {problems[0]}.")
    say("No problems found.")


if __name__ == "__main__":
    main()
