"""The store that describe.py fills: one SQLite file, so each batch is saved whole or not at all.

frames     id, digest, text    one row for each distinct frame; the text is NULL until the MLLM has answered
features   id, vector          the description encoder's float32 feature of that text
clips      name, stamp, ids    for each frame of a clip, the id of its description
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from support.authors import AuthorsDescriptions
from support.cli import UserError, differences
from support.datasets import Clip
from support.files import lock

FORMAT = 1
FILE = "descriptions.sqlite"
TABLES = [
    "settings (json TEXT)",
    "frames (id INTEGER PRIMARY KEY, digest BLOB UNIQUE, text TEXT)",
    "features (id INTEGER UNIQUE, vector BLOB)",
    "clips (name TEXT, stamp INTEGER, ids BLOB, PRIMARY KEY (name, stamp))",
]


class Descriptions(Protocol):
    """What training and evaluation ask of our store and of the authors' files."""

    settings: dict[str, Any]

    def check(self, clips: Sequence[Clip]) -> None: ...
    def features(self, clip: Clip) -> np.ndarray: ...  # (T, C̄)
    def texts(self, clip: Clip) -> list[str]: ...


def open_descriptions(out: str, elsewhere: str | None, clips: Sequence[Clip]) -> Descriptions:
    """The run's own descriptions, or those in `elsewhere`, once it is sure that they fit these clips."""
    folder = Path(elsewhere) if elsewhere else Path(out, "descriptions")
    folder = folder.parent if folder.is_file() else folder
    found = AuthorsDescriptions(folder) if AuthorsDescriptions.files_in(folder) else Store(folder)
    found.check(clips)
    return found


@contextmanager
def connect(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(path, timeout=120)) as db:
            yield db
    except sqlite3.Error as error:
        raise UserError(f"cannot use {path}: {error}.") from None


def frame_ids(db: sqlite3.Connection, clip: Clip) -> np.ndarray | None:
    row = db.execute("SELECT ids FROM clips WHERE name = ? AND stamp = ?", (clip.name, clip.stamp)).fetchone()
    return np.frombuffer(row[0], "<i4") if row and len(row[0]) == 4 * clip.frames else None


def members(db: sqlite3.Connection, query: str) -> np.ndarray:
    """For each id, whether the query lists it: a byte a frame, however long the texts."""
    found = np.zeros(1 + (db.execute("SELECT max(id) FROM frames").fetchone()[0] or 0), bool)
    found[np.fromiter((row[0] for row in db.execute(query)), np.int64)] = True
    return found


class Store:
    """The reading side. It connects anew for each clip, so loader workers share nothing."""

    def __init__(self, folder: Path) -> None:
        self.path = next((path for path in (folder / FILE, folder / "descriptions" / FILE) if path.is_file()), folder)
        if self.path == folder or not (settings := self.stored_settings(self.path)):
            raise UserError(f"there are no descriptions in {folder}; run describe.py first.")
        self.settings = settings

    @staticmethod
    def stored_settings(path: Path) -> dict[str, Any] | None:
        """The settings that the stored texts were made with, or None if there are no texts."""
        with connect(path) as db:
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT:
                raise UserError(f"{path} has format {version}, and this release reads up to {FORMAT}; update mmslt.")
            if not version or not db.execute("SELECT 1 FROM frames WHERE text IS NOT NULL LIMIT 1").fetchone():
                return None
            return json.loads(db.execute("SELECT json FROM settings").fetchone()[0])

    @cached_property
    def embedded(self) -> np.ndarray:
        with connect(self.path) as db:
            return members(db, "SELECT id FROM features")

    def check(self, clips: Sequence[Clip]) -> None:
        with connect(self.path) as db:
            for clip in clips:
                ids = frame_ids(db, clip)
                if ids is None and db.execute("SELECT 1 FROM clips WHERE name = ?", (clip.name,)).fetchone():
                    raise UserError(f"{clip.name} has changed since it was described; run describe.py again.")
                if ids is None or ids.max() >= len(self.embedded) or not self.embedded[ids].all():
                    raise UserError(f"{self.path.parent} has no descriptions for {clip.name}; run describe.py again.")

    def column(self, clip: Clip, query: str) -> list[Any]:
        with connect(self.path) as db:
            ids = frame_ids(db, clip)
            assert ids is not None, "check() comes first"
            values = {i: db.execute(query, (i,)).fetchone()[0] for i in set(ids.tolist())}
        return [values[i] for i in ids.tolist()]

    def features(self, clip: Clip) -> np.ndarray:
        return np.stack(
            [np.frombuffer(v, "<f4") for v in self.column(clip, "SELECT vector FROM features WHERE id = ?")]
        )

    def texts(self, clip: Clip) -> list[str]:
        return self.column(clip, "SELECT text FROM frames WHERE id = ?")


