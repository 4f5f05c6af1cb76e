"""Telling the user of clips that are in doubt, or were changed to match the training clips."""

from typing import NamedTuple

from model import Config
from support import ranks
from support.console import say_on_any_rank
from support.reading.clips import Clip
from support.reading.shapes import Shape, training_shape

MAX_DOUBTS = 10


class Changed(NamedTuple):
    """Numbers of clips."""

    resampled: int
    reshaped: int


class Notices:
    """Each rank names the first clip that it resamples or reshapes, and the first few in doubt."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.resampled: set[Clip] = set()
        self.reshaped: set[Clip] = set()
        self.doubts: set[str] = set()

    def tell(self, clip: Clip, recorded: Shape | None) -> None:
        if clip.doubt and clip.doubt not in self.doubts and len(self.doubts) < MAX_DOUBTS:
            say_on_any_rank(f"{clip.doubt}; `python data.py` names every such clip.")
            self.doubts.add(clip.doubt)

        changes = []
        rate = self.config.frame_rate
        used = clip.at_rate(rate)
        if used != list(range(clip.frames)):
            if not self.resampled:
                counts = f"from {clip.frames} frames to {len(used)}"
                changes.append(f"resampled {counts}, at {rate:g} a second")
            self.resampled.add(clip)

        shape = recorded and training_shape(recorded, clip, self.config)  # features have none
        if shape and recorded and shape != recorded:
            if not self.reshaped:
                how = "padded" if shape.width > recorded.width else "cropped"
                before = f"{recorded.width}x{recorded.height}"
                changes.append(f"{how} from {before} to {shape.width}x{shape.height}")
            self.reshaped.add(clip)

        if changes:
            both = " and ".join(changes)
            say_on_any_rank(f"To match the training clips, {clip.name} is {both}; others may be.")

    def count(self) -> Changed:
        """Over all the ranks, each of which must call this."""
        resampled = sum(ranks.from_each(len(self.resampled)))
        reshaped = sum(ranks.from_each(len(self.reshaped)))
        return Changed(resampled, reshaped)
