"""Check a data set before any training.

python data.py --data DIR           decode every clip, and report each problem by file and row
python data.py --data DIR --list    print the split, name, frames and text of each clip
"""

import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from support import cli
from support.console import progress, say
from support.errors import UserError, first_line
from support.options import DataOptions
from support.reading.clips import Clip, Entry, read_features, read_frames
from support.reading.corpus import Corpus
from support.reading.file_cache import open_cache
from support.reading.opening import Opened, feature_width, open_entries
from support.reading.overlaps import listed_twice


@dataclass(frozen=True)
class Options(DataOptions):
    list: bool = False
    """Print the split, name, frames and text of each clip, without decoding."""
    quick: bool = False
    """Check without reading the files' content, which misses damage and copies of a clip."""


def summary(split: str, count: int, lengths: list[int]) -> str:
    line = f"{split}: {count:,} clips"
    if lengths:
        spread = f"{min(lengths)} to {max(lengths)} a clip, median {statistics.median(lengths):g}"
        line += f", {sum(lengths):,} frames ({spread})"
    return line


def decode(clip: Clip) -> None:
    """Read every frame, to find any damage."""
    try:
        if clip.is_features:
            read_features(clip, range(clip.frames))
            return
        for _ in read_frames(clip):
            pass
    except (UserError, OSError) as error:
        raise clip.error(first_line(error)) from None


def decoding_errors(clips: dict[Entry, Clip]) -> dict[Entry, UserError]:
    errors = {}
    pool = ThreadPoolExecutor()
    try:
        futures = {entry: pool.submit(decode, clip) for entry, clip in clips.items()}
        for entry in progress(futures, "decoding", unit="clip"):
            try:
                futures[entry].result()
            except UserError as error:
                errors[entry] = error
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the other clips
    return errors


def open_split(entries: list[Entry], args: Options) -> Opened:
    """A full check leaves the clips' checksums in OUT, so that training need not wait for them."""
    if args.list or args.quick:
        return open_entries(entries)
    with open_cache(Path(args.out)) as cache:
        return open_entries(entries, cache)


@cli.command
def main(argv: list[str]) -> None:
    args = cli.parse(Options, argv, __doc__)
    args.check()
    report = say if args.list else print  # with --list, standard output has only the list
    corpus = Corpus(args)
    say(f"{corpus.top}: {corpus.layout.name}")

    entries: list[Entry] = []
    clips: dict[Entry, Clip] = {}
    errors: dict[Entry, UserError] = {}
    for split in corpus.splits:
        listed = corpus.entries(split)
        opened = open_split(listed, args)
        lengths = [clip.frames for clip in opened.clips.values()]
        report(summary(split, len(listed), lengths))
        entries += listed
        clips |= opened.clips
        errors |= opened.errors

    if args.list:
        for entry in entries:
            frames = clips[entry].frames if entry in clips else 0
            print(f"{entry.split}\t{entry.name}\t{frames}\t{entry.text}")
    elif not args.quick:
        errors |= decoding_errors(clips)

    for clip in clips.values():
        if clip.doubt:  # no problem in itself, as frames may have been dropped on purpose
            say(f"{clip.doubt}.")

    problems = [str(errors[entry]) for entry in entries if entry in errors]
    problems += listed_twice([clips.get(entry, entry) for entry in entries])
    try:
        feature_width(list(clips.values()))
    except UserError as error:
        problems.append(first_line(error))
    for problem in problems:
        report(problem)
    if problems:
        noun = "problem" if len(problems) == 1 else "problems"
        raise UserError(f"the data set has {len(problems):,} {noun}: {problems[0]}.")
    if args.list or args.quick:
        say("No problems found. Only the full check finds damage in a file, or a copy of a clip.")
    else:
        say("No problems found.")
