"""Ctrl-C and SIGTERM during training. A step is left to finish, so that it can be saved."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from support import ranks


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0  # none has come
        self.at_once = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        earlier_interrupt = signal.signal(signal.SIGINT, self.handle)
        earlier_terminate = signal.signal(signal.SIGTERM, self.handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, earlier_interrupt)
            signal.signal(signal.SIGTERM, earlier_terminate)

    def handle(self, signal_number: int, frame: object) -> None:
        self.signal_number = signal_number
        if self.at_once:
            raise KeyboardInterrupt(signal_number)

    def on_any_rank(self) -> int:
        """The signal that any rank has had, or 0. All the ranks must stop at the same step."""
        return max(ranks.from_each(self.signal_number))

    def allow_interrupts(self) -> None:
        """A signal now stops the run at once. The dev pass is long, and changes no weight."""
        self.at_once = True
        if self.signal_number:  # it came since the ranks last agreed to go on
            raise KeyboardInterrupt(self.signal_number)

    def defer_interrupts(self) -> None:
        self.at_once = False
