"""What every command shares: flags from a dataclass, messages, and errors as one sentence."""

import argparse, dataclasses, functools, io, math, operator, os, re, signal, sys, threading, weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin
from tqdm import tqdm

Workers = Annotated[int | None, "loader processes a rank (default: the spare cores beside a GPU)", ">= 0"]
LEADER = os.environ.get("RANK", "0") == "0"  # the one process that speaks and writes
FINISHED = threading.Event()  # set once a command has run to its end
BARS: weakref.WeakSet[tqdm] = weakref.WeakSet()
BOUNDS = {">": (operator.gt, "more than"), ">=": (operator.ge, "at least"), "<": (operator.lt, "less than")}


class UserError(Exception):
    """A problem that the user can put right. It is shown as one sentence, without a traceback."""


@dataclasses.dataclass
class Flags:
    """Subclasses declare a flag as `name: Annotated[type, "help"] = default`. Bounds such as "> 0" may follow."""

    typed: set[str] = dataclasses.field(default_factory=set)  # the flags that were on the command line


@dataclasses.dataclass
class SearchOptions(Flags):
    max_new_tokens: Annotated[int, "the longest translation", "> 0"] = 150
    beams: Annotated[int, "of the search", "> 0"] = 8


@dataclasses.dataclass
class TranslationOptions(SearchOptions):
    checkpoint: Annotated[str | None, "ours or the authors' (default: OUT/finetune/best.safetensors)"] = None
    lm: Annotated[str | None, "the language model, if it has moved or the checkpoint is the authors'"] = None
    batch_size: Annotated[int, "clips decoded together on a rank", "> 0"] = 32
    workers: Workers = None


def parse(options: type[Flags], argv: Sequence[str] | None, doc: str | None) -> Any:
    parser = argparse.ArgumentParser(description=doc, argument_default=argparse.SUPPRESS, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    words = list(sys.argv[1:] if argv is None else argv)
    for option in dataclasses.fields(options):
        if get_origin(option.type) is not Annotated:
            continue
        (kind, text, *bounds), name, default = get_args(option.type), option.name, option.default
        if isinstance(default, str | int | float):
            text += f" (default: {default})"
        if kind is bool:
            parser.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=text)
        elif get_origin(kind) is Literal:
            parser.add_argument(flag(name), choices=get_args(kind), help=text)
        elif get_origin(kind) is list:
            parser.add_argument(name, nargs="*", type=lambda word: word.lstrip("\0"), help=text)
            # Many How2Sign files begin with a dash. A NUL hides it from argparse, and no real argument can hold one.
            words = [f"\0{word}" if word.startswith("-") and os.path.exists(word) else word for word in words]
        else:
            kind = (get_args(kind) or [kind])[0]  # int, of int | None
            parser.add_argument(flag(name), type=functools.partial(convert, name, kind, bounds), help=text)
    values = vars(parser.parse_intermixed_args(words))
    return options(typed=set(values), **values)


def convert(name: str, kind: type, bounds: list[str], word: str) -> Any:
    try:
        value = kind(word.lstrip("\0"))
    except ValueError:
        raise UserError(f"{flag(name)} takes a {'whole ' * (kind is int)}number, not {word!r}.") from None
    for sign, limit in map(str.split, bounds):
        if not BOUNDS[sign][0](value, float(limit)):
            raise UserError(f"{flag(name)} must be {BOUNDS[sign][1]} {'zero' if limit == '0' else limit}.")
    if kind is float and not math.isfinite(value):
        raise UserError(f"{flag(name)} must be a finite number.")
    return value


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


def out_of_memory(error: BaseException | None) -> bool:
    """On a GPU, or on a CPU."""
    return isinstance(error, RuntimeError) and bool(re.search("(?i)out ?of ?memory|t allocate memory", repr(error)))


def stop(number: int, frame: object = None) -> None:
    raise KeyboardInterrupt(number)


def command(main: Callable[[Any], None]) -> Callable[..., None]:
    """Call main(args) with the flags that its annotation declares."""
    # What a user can cause becomes one sentence and a non-zero exit. A bug keeps its traceback.

    @functools.wraps(main)
    def run(argv: Sequence[str] | None = None) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # sentences are UTF-8 whatever the locale
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        before = signal.signal(signal.SIGTERM, stop)
        try:
            FINISHED.clear()
            main(parse(main.__annotations__["args"], argv, main.__globals__["__doc__"]))
            FINISHED.set()
        except KeyboardInterrupt as interrupt:
            say("Stopped. Run the same command to go on.")
            sys.exit(128 + (interrupt.args or [signal.SIGINT])[0])
        except BrokenPipeError:  # python data.py --list | head
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        except (UserError, OSError) as error:
            sys.exit(f"error: {first_line(error)}.")
        except RuntimeError as error:
            if out_of_memory(error):
                sys.exit("error: the device ran out of memory; free some, or take a smaller model.")
            if re.search("Connection (closed|reset) by peer|Broken pipe", str(error)):
                sys.exit("error: another rank has stopped, so this one stops too.")
            raise
        finally:
            signal.signal(signal.SIGTERM, before)
            for bar in list(BARS):  # so that an error starts on a clean line
                bar.close()

    return run
