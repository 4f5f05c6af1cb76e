"""Sec. A: a Dataset of clips, their augmentation, and batches. The shape letters are in model.py.

As a command, it checks a data set before any training:

    python data.py --data DIR           decode every clip, and report each problem by file and row
    python data.py --data DIR --list    print the split, name, frames and text of each clip

Start reading at `ClipDataset.__getitem__`. The DataLoader's workers decode and resize each clip,
and draw its augmentation. `collate` applies that on the GPU, where it costs next to nothing.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset

from model import Config
from support import ranks
from support.descriptions.sources import Descriptions
from support.reading import check, workers
from support.reading.clips import Clip, read_features, read_frames
from support.reading.limits import MAX_FRAMES
from support.reading.notices import Notices
from support.reading.shapes import Shape, crop_or_pad, shape_of, training_shape
from support.speed.cache import FrameCache


class Sample(NamedTuple):
    """One clip, and its sentence."""

    frames: Tensor  # SV: uint8 (T, 3, 256, 256), not yet augmented or cropped. Or features, (T, C).
    D: Tensor | None  # (T, C̄), or None where descriptions are not needed
    text: str  # SL, the spoken sentence
    augmentation: Tensor | None  # (2, 3), from `draw_augmentation`, or None outside training
    recorded: Shape | None  # the height and width of the frames on disk


@dataclass
class Batch:
    """B clips on the device, with their frames end to end."""

    frames: Tensor  # uint8 (N, 3, S, S)
    lengths: list[int]  # each clip's T
    D: Tensor | None  # (N, C̄)
    texts: list[str]

    @property
    def inputs(self) -> dict[str, Any]:
        """The arguments of MMSLT.encode, in both stages and in translation."""
        return {"frames": self.frames, "lengths": self.lengths, "D": self.D}


class ClipDataset(Dataset[Sample]):
    """With an `augment_seed`, clips are augmented. With `thin`, none has over MAX_FRAMES (500)."""

    def __init__(
        self,
        clips: Sequence[Clip],
        config: Config,
        descriptions: Descriptions | None = None,
        augment_seed: int | None = None,
        thin: bool = False,
    ) -> None:
        self.clips = clips
        self.config = config
        self.descriptions = descriptions
        self.augment_seed = augment_seed
        self.thin = thin
        self.epoch = 0
        # In training, a data set that is small enough is decoded only in the first epoch.
        self.cached_load_frames = FrameCache(load_frames, enabled=augment_seed is not None)
        # The user is told, once, if clips have to be resampled or reshaped.
        self.notices = Notices(config)

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, i: int) -> Sample:
        clip = self.clips[i]
        used = frames_to_use(clip, self.config)
        if self.thin:
            used = thin_evenly(used)
        frames, recorded = self.cached_load_frames(clip, used, self.config)

        D = None
        if self.descriptions is not None:
            # F.1 line 6: D = ψ_de(d). ψ_de is frozen, so describe.py has stored each frame's D.
            D = torch.from_numpy(self.descriptions.features(clip)[used])

        augmentation = None
        if self.augment_seed is not None and recorded is not None:
            # The draw follows from these three numbers, so a resumed run repeats it.
            rng = np.random.default_rng([self.augment_seed, self.epoch, i])
            shape = training_shape(recorded, clip, self.config)
            augmentation = draw_augmentation(shape, self.config.image_size, rng)

        return Sample(frames, D, clip.text, augmentation, recorded)


def frames_to_use(clip: Clip, config: Config) -> list[int]:
    """The indices of the frames that the model sees: all, unless the clip has another rate."""
    return clip.at_rate(config.frame_rate)


def thin_evenly(indices: list[int]) -> list[int]:
    """At most MAX_FRAMES, at even intervals. The paper has no such bound on a step's memory."""
    count = min(len(indices), MAX_FRAMES)
    positions = np.linspace(0, len(indices) - 1, count)
    return [indices[round(position)] for position in positions]


def load_frames(clip: Clip, indices: list[int], config: Config) -> tuple[Tensor, Shape | None]:
    """Decode and resize these frames of a clip. Also returns the shape that they had."""
    if clip.is_features:  # not in the paper: (T, C), which can be neither resized nor augmented
        return torch.from_numpy(read_features(clip, indices)), None

    resized = []
    for frame in read_frames(clip, indices):
        # A clip of another shape than the training clips would be stretched differently.
        recorded = shape_of(frame)
        frame = crop_or_pad(frame, training_shape(recorded, clip, config))
        resized.append(resize(frame, config))
    return torch.stack(resized), recorded


def resized_side(S: int) -> int:
    """Frames are resized to 256 before the crop of 224. Another S keeps that proportion."""
    return round(S * 256 / 224)


def resize(frame: np.ndarray, config: Config) -> Tensor:
    """uint8 (height, width, 3) -> (3, 256, 256). The picture is stretched to a square."""
    image = torch.from_numpy(frame).permute(2, 0, 1)
    side = resized_side(config.image_size)
    images = F.interpolate(image.unsqueeze(0), size=side, mode="bicubic", antialias=True)
    return images[0]


def center_crop(frames: Tensor, S: int) -> Tensor:
    """(T, 3, 256, 256) -> (T, 3, S, S)"""
    margin = (resized_side(S) - S) // 2
    return frames[:, :, margin : margin + S, margin : margin + S]


