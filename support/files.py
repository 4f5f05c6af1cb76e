"""Files that survive a crash: whole writes, and one writer at a time."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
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


@contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Hold a folder against other jobs. SQLite's lock ends with the process, and loader workers do not inherit it."""
    folder.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(folder / ".lock", timeout=1)) as holder:
        try:
            holder.execute("PRAGMA journal_mode = OFF")
            holder.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if "locked" not in str(error):
                raise
            raise UserError(f"another job is writing {folder}; wait for it, or choose another --out.") from None
        yield


def read_log(folder: Path) -> list[dict[str, Any]]:
    path = folder / "log.jsonl"
    return [json.loads(line) for line in read_text(path).splitlines()] if path.exists() else []
