"""Bringing a clip to the shape of the training clips."""

import math
import random
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from model import Config
from support.errors import UserError
from support.options import Fit
from support.reading.clips import Clip, Entry, open_clip, read_frames
from support.reading.file_cache import FileCache

MAX_SAMPLED = 1000  # clips, to find the typical shape
CLEAR_LEAD = 40  # clips. A shape so far ahead of all the others together is the typical one.


class Shape(NamedTuple):
    height: int
    width: int


@dataclass(frozen=True)
class AuthorsConfig(Config):
    """That of the authors' checkpoint, whose `aspect` holds only for video files.

    Many keep PHOENIX14T's frames resized to 256 x 256, and those must not be cropped.
    """


def shape_of(frame: np.ndarray) -> Shape:
    return Shape(height=frame.shape[0], width=frame.shape[1])


def training_shape(recorded: Shape, clip: Clip, config: Config) -> Shape:
    """The shape that a clip's frames are cropped or padded to."""
    if isinstance(config, AuthorsConfig) and not clip.path.is_file():
        return recorded
    return fitted_shape(recorded, config.aspect, config.fit)


def fitted_shape(shape: Shape, aspect: float | None, fit: Fit) -> Shape:
    """A shape with this width over height, by the rule of --fit. Within 2% is near enough."""
    if fit == "none" or not aspect:
        return shape
    if math.isclose(shape.width / shape.height, aspect, rel_tol=0.02):
        return shape

    width = max(1, round(shape.height * aspect))
    if fit == "crop" and width > shape.width:
        return Shape(max(1, round(shape.width / aspect)), shape.width)
    return Shape(shape.height, width)


def crop_or_pad(frame: np.ndarray, shape: Shape) -> np.ndarray:
    """uint8 (height, width, 3), with this shape and the same centre."""
    height, width = shape_of(frame)
    if shape.width > width:
        # The usual colour of the left and right edges is that of the background.
        background = np.median(frame[:, [0, -1]], axis=(0, 1))
        padded = np.full((height, shape.width, 3), background.astype(np.uint8))
        left = (shape.width - width) // 2
        padded[:, left : left + width] = frame
        return padded

    top = (height - shape.height) // 2
    left = (width - shape.width) // 2
    return frame[top : top + shape.height, left : left + shape.width]


def typical_aspect(entries: Sequence[Entry]) -> float | None:
    """The median width over height. If most of the clips have one shape, it is theirs."""
    cache = FileCache()
    counts: Counter[float] = Counter()

    # In a shuffled order, because a table may be sorted by the camera, or alternate between two.
    for entry in random.Random(0).sample(list(entries), len(entries)):
        try:
            [frame] = read_frames(open_clip(entry, cache), [0])
        except UserError:  # a bad clip is reported by whatever needs it
            continue
        height, width = shape_of(frame)
        counts[width / height] += 1

        commonest = max(counts.values())
        others = counts.total() - commonest
        if commonest - others >= CLEAR_LEAD or counts.total() == MAX_SAMPLED:
            break
    return statistics.median_low(counts.elements()) if counts else None