def draw_augmentation(shape: Shape, S: int, rng: np.random.Generator) -> Tensor:
    """One rotation, shift and crop for a whole clip. There is no flip: handedness matters.

    Sec. A names only the library VIDAUG, and a probability of 0.5. In the authors' code, the
    rotation and the shift each have that probability, and the crop is always at a random place.
    """
    degrees = 0.0
    if rng.random() < 0.5:
        degrees = rng.uniform(-30, 30)

    shift = np.zeros(2)  # x and y, in pixels
    if rng.random() < 0.5:
        shift = rng.integers(-10, 11, size=2).astype(float)

    corner = rng.integers(0, resized_side(S) - S + 1, size=2)  # x and y of the crop's top left
    return affine_matrix(shape, degrees, shift, corner, S)


def affine_matrix(
    shape: Shape, degrees: float, shift: np.ndarray, corner: np.ndarray, S: int
) -> Tensor:
    """Rotate, shift and crop, as one matrix, (2, 3), for `warp`.

    The matrix takes a point (x, y, 1) of the result to the point of the frame that it shows. So it
    undoes the three steps, last first. In both pictures, x and y run from -1 to 1.
    """
    # The crop is a smaller square, around another centre.
    side = resized_side(S)
    scale = S / side
    centre = corner + S / 2  # in pixels
    x, y = 2 * centre / side - 1  # from -1 to 1
    undo_crop = np.array([[scale, 0, x], [0, scale, y], [0, 0, 1]])

    # The shift is in pixels of the frame before it was resized, which has this `shape`.
    dx = 2 * shift[0] / shape.width
    dy = 2 * shift[1] / shape.height
    undo_shift = np.array([[1, 0, -dx], [0, 1, -dy], [0, 0, 1]])

    # The rotation also comes before the resizing, and `aspect` corrects for the stretch.
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    aspect = shape.width / shape.height
    undo_rotation = np.array([[cos, -sin / aspect, 0], [sin * aspect, cos, 0]])

    return torch.from_numpy(undo_rotation @ undo_shift @ undo_crop).float()


def warp(frames: Tensor, matrix: Tensor, S: int) -> Tensor:
    """uint8 (T, 3, 256, 256) -> (T, 3, S, S). What lies outside the frame is black."""
    grid = F.affine_grid(matrix.unsqueeze(0), size=[1, 3, S, S], align_corners=False)
    grids = grid.expand(len(frames), S, S, 2)  # the same for every frame
    warped = F.grid_sample(frames.float(), grids, align_corners=False)
    return warped.round_().to(torch.uint8)


def collate(samples: list[Sample], S: int) -> Batch:
    """Move the clips to the device, augment or crop each there, and join them end to end."""
    device = ranks.device()
    clips = []
    for sample in samples:
        frames = sample.frames.to(device, non_blocking=True)
        if frames.dim() == 2:  # features
            clips.append(frames)
        elif sample.augmentation is not None:
            matrix = sample.augmentation.to(device, non_blocking=True)
            clips.append(warp(frames, matrix, S))
        else:
            clips.append(center_crop(frames, S))

    features = [sample.D for sample in samples if sample.D is not None]
    return Batch(
        frames=torch.cat(clips),
        lengths=[len(clip) for clip in clips],
        D=torch.cat(features).to(device, non_blocking=True) if features else None,
        texts=[sample.text for sample in samples],
    )


def load_batches(
    dataset: ClipDataset, groups: Sequence[Sequence[int]], num_workers: int | None = None
) -> Iterator[Batch]:
    """A batch for each group of indices. Training and translation both load their clips here."""
    order = [i for group in groups for i in group]
    num_workers = workers.count(num_workers, len(order))
    loader = DataLoader(
        workers.CatchErrors(dataset),  # so that a bad clip gets a short message
        sampler=order,
        batch_size=None,  # single clips, because `collate` must run in the process with the GPU
        num_workers=num_workers,
        multiprocessing_context=workers.start_method(num_workers),
        pin_memory=torch.cuda.is_available(),
        worker_init_fn=workers.ignore_signals,
    )
    stream = workers.samples_of(loader, dataset.clips)
    for group in groups:
        samples = [next(stream) for _ in group]
        for i, sample in zip(group, samples, strict=True):
            dataset.notices.tell(dataset.clips[i], sample.recorded)
        yield collate(samples, dataset.config.image_size)


def shuffled_groups(count: int, B: int, seed: int, epoch: int, step: int) -> list[Sequence[int]]:
    """The indices that this rank trains on in each step of an epoch, from the run's `step` on."""
    order = np.random.default_rng([seed, epoch]).permutation(count).tolist()
    groups = list(BatchSampler(order, batch_size=B, drop_last=True))
    done = step - epoch * len(groups)  # 0, unless the run resumes in the middle of an epoch
    return [ranks.slice_of(group) for group in groups[done:]]


def preview(config: Config, clip: Clip, seed: int | None) -> Tensor:
    """A clip's frames as the model gets them: augmented if there is a seed. (T, 3, S, S)"""
    sample = ClipDataset([clip], config, augment_seed=seed)[0]
    return collate([sample], config.image_size).frames.cpu()


if __name__ == "__main__":
    check.main()
