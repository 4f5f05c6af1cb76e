"""Messages and progress bars. They go to standard error, and as a rule from the first rank."""

import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

LEADER = os.environ.get("RANK", "0") == "0"  # the one process that speaks and writes
OPEN_BARS: weakref.WeakSet[tqdm] = weakref.WeakSet()


def say(message: str) -> None:
    if LEADER:
        say_on_any_rank(message)


def say_on_any_rank(message: str) -> None:
    """For what only this rank can know."""
    for bar in list(OPEN_BARS):  # each is drawn again at its next step
        bar.clear()
    print(message, file=sys.stderr)


def progress(items: Iterable[Any] | None, label: str, **options: Any) -> tqdm:
    """A bar with the time that is left. In a log file, it is drawn twice a minute."""
    if not sys.stderr.isatty():
        options |= {"mininterval": 30, "maxinterval": 60}
    bar = tqdm(items, desc=label, disable=not LEADER, leave=False, **options)
    OPEN_BARS.add(bar)
    return bar


def close_bars() -> None:
    """Clear the bars, so that an error starts on a clean line."""
    for bar in list(OPEN_BARS):
        bar.close()
