"""What was found in files, remembered for as long as the file system says they are untouched."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from support import files

SETTLE_NANOSECONDS = 2e9  # some file systems would not show a second edit within two seconds


class FileCache:
    def __init__(self, known: dict[bytes, bytes] | None = None) -> None:
        self.known = known or {}
        self.new: dict[bytes, bytes] = {}
        self.for_now: dict[object, Any] = {}

    def once[Found](self, key: object, compute: Callable[[], Found]) -> Found:
        """What many clips of one recording need. It is kept in memory, and not checked again."""
        if key not in self.for_now:
            self.for_now[key] = compute()
        return self.for_now[key]

    def get(self, key: object, paths: Sequence[str], compute: Callable[[], bytes]) -> bytes:
        """What `compute` finds in these files. `key` tells it from other results for them."""
        stats = []
        for path in paths:
            stat = os.stat(path)
            stats.append((stat.st_ctime_ns, stat.st_mtime_ns, stat.st_ino, stat.st_size))

        last_change = max(ctime for ctime, *_ in stats)
        if time.time_ns() - last_change < SETTLE_NANOSECONDS:
            return compute()

        digest = hashlib.sha256(repr((key, stats)).encode()).digest()
        if digest not in self.known:
            self.known[digest] = compute()
            self.new[digest] = self.known[digest]
        return self.known[digest]


@contextmanager
def open_cache(folder: Path) -> Iterator[FileCache]:
    """The cache in a run's folder. What is added to it is kept, even after an error."""
    folder.mkdir(parents=True, exist_ok=True)
    with files.connect(folder / ".cache") as db:
        db.execute("CREATE TABLE IF NOT EXISTS known (key BLOB PRIMARY KEY, value BLOB)")
        cache = FileCache(dict(db.execute("SELECT * FROM known")))
        try:
            yield cache
        finally:
            db.executemany("INSERT OR IGNORE INTO known VALUES (?, ?)", cache.new.items())
            db.commit()