class Writer:
    """The writing side, for the one process that holds the folder's lock."""

    def __init__(self, db: sqlite3.Connection, path: Path, settings: dict[str, Any], texts_from: Store | None) -> None:
        self.db = db
        self.in_flight: set[int] = set()
        if old := Store.stored_settings(path):
            if not db.execute("SELECT 1 FROM features LIMIT 1").fetchone():  # the encoder can still change
                old |= {key: settings[key] for key in ("encoder", "pooling")}
            if changed := differences(old, settings):
                raise UserError(
                    f"{path.parent} was made with other settings ({changed}); choose another --out, "
                    "with --texts-from to keep the texts."
                )
            db.execute("UPDATE settings SET json = ?", (json.dumps(settings),))
        else:
            if texts_from:
                db.execute("ATTACH ? AS source", (str(texts_from.path),))
            db.execute("BEGIN")
            for table in TABLES:
                db.execute(f"DROP TABLE IF EXISTS main.{table.split()[0]}")
                db.execute(f"CREATE TABLE main.{table}")
            db.execute(f"PRAGMA main.user_version = {FORMAT}")
            db.execute("INSERT INTO main.settings VALUES (?)", (json.dumps(settings),))
            for table in ("frames", "clips") if texts_from else ():
                db.execute(f"INSERT INTO main.{table} SELECT * FROM source.{table}")
        db.commit()
        self.described = members(db, "SELECT id FROM frames WHERE text IS NOT NULL")

    def has_texts(self, clip: Clip) -> bool:
        ids = frame_ids(self.db, clip)
        return ids is not None and ids.max() < len(self.described) and bool(self.described[ids].all())

    def claim(self, frames: list[np.ndarray]) -> tuple[int, bool]:
        """The id that these pixels have wherever they occur, and whether it falls to the caller to describe them."""
        digest = hashlib.sha256(repr([frame.shape for frame in frames]).encode())
        for frame in frames:
            digest.update(np.ascontiguousarray(frame).data)
        key = (digest.digest()[:16],)
        self.db.execute("INSERT OR IGNORE INTO frames (digest) VALUES (?)", key)
        i, lacks_text = self.db.execute("SELECT id, text IS NULL FROM frames WHERE digest = ?", key).fetchone()
        if is_new := lacks_text and i not in self.in_flight:
            self.in_flight.add(i)
        return i, is_new

    def add_clip(self, clip: Clip, ids: list[int]) -> None:
        self.db.execute("REPLACE INTO clips VALUES (?, ?, ?)", (clip.name, clip.stamp, np.array(ids, "<i4").tobytes()))

    def add_texts(self, texts: Sequence[tuple[int, str]]) -> None:
        self.db.executemany("UPDATE frames SET text = ? WHERE id = ?", [(text, i) for i, text in texts])
        self.db.commit()
        self.in_flight -= {i for i, _ in texts}

    def without_features(self) -> list[int]:
        self.db.commit()
        described = members(self.db, "SELECT id FROM frames WHERE text IS NOT NULL")
        return np.flatnonzero(described & ~members(self.db, "SELECT id FROM features")).tolist()

    def texts(self, ids: list[int]) -> list[str]:
        return [self.db.execute("SELECT text FROM frames WHERE id = ?", (i,)).fetchone()[0] for i in ids]

    def add_features(self, ids: list[int], vectors: np.ndarray) -> None:
        rows = [(i, vector.astype("<f4").tobytes()) for i, vector in zip(ids, vectors, strict=True)]
        self.db.executemany("INSERT INTO features VALUES (?, ?)", rows)
        self.db.commit()


@contextmanager
def writing(folder: Path, settings: dict[str, Any], texts_from: Store | None = None) -> Iterator[Writer]:
    with lock(folder), connect(folder / FILE) as db:
        yield Writer(db, folder / FILE, settings, texts_from)
