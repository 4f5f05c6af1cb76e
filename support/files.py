"""Files that survive a crash: whole writes, and one writer at a time."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from support.errors import UserError

MAX_TEXT_BYTES = 256 * 2**20
LogRow = dict[str, Any]  # a line of a .jsonl file. Its keys include whatever losses a fork logs.


def write(path: Path, content: str | bytes) -> None:
    """Replace a file in one step. Whenever the process dies, the file is all old or all new."""
    if isinstance(content, str):
        content = content.encode()
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        cause = f"cannot write {path}: {error.strerror}"
        raise UserError(f"{cause}; what was saved before is unharmed.") from None


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UserError(f"{path} is over {MAX_TEXT_BYTES >> 20} MB, the limit for a text file.")
        # Excel starts a file with a byte-order mark, so joined files have it on later lines too.
        return path.read_text(encoding="utf-8-sig").replace("\n\ufeff", "\n")
    except UnicodeDecodeError:
        advice = 'save it as UTF-8 (in Excel, "CSV UTF-8")'
        raise UserError(f"{path} is not UTF-8 text; {advice}.") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None


def read_log(folder: Path, name: str = "log.jsonl") -> list[LogRow]:
    """The rows of a log, if it exists, without a last row that a crash cut short."""
    path = folder / name
    if not path.exists():
        return []
    lines = read_text(path).splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}\n")]


@contextmanager
def connect(path: Path, timeout: float = 120) -> Iterator[sqlite3.Connection]:
    """Open an SQLite file. Its errors become ones that the user can act on."""
    try:
        with closing(sqlite3.connect(path, timeout=timeout, check_same_thread=False)) as db:
            yield db
    except sqlite3.Error as error:
        if "locked" in str(error):
            advice = "wait for it, or choose another --out"
            raise UserError(f"another job is writing {path.parent}; {advice}.") from None
        raise UserError(f"cannot use {path}: {error}.") from None


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Hold a folder against other jobs.

    The lock is SQLite's, because it ends with the process and loader workers do not inherit it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with connect(folder / ".lock", timeout=1) as holder:
        holder.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        yield
