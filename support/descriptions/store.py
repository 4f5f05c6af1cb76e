"""The store that describe.py fills. It is one SQLite file, so a batch is saved whole or not at all.

    frames     id, digest, text    a row for each distinct frame. The text is NULL until it is made.
    features   id, vector          the description encoder's float32 feature of that text
    clips      name, stamp, ids    for each frame of a clip, the id of its description

All formats have the same tables. The stamps of format 1 saw only part of a clip, so such a clip is
known by its frames' digests. From format 3 on, the setting frame_size may be "within N". Format 4
adds the settings aspect and fit.
"""

import json
import sqlite3
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from support.console import progress
from support.descriptions.jobs import Recipe, digest, nearest_ids, views
from support.errors import UserError
from support.files import connect
from support.reading.clips import Clip

FORMAT = 4
FILE = "descriptions.sqlite"
ID_TYPE = np.dtype("<i4")
FEATURE_TYPE = np.dtype("<f4")
NOT_FITTED = {"aspect": None, "fit": "none"}  # as all frames were before format 4


class NoDescriptions(UserError):
    """The folder has no store, or one without a text."""


class Store:
    """The reading side. It connects anew for each clip, so loader workers share nothing."""

    def __init__(self, folder: Path) -> None:
        """`folder` holds the file, or is the folder of a run."""
        self.path = folder / FILE
        if not self.path.is_file():
            self.path = folder / "descriptions" / FILE

        self.settings: dict[str, Any] = {}
        if self.path.is_file():
            with connect(self.path) as db:
                self.settings = stored_settings(db, self.path)
        if not self.settings:
            advice = "run describe.py, or give --descriptions-from"
            raise NoDescriptions(f"{folder} holds no descriptions; {advice}.")

        self.ids: dict[int, np.ndarray] = {}  # of the clips that were checked, by their stamps

    def check(self, clips: Sequence[Clip]) -> None:
        """Find each clip's descriptions, or refuse it. Only then can they be read."""
        label = "finding descriptions, which describe.py would speed up"
        with connect(self.path) as db:
            for clip in progress(clips, label, unit="clip", delay=5):
                ids = listed_ids(db, clip)
                if ids is None:
                    ids = self.find_by_pixels(db, clip)
                if None in select(db, "features", "id", ids):
                    raise self.missing(db, clip, ids)
                self.ids[clip.stamp] = ids

    def find_by_pixels(self, db: sqlite3.Connection, clip: Clip) -> np.ndarray:
        """The ids of a clip that is not listed, such as a renamed one. -1 is an unknown frame."""
        recipe = Recipe.from_settings(self.settings)
        view_ids = []
        for frames in views(clip, recipe):
            row = db.execute("SELECT id FROM frames WHERE digest = ?", [digest(frames)]).fetchone()
            view_ids.append(row[0] if row else -1)
        return nearest_ids(view_ids, clip, recipe.every)

    def missing(self, db: sqlite3.Connection, clip: Clip, ids: np.ndarray) -> UserError:
        was_listed = db.execute("SELECT 1 FROM clips WHERE name = ?", [clip.name]).fetchone()
        cause = f"{self.path.parent} has no descriptions for {clip.name}"
        if was_listed and -1 in ids:
            cause = f"{clip.name} has changed since it was described"
        return UserError(f"{cause}; run describe.py again.")

    def count(self) -> int:
        """Of its descriptions."""
        with connect(self.path) as db:
            [count] = db.execute("SELECT count(text) FROM frames").fetchone()
        return count

    def features(self, clip: Clip) -> np.ndarray:
        """(T, C̄)"""
        with connect(self.path) as db:
            vectors = select(db, "features", "vector", self.ids[clip.stamp])
        return np.stack([np.frombuffer(vector, FEATURE_TYPE) for vector in vectors])

    def texts(self, clip: Clip) -> list[str]:
        with connect(self.path) as db:
            return select(db, "frames", "text", self.ids[clip.stamp])


def stored_settings(db: sqlite3.Connection, path: Path) -> dict[str, Any]:
    """The settings that the stored texts were made with. Without a text, there are none."""
    [version] = db.execute("PRAGMA user_version").fetchone()
    if version > FORMAT:
        cause = f"{path} has format {version}, and this release reads up to {FORMAT}"
        raise UserError(f"{cause}; update mmslt.")
    if version == 0:  # a new file
        return {}
    if not db.execute("SELECT 1 FROM frames WHERE text IS NOT NULL LIMIT 1").fetchone():
        return {}
    [text] = db.execute("SELECT json FROM settings").fetchone()
    return NOT_FITTED | json.loads(text)


def listed_ids(db: sqlite3.Connection, clip: Clip) -> np.ndarray | None:
    """The ids in a clip's row, unless it has none or has changed since."""
    query = "SELECT stamp, ids FROM clips WHERE name = ? AND length(ids) = ?"
    rows = dict(db.execute(query, [clip.name, ID_TYPE.itemsize * clip.frames]))

    stamp = clip.stamp
    if rows and stamp not in rows and clip.path.is_file() and not clip.span:
        # A video is still known by its stamp of format 1: another FFmpeg may give other digests.
        stamp = format_1_stamp(clip.path)
    if stamp not in rows:
        return None
    return np.frombuffer(rows[stamp], ID_TYPE)


def format_1_stamp(video: Path) -> int:
    size = video.stat().st_size
    with video.open("rb") as file:
        file.seek(size // 2)
        return zlib.crc32(size.to_bytes(8) + file.read(4096))


def select(db: sqlite3.Connection, table: str, column: str, ids: Iterable[int]) -> list[Any]:
    """The column's value for each id, or None. One statement takes the file's lock only once."""
    query = f"""
        SELECT {table}.{column} FROM json_each(?) AS wanted
        LEFT JOIN {table} ON {table}.id = wanted.value ORDER BY wanted.key
    """
    wanted = json.dumps([int(i) for i in ids])
    return [value for (value,) in db.execute(query, [wanted])]
