"""What every command shares: flags from a dataclass, messages, and errors as one sentence."""

import argparse
import dataclasses
import functools
import io
import math
import os
import re
import signal
import sqlite3
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin
from weakref import WeakSet

from tqdm import tqdm

Argv = Sequence[str] | None
LEADER = os.environ.get("RANK", "0") == "0"  # the one process that speaks and writes
SUCCEEDED = threading.Event()  # whether the last command ran to its end
BARS: WeakSet[tqdm] = WeakSet()
MAY_BE_ZERO = {"lam", "weight_decay", "label_smoothing", "seed", "workers", "save_minutes", "frame_size", "retries"}


class UserError(Exception):
    """A problem that the user can put right. It is shown as one sentence, without a traceback."""


class Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM. Its argument is the signal's number."""


@dataclass
class Flags:
    """Subclasses declare a flag as `name: Annotated[type, "help"] = default`."""

    typed: set[str] = field(default_factory=set)  # the flags that were on the command line


AnyFlags = TypeVar("AnyFlags", bound=Flags)


def parse(options: type[AnyFlags], argv: Argv, doc: str | None) -> AnyFlags:
    parser = argparse.ArgumentParser(
        description=doc,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    positional = None
    for option in dataclasses.fields(options):
        if get_origin(option.type) is not Annotated:
            continue
        kind, text = get_args(option.type)
        name, default = option.name, option.default
        if default is not None and isinstance(default, str | int | float) and kind is not bool:
            text += f" (default: {default})"
        if kind is bool:
            text = f"do not {text}" if default else text
            parser.add_argument(flag(name, not default), dest=name, action="store_const", const=not default, help=text)
        elif get_origin(kind) is Literal:
            parser.add_argument(flag(name), choices=get_args(kind), help=text)
        elif get_origin(kind) is list:
            positional = name
            parser.add_argument(name, nargs="*", help=text)
        else:
            parser.add_argument(flag(name), type=(get_args(kind) or [kind])[0], help=text)
    words = list(sys.argv[1:] if argv is None else argv)
    # Many How2Sign files begin with a dash. A NUL hides it from argparse, and no real argument can hold one.
    words = [f"\0{word}" if positional and word.startswith("-") and os.path.exists(word) else word for word in words]
    values = vars(parser.parse_intermixed_args(words))
    for name, value in values.items():
        if isinstance(value, list):
            values[name] = [word.lstrip("\0") for word in value]
        elif isinstance(value, str):
            values[name] = value.lstrip("\0")
        elif type(value) in (int, float) and not (0 < value < math.inf or (value == 0 and name in MAY_BE_ZERO)):
            raise UserError(f"{flag(name)} must be {'zero or more' if name in MAY_BE_ZERO else 'more than zero'}.")
    return options(typed=set(values), **values)


def flag(name: str, value: Any = None) -> str:
    """A setting as it is typed: --epochs, --epochs 80, --small-vocab or --no-mapper."""
    word = ("--no-" if value is False else "--") + name.replace("_", "-")
    return word if value is None or isinstance(value, bool) else f"{word} {value}"


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    return "; ".join(f"{key} was {old[key]!r}, now {new[key]!r}" for key in new if old.get(key, new[key]) != new[key])


def say(message: str) -> None:
    if LEADER:
        tqdm.write(message, file=sys.stderr)


def progress(items: Iterable | None, label: str, **options: Any) -> tqdm:
    """A bar with an ETA. In a log file it is drawn twice a minute."""
    pace = {} if sys.stderr.isatty() else {"mininterval": 30, "maxinterval": 60}
    BARS.add(bar := tqdm(items, desc=label, disable=not LEADER, leave=False, **pace | options))
    return bar


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def stop(number: int, frame: FrameType | None = None) -> None:
    raise Stopped(number)


def command(main: Callable[[Argv], None]) -> Callable[..., None]:
    """Turn what a user can cause into one sentence and a non-zero exit. A bug keeps its traceback."""

    @functools.wraps(main)
    def run(argv: Argv = None) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # sentences are UTF-8 whatever the locale
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        before = signal.signal(signal.SIGTERM, stop)
        try:
            SUCCEEDED.clear()
            main(argv)
            SUCCEEDED.set()
        except KeyboardInterrupt as interrupt:
            say("Stopped. Run the same command to go on.")
            sys.exit(128 + (interrupt.args or [signal.SIGINT])[0])
        except BrokenPipeError:  # python data.py --list | head
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        except (UserError, OSError, sqlite3.Error) as error:
            sys.exit(f"error: {first_line(error)}.")
        except RuntimeError as error:
            if re.search("out of memory|can't allocate memory", str(error)):
                stage = os.path.basename(main.__code__.co_filename)
                helps = "--chunk-frames" if stage in ("pretrain.py", "finetune.py") else "--batch-size"
                sys.exit(f"error: the device ran out of memory; run again with a smaller {helps}.")
            if re.search("Connection (closed|reset) by peer|Broken pipe", str(error)):
                sys.exit("error: another rank has stopped, so this one stops too.")
            raise
        finally:
            signal.signal(signal.SIGTERM, before)
            for bar in list(BARS):  # so that an error starts on a clean line
                bar.close()

    return run
