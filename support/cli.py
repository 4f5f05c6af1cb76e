"""What every command shares: flags parsed by tyro, and errors shown as one sentence."""

import functools
import io
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from itertools import pairwise

import tyro

from support.console import LEADER, close_bars, say
from support.errors import UserError, first_line, is_out_of_memory

FINISHED = threading.Event()  # set once a command has run to its end
# Of a repeated flag, the last counts. With these, a user would expect both files to count.
ONLY_ONCE = ("--hyp", "--ref", "--compare")
TYRO_CONFIG = (
    tyro.conf.DisallowNone,  # "None" is a word like any other
    tyro.conf.HelptextFromCommentsOff,  # a flag's help is its docstring
)


def parse[Options](options: type[Options], argv: Sequence[str], doc: str | None) -> Options:
    """The command line as an instance of a dataclass, whose fields are the flags."""
    check_no_value_is_lost(argv)
    return tyro.cli(options, args=argv, description=doc, config=TYRO_CONFIG, console_outputs=LEADER)


def check_no_value_is_lost(argv: Sequence[str]) -> None:
    names = [word.partition("=")[0] for word in argv]
    for name in ONLY_ONCE:
        if names.count(name) > 1:
            raise UserError(f"{name} takes one file; run the command once for each.")

    # A shell makes "$X" empty if X is not set. Only --columns has a meaning for that.
    pairs = [*pairwise(argv), *(word.split("=", 1) for word in argv if "=" in word)]
    for name, value in pairs:
        if name.startswith("--") and name != "--columns" and not value:
            raise UserError(f"{name} is empty; give it a value, or leave it out.")


def parse_with_paths[Options](
    options: type[Options], argv: Sequence[str], doc: str | None
) -> tuple[Options, list[str]]:
    """The same, and the paths that stand before, between or after the flags."""
    check_no_value_is_lost(argv)
    args, paths = tyro.cli(
        options,
        args=argv,
        description=doc,
        config=TYRO_CONFIG,
        console_outputs=LEADER,
        return_unknown_args=True,
    )
    # Many of How2Sign's files begin with a dash, so such a word is a path if the file is there.
    for path in paths:
        if path.startswith("-") and not os.path.exists(path):
            raise UserError(f"{path} is neither a flag nor a file; --help lists the flags.")
    return args, paths


def typed_flags(argv: Sequence[str]) -> set[str]:
    """The names of the fields that the command line sets, even if only to their defaults."""
    names = set()
    for word in argv:
        if word.startswith("--"):
            name = word.removeprefix("--").partition("=")[0].replace("-", "_")
            names.add(name)
            names.add(name.removeprefix("no_"))  # --no-mapper sets `mapper`
    return names


def interrupt(signal_number: int, frame: object) -> None:
    """Treat SIGTERM as Ctrl-C."""
    raise KeyboardInterrupt(signal_number)


def command(main: Callable[[list[str]], None]) -> Callable[..., None]:
    """Make main(argv) a command, which by default is given the process's own arguments.

    What a user can cause becomes one sentence and a non-zero exit. A bug keeps its traceback.
    """

    @functools.wraps(main)
    def run(argv: Sequence[str] | None = None) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # sentences are UTF-8, whatever the locale
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        earlier_handler = signal.signal(signal.SIGTERM, interrupt)
        FINISHED.clear()
        try:
            main(list(sys.argv[1:] if argv is None else argv))
            FINISHED.set()
        except KeyboardInterrupt as stop:
            say("Stopped. Run the same command to go on.")
            signal_number = stop.args[0] if stop.args else signal.SIGINT
            sys.exit(128 + signal_number)
        except BrokenPipeError:
            # As in `python data.py --list | head`. Python would fail again, flushing at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        except (UserError, OSError) as error:
            sys.exit(f"error: {first_line(error)}.")
        except RuntimeError as error:
            if is_out_of_memory(error):
                sys.exit("error: the device ran out of memory; free some, or take a smaller model.")
            if re.search("Connection (closed|reset) by peer|Broken pipe", str(error)):
                sys.exit("error: another rank has stopped, so this one stops too.")
            raise
        finally:
            signal.signal(signal.SIGTERM, earlier_handler)
            close_bars()

    return run
