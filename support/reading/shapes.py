"""Bringing a clip to the shape of the training clips, and telling the user so."""

import math
from typing import NamedTuple

import numpy as np

from model import Config
from support.console import say
from support.reading.clips import Clip


class Shape(NamedTuple):
    height: int
    width: int


def shape_of(frame: np.ndarray) -> Shape:
    return Shape(height=frame.shape[0], width=frame.shape[1])


def crop_to_aspect(shape: Shape, aspect: float | None) -> Shape:
    """The largest part of a frame with this width over height. Within 2% is near enough."""
    if not aspect or math.isclose(shape.width / shape.height, aspect, rel_tol=0.02):
        return shape
    height = max(1, round(shape.width / aspect))
    width = max(1, round(shape.height * aspect))
    return Shape(min(height, shape.height), min(width, shape.width))


class Notices:
    """Says so the first time that a clip is resampled, and the first time that one is cropped."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.told_of_rate = False
        self.told_of_shape = False

    def tell(self, clip: Clip, recorded: Shape) -> None:
        changes = []

        rate = self.config.frame_rate
        used = clip.at_rate(rate)
        if not self.told_of_rate and used != list(range(clip.frames)):
            self.told_of_rate = True
            counts = f"from {clip.frames} frames to {len(used)}"
            changes.append(f"resampled {counts}, at {rate:g} a second")

        cropped = crop_to_aspect(recorded, self.config.aspect)
        if not self.told_of_shape and cropped != recorded:
            self.told_of_shape = True
            before = f"{recorded.width}x{recorded.height}"
            changes.append(f"cropped from {before} to the central {cropped.width}x{cropped.height}")

        if changes:
            both = " and ".join(changes)
            say(f"To match the training clips, {clip.name} is {both}, and others likewise.")
