"""What a run shows of itself: a progress bar, messages, two .jsonl files and TensorBoard."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from support import files
from support.console import LEADER, progress, say
from support.files import LogRow
from support.runs.header import Progress
from support.runs.options import RunOptions

Example = tuple[str, str]  # a dev clip's reference, and its translation


class Log:
    def __init__(self, args: RunOptions) -> None:
        self.args = args
        self.folder = args.folder(args.stage)
        self.board: Any = None  # TensorBoard's SummaryWriter, if there is one

    @contextmanager
    def open(self, reached: Progress, steps: int) -> Iterator[None]:
        """Go on from what the run has reached. Rows from after its last save are dropped."""
        rows = files.read_log(self.folder, "steps.jsonl")
        rewrite(self.folder / "steps.jsonl", [row for row in rows if row["step"] <= reached.step])
        rewrite(self.folder / "log.jsonl", reached.history)

        with ExitStack() as stack:
            bar = progress(None, self.args.stage, initial=reached.step, total=steps, unit="step")
            self.bar = stack.enter_context(bar)
            if LEADER and self.args.tensorboard and len(reached.history) < self.args.epochs:
                from torch.utils.tensorboard import SummaryWriter  # it is slow to import

                board = SummaryWriter(self.folder / "tensorboard", purge_step=reached.step + 1)
                self.board = stack.enter_context(board)
            yield

    def add_row(self, step: int, numbers: dict[str, float], **others: object) -> None:
        """A row of steps.jsonl. TensorBoard gets its numbers too."""
        if LEADER:
            row = {"step": step, **numbers, **others}
            with (self.folder / "steps.jsonl").open("a") as file:
                file.write(json.dumps(row) + "\n")
        if self.board is not None:
            for name, value in numbers.items():
                self.board.add_scalar(name, value, step)

    def add_epoch(
        self,
        reached: Progress,
        losses: dict[str, float],
        dev: dict[str, float],
        examples: Sequence[Example],
        is_best: bool,
    ) -> None:
        epoch = len(reached.history)
        rewrite(self.folder / "log.jsonl", reached.history)
        if dev:
            self.add_row(reached.step, dev, epoch=epoch, examples=examples)

        scores = ", ".join(f"{name} {value:.3f}" for name, value in (losses | dev).items())
        mark = " (best)" if is_best else ""
        say(f"epoch {epoch}: {scores}{mark}")
        for reference, translation in examples:
            say(f"  reference:   {reference}\n  translation: {translation}")


def rewrite(path: Path, rows: list[LogRow]) -> None:
    if LEADER and (rows or path.exists()):
        files.write(path, "".join(json.dumps(row) + "\n" for row in rows))
