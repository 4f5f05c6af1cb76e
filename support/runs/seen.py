"""Which frames a checkpoint's weights were trained or chosen on, so that a score can say so.

Its header has them by split, in two fields:

    footage   stretches of recordings, each known by its checksum
    seen      the stamps of further clips, from a checkpoint of format 2, which recorded no more.
              It is None if the weights have also seen clips of which nothing is known.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from support.reading.clips import Clip
from support.reading.overlaps import Stretch, merged, shares_frames, stretch_of
from support.runs.header import Header


@dataclass(frozen=True)
class Seen:
    footage: dict[str, list[Stretch]]
    stamps: dict[str, list[int]] | None

    @classmethod
    def by(cls, header: Header | None) -> "Seen":
        """What a checkpoint has seen. Without one, that is nothing."""
        if header is None:
            return cls(footage={}, stamps={})
        footage = {}
        for split, stretches in header.footage.items():
            footage[split] = [Stretch(*numbers) for numbers in stretches]
        return cls(footage, header.seen)

    def joined(self, other: "Seen") -> "Seen":
        footage = {}
        for split in self.footage.keys() | other.footage.keys():
            footage[split] = merged(self.footage.get(split, []) + other.footage.get(split, []))
        if self.stamps is None or other.stamps is None:
            return Seen(footage, None)

        stamps = {}
        for split in self.stamps.keys() | other.stamps.keys():
            ours = set(self.stamps.get(split, []))
            theirs = set(other.stamps.get(split, []))
            stamps[split] = sorted(ours | theirs)
        return Seen(footage, stamps)

    def plus(self, split: str, clips: Sequence[Clip]) -> "Seen":
        stretches = [stretch_of(clip) for clip in clips]
        footage = self.footage | {split: merged(self.footage.get(split, []) + stretches)}
        if self.stamps is None:
            return Seen(footage, None)
        others = set(self.stamps.get(split, [])) - {clip.stamp for clip in clips}
        return Seen(footage, self.stamps | {split: sorted(others)})

    def count(self, split: str, clips: Sequence[Clip]) -> int:
        """How many of the clips are known to have a frame that was in that split."""
        stamps = set((self.stamps or {}).get(split, []))
        stretches = self.footage.get(split, [])
        return sum(clip.stamp in stamps or shares_frames(clip, stretches) for clip in clips)

    def can_tell(self, clips: Sequence[Clip]) -> bool:
        """Whether `count` misses none of them. A stamp shows only the very same file or range."""
        if self.stamps is None:
            return False
        return not any(self.stamps.values()) or not any(clip.span or clip.footage for clip in clips)
