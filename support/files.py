"""Files that survive a crash: whole writes, one writer at a time, and a cache of what was read."""

import contextlib, hashlib, json, os, re, sqlite3, time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from support.cli import UserError

MAX_TEXT_BYTES = 256 * 2**20


def write(path: Path, content: str | bytes) -> None:
    """Replace a file in one step: whenever the process dies, `path` holds all of the old content or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise UserError(f"cannot write {path}: {error.strerror}; what was saved before is unharmed.") from None


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UserError(f"{path} is over {MAX_TEXT_BYTES >> 20} MB, the limit for a text file.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text; save it as UTF-8 (in Excel, "CSV UTF-8").') from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None


@contextlib.contextmanager
def connect(path: Path, timeout: float = 120) -> Iterator[sqlite3.Connection]:
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=timeout, check_same_thread=False)) as db:
            yield db
    except sqlite3.Error as error:
        if "locked" in str(error):
            raise UserError(f"another job is writing {path.parent}; wait for it, or choose another --out.") from None
        raise UserError(f"cannot use {path}: {error}.") from None


@contextlib.contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Hold a folder against other jobs. SQLite's lock ends with the process, and loader workers do not inherit it."""
    folder.mkdir(parents=True, exist_ok=True)
    with connect(folder / ".lock", timeout=1) as holder:
        holder.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        yield


def read_log(folder: Path, name: str = "log.jsonl") -> list[dict[str, Any]]:
    """Its rows, without one that a crash cut short."""
    text = read_text(folder / name) if (folder / name).exists() else ""
    return [json.loads(line) for line in re.findall(r"(?m)^{.*}\n", text)]


def cached(cache: dict | None, paths: Sequence[Any], question: object, work: Callable[[], bytes]) -> bytes:
    """What `work` finds in these files, remembered for as long as the file system says that they are untouched."""
    stats = [(stat.st_ctime_ns, stat.st_mtime_ns, stat.st_ino, stat.st_size) for stat in map(os.stat, paths)]
    if cache is None or time.time_ns() - max(stats)[0] < 2e9:  # another edit in the same clock tick would not show
        return work()
    key = hashlib.sha256(repr((question, stats)).encode()).digest()
    return cache.get(key) or cache.setdefault(key, work())


@contextlib.contextmanager
def open_cache(folder: Path) -> Iterator[dict]:
    folder.mkdir(parents=True, exist_ok=True)
    with connect(folder / ".cache") as db:
        db.execute("CREATE TABLE IF NOT EXISTS known (key BLOB PRIMARY KEY, value BLOB)")
        old = len(cache := dict(db.execute("SELECT * FROM known")))
        try:
            yield cache
        finally:
            db.executemany("INSERT OR IGNORE INTO known VALUES (?, ?)", list(cache.items())[old:])
            db.commit()
