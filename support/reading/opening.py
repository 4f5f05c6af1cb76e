"""Opening many clips at once. Threads do it, because the time goes in waiting for the disk."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from support.console import progress
from support.errors import UserError
from support.reading.clips import Clip, Entry, open_clip
from support.reading.file_cache import FileCache


@dataclass
class Opened:
    """The clip of each entry that could be opened, and the error of each that could not."""

    clips: dict[Entry, Clip] = field(default_factory=dict)
    errors: dict[Entry, UserError] = field(default_factory=dict)


@contextmanager
def threads() -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor()
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the other clips


def open_entries(entries: Sequence[Entry], cache: FileCache | None = None) -> Opened:
    """Try to open each entry as a clip with a sentence. With a cache, each is stamped too."""
    stamped = cache is not None
    cache = cache or FileCache()

    # The parts of one recording go to one thread, so that its bytes are read only once.
    by_recording: dict[Path, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_recording[entry.path].append(entry)
    found = Opened()

    def open_parts(parts: list[Entry]) -> None:
        for entry in parts:
            try:
                clip = open_clip(entry, cache, stamped)
                if not entry.text:
                    raise entry.error(f"the sentence for {entry.name} is empty")
            except UserError as error:
                found.errors[entry] = error
            else:
                found.clips[entry] = clip

    with threads() as pool:
        futures = [pool.submit(open_parts, parts) for parts in by_recording.values()]
        for future in progress(futures, "opening", unit="recording", delay=2):
            future.result()

    # In the order of the entries, and not that in which the threads came to them.
    clips = {entry: found.clips[entry] for entry in entries if entry in found.clips}
    errors = {entry: found.errors[entry] for entry in entries if entry in found.errors}
    return Opened(clips, errors)
