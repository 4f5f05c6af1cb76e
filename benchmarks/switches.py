"""How to turn off each trick that makes this project faster, so that tricks.py can time it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import torch

from benchmarks import baseline
from support.speed.chunks import Keeps
from support.speed.planning import Planner


@dataclass(frozen=True)
class Trick:
    row: str  # of run.py, on which it is timed
    off: dict[str, object]  # what to put in the place of each name, to turn it off


class AllOrNothing(Planner):
    """A planner whose chunks never keep just their convolutions."""

    def __call__(self, frames: int) -> list[Keeps]:
        # Where the convolutions are said to take as much room as everything, everything fits.
        frame = replace(self.frame, convolutions=self.frame.total)
        plan = Planner.__call__(replace(self, frame=frame), frames)
        return ["none" if keeps == "none" else "all" for keeps in plan]


class NoThread(ThreadPoolExecutor):
    def submit(self, work: Callable[..., Any], /, *args: Any, **options: Any) -> Future:
        future: Future = Future()
        future.set_result(work(*args, **options))
        return future


def generate(model: Any, tokenizer: Any, M: Any, mask: Any, beams: int, tokens: int) -> Any:
    return baseline.generate(model, tokenizer, M, mask, tokens, beams)


def nothing(*args: object) -> None:
    return None


TRICKS = {
    "allocator": Trick("finetune", {"support.speed.allocator.GLIBC": None}),
    "channels_last": Trick("finetune", {"support.speed.chunks.LAYOUT": torch.contiguous_format}),
    "keeping_convolutions": Trick("pretrain", {"support.speed.planning.Planner": AllOrNothing}),
    "winograd": Trick("finetune", {"support.speed.winograd.IS_FASTER": False}),
    "padding": Trick("pretrain_features", {"support.speed.planning.skip_padding": nothing}),
    "kornia": Trick("load", {"support.reading.images.plain_png_size": nothing}),
    "onednn": Trick("translate", {"support.speed.linear.USE_ONEDNN": False}),
    "merging_lora": Trick("translate", {"support.speed.inference.merge_lora": nothing}),
    "beam_search": Trick(
        "evaluate",
        {"translate.beam_search": generate, "support.speed.inference.share_among_beams": nothing},
    ),
    "strides": Trick("describe", {"support.speed.strides.FAMILIES": ()}),
    "prefetching": Trick(
        "describe", {"support.descriptions.pipeline.ThreadPoolExecutor": NoThread}
    ),
}


def without(side: str) -> AbstractContextManager:
    """Turn off the trick of this name. "ours" and "baseline" are no tricks, and change nothing."""
    stack = ExitStack()
    if side in TRICKS:
        for name, replacement in TRICKS[side].off.items():
            stack.enter_context(patch(name, replacement))
    return stack
