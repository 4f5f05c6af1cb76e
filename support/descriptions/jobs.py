"""What the MLLM is shown of a clip, and what it gives back."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from support.options import Fit, fields_of
from support.reading.clips import Clip, read_frames
from support.reading.shapes import crop_or_pad, fitted_shape, shape_of


@dataclass(frozen=True)
class Recipe:
    """All that decides a store's content. The fields are describe.py's options, once settled."""

    mllm: str = ""
    prompt: str = ""  # the text itself, and not its number
    every: int = 1
    video_frames: int | None = None
    frame_size: int | str | None = None  # N for N x N, "within N", or 0 or None for as they are
    aspect: float | None = None  # of the training clips
    fit: Fit = "height"
    max_new_tokens: int = 256
    encoder: str = ""
    pooling: Literal["cls", "mean"] = "cls"

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "Recipe":
        return cls(**fields_of(cls, settings))


@dataclass(frozen=True, eq=False)
class Job:
    """One request to the MLLM."""

    id: int  # of its row in the store
    frames: list[np.ndarray]  # one, or for Table C.1 a few
    where: str = ""  # for messages


class Description(NamedTuple):
    text: str
    is_cut: bool  # at --max-new-tokens


def views(clip: Clip, recipe: Recipe) -> Iterator[list[np.ndarray]]:
    """The frames of each of a clip's jobs: every Nth frame on its own, or one video of a few."""
    if recipe.video_frames:
        positions = np.linspace(0, clip.frames - 1, recipe.video_frames)
        frames = read_frames(clip, [round(position) for position in positions])
        yield [picture(frame, recipe) for frame in frames]
    else:
        for frame in read_frames(clip, range(0, clip.frames, recipe.every)):
            yield [picture(frame, recipe)]


def picture(frame: np.ndarray, recipe: Recipe) -> np.ndarray:
    """The MLLM sees what the network will: the frame in the shape of the training clips."""
    shape = fitted_shape(shape_of(frame), recipe.aspect, recipe.fit)
    return resized(crop_or_pad(frame, shape), recipe.frame_size)


def resized(frame: np.ndarray, size: int | str | None) -> np.ndarray:
    if not size:
        return frame
    image = Image.fromarray(frame)
    if isinstance(size, int):
        return np.array(image.resize((size, size)))

    side = int(size.removeprefix("within "))
    image.thumbnail((side, side))  # which keeps the shape, and never enlarges
    return np.array(image)


def digest(frames: list[np.ndarray]) -> bytes:
    """The store knows a view by this, so equal frames are described only once."""
    shapes = repr([frame.shape for frame in frames]).encode()
    pixels = b"".join(frame.tobytes() for frame in frames)
    return hashlib.sha256(shapes + pixels).digest()[:16]


def nearest_ids(view_ids: Sequence[int], clip: Clip, every: int) -> np.ndarray:
    """For each of the clip's frames, the id of the view that is nearest to it."""
    frames = np.arange(clip.frames)
    nearest_views = (frames + (every - 1) // 2) // every
    last_view = len(view_ids) - 1
    return np.array(view_ids)[np.minimum(nearest_views, last_view)]
