"""The store that describe.py fills: one SQLite file, so each batch is saved whole or not at all.

frames     id, digest, text    one row for each distinct frame; the text is NULL until the MLLM has answered
features   id, vector          the description encoder's float32 feature of that text
clips      name, stamp, ids    for each frame of a clip, the id of its description

Formats 1 and 2 have the same tables. The stamps of format 1 saw only part of a clip, so such a clip is known by its
frames' digests. In format 3 the setting frame_size may be "within N" as well as a number.
"""

import hashlib, json, sqlite3, zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
import numpy as np
from PIL import Image
from support.authors import AuthorsDescriptions
from support.cli import UserError, differences, progress
from support.files import connect
from support.video import Clip, read_frames

FORMAT = 3
FILE = "descriptions.sqlite"
TABLES = [
    "settings (json TEXT)",
    "frames (id INTEGER PRIMARY KEY, digest BLOB UNIQUE, text TEXT)",
    "features (id INTEGER UNIQUE, vector BLOB)",
    "clips (name TEXT, stamp INTEGER, ids BLOB, PRIMARY KEY (name, stamp))",
]


def resized(frame: np.ndarray, size: int | str) -> np.ndarray:
    image = Image.fromarray(frame)
    if isinstance(size, int):
        return np.array(image.resize((size, size)))
    image.thumbnail((side := int(size.removeprefix("within ")), side))  # which keeps the shape, and never enlarges
    return np.array(image)


def views(clip: Clip, settings: dict[str, Any]) -> Iterator[tuple[int, list[np.ndarray]]]:
    """What the MLLM is shown of a clip, and from which frame: every Nth on its own, or one video of a few."""
    count, size = settings.get("video_frames"), settings.get("frame_size")
    every_nth = range(0, clip.frames, settings.get("every", 1))
    indices = np.linspace(0, clip.frames - 1, count).round().astype(int).tolist() if count else every_nth
    frames = (resized(x, size) if size else x for x in read_frames(clip, indices))
    return iter([(0, list(frames))]) if count else ((t, [frame]) for t, frame in zip(indices, frames, strict=True))


def nearest(ids: Sequence[int], clip: Clip, every: int) -> np.ndarray:
    """For each frame, the id of the view that is nearest to it."""
    return np.array(ids, "<i4")[np.minimum((np.arange(clip.frames) + (every - 1) // 2) // every, len(ids) - 1)]


def digest(frames: list[np.ndarray]) -> bytes:
    shapes = repr([frame.shape for frame in frames]).encode()
    return hashlib.sha256(shapes + b"".join(frame.tobytes() for frame in frames)).digest()[:16]


def listed_ids(db: sqlite3.Connection, clip: Clip) -> np.ndarray | None:
    """A clip's row, unless the clip has changed."""
    query = "SELECT stamp, ids FROM clips WHERE name = ? AND length(ids) = ?"
    rows, stamp = dict(db.execute(query, (clip.name, 4 * clip.frames))), clip.stamp
    if rows and stamp not in rows and clip.path.is_file() and not clip.span:
        with clip.path.open("rb") as file:  # a video keeps its format 1 stamp, as another FFmpeg may give other digests
            file.seek((size := clip.path.stat().st_size) // 2)
            stamp = zlib.crc32(size.to_bytes(8) + file.read(4096))
    return np.frombuffer(rows[stamp], "<i4") if stamp in rows else None


def stored_settings(db: sqlite3.Connection, path: Path) -> dict[str, Any]:
    """The settings that the stored texts were made with. There are none if there are no texts."""
    if (version := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
        raise UserError(f"{path} has format {version}, and this release reads up to {FORMAT}; update mmslt.")
    has_texts = version and db.execute("SELECT 1 FROM frames WHERE text IS NOT NULL LIMIT 1").fetchone()
    return json.loads(db.execute("SELECT json FROM settings").fetchone()[0]) if has_texts else {}


def select(db: sqlite3.Connection, table: str, column: str, ids: Any) -> list[Any]:
    """The value for each id, or None. It is one statement, so it takes the file's lock once."""
    query = f"SELECT {table}.{column} FROM json_each(?) LEFT JOIN {table} ON {table}.id = value ORDER BY key"
    return [value for (value,) in db.execute(query, (json.dumps(list(map(int, ids))),))]


class Store:
    """The reading side. It connects anew for each clip, so loader workers share nothing."""

    def __init__(self, folder: Path) -> None:
        self.path = next((path for path in (folder / FILE, folder / "descriptions" / FILE) if path.is_file()), folder)
        self.ids: dict[int, np.ndarray] = {}  # by stamp, of the clips that were checked
        with connect(self.path if self.path.is_file() else Path(":memory:")) as db:
            self.settings = stored_settings(db, self.path)
        if not self.settings:
            raise UserError(f"{folder} holds no descriptions; run describe.py, or give --descriptions-from.")

    def check(self, clips: Sequence[Clip]) -> None:
        with connect(self.path) as db:
            for clip in progress(clips, "finding descriptions, which describe.py would speed up", unit="clip", delay=5):
                if (ids := listed_ids(db, clip)) is None:
                    query = "SELECT coalesce(max(id), -1) FROM frames WHERE digest = ?"
                    found = [db.execute(query, (digest(x),)).fetchone()[0] for _, x in views(clip, self.settings)]
                    ids = nearest(found, clip, self.settings.get("every", 1))
                if None in select(db, "features", "id", ids):
                    if min(ids) < 0 and db.execute("SELECT 1 FROM clips WHERE name = ?", (clip.name,)).fetchone():
                        raise UserError(f"{clip.name} has changed since it was described; run describe.py again.")
                    raise UserError(f"{self.path.parent} has no descriptions for {clip.name}; run describe.py again.")
                self.ids[clip.stamp] = ids

    def features(self, clip: Clip) -> np.ndarray:
        """(T, C̄)"""
        with connect(self.path) as db:
            return np.stack([np.frombuffer(x, "<f4") for x in select(db, "features", "vector", self.ids[clip.stamp])])

    def texts(self, clip: Clip) -> list[str]:
        with connect(self.path) as db:
            return select(db, "frames", "text", self.ids[clip.stamp])


Descriptions = Store | AuthorsDescriptions


def find_descriptions(place: str | Path) -> Descriptions:
    folder = Path(place).parent if Path(place).is_file() else Path(place)
    return AuthorsDescriptions(folder) if any(folder.glob(AuthorsDescriptions.FILES)) else Store(folder)


def open_descriptions(args: Any, clips: Sequence[Clip]) -> Descriptions:
    """The run's own descriptions, or those of --descriptions-from, once it is sure that they fit these clips."""
    found = find_descriptions(args.descriptions_from or Path(args.out, "descriptions"))
    found.check(clips)
    return found


class Writer:
    """The writing side, for the one process that holds the folder's lock."""

    def __init__(self, db: sqlite3.Connection, path: Path, settings: dict[str, Any], copy_of: Path | None) -> None:
        self.db, self.settings, old = db, settings, stored_settings(db, path)
        self.in_flight: set[int] = set()
        if old and not db.execute("SELECT 1 FROM features LIMIT 1").fetchone():  # the encoder can still change
            old |= {key: settings[key] for key in ("encoder", "pooling")}
        if changed := differences(old, settings):
            keep = f", with --texts-from {path.parent} to keep the texts" * changed.startswith(("encoder", "pooling"))
            raise UserError(f"{path.parent} was made with other settings ({changed}); choose another --out{keep}.")
        db.execute("ATTACH ? AS source", (str(copy_of if copy_of and not old else ""),))
        db.execute("BEGIN")
        for table in () if old else TABLES:
            db.execute(f"DROP TABLE IF EXISTS main.{table.split()[0]}")
            db.execute(f"CREATE TABLE main.{table}")
        for table in ("frames", "clips") if copy_of and not old else ():
            db.execute(f"INSERT INTO main.{table} SELECT * FROM source.{table}")
        db.execute(f"PRAGMA main.user_version = {FORMAT}")
        db.execute("REPLACE INTO main.settings (rowid, json) VALUES (1, ?)", (json.dumps(settings),))
        db.commit()

    def forget_blank_texts(self) -> None:
        self.db.execute("DELETE FROM features WHERE id IN (SELECT id FROM frames WHERE text = '')")
        self.db.execute("UPDATE frames SET text = NULL WHERE text = ''")

    def has_texts(self, clip: Clip) -> bool:
        if (ids := listed_ids(self.db, clip)) is not None:
            self.add_clip(clip, ids)  # under today's stamp
        return ids is not None and None not in select(self.db, "frames", "text", ids)

    def claim(self, key: bytes) -> tuple[int, bool]:
        """The id that a digest has wherever it occurs, and whether it falls to the caller to give it a text."""
        self.db.execute("INSERT OR IGNORE INTO frames (digest) VALUES (?)", (key,))
        i, lacks_text = self.db.execute("SELECT id, text IS NULL FROM frames WHERE digest = ?", (key,)).fetchone()
        if is_new := lacks_text and i not in self.in_flight:
            self.in_flight.add(i)
        return i, is_new

    def add_clip(self, clip: Clip, ids: np.ndarray) -> None:
        self.db.execute("DELETE FROM clips WHERE name = ? AND stamp BETWEEN 0 AND 0xffffffff", (clip.name,))  # format 1
        self.db.execute("REPLACE INTO clips VALUES (?, ?, ?)", (clip.name, clip.stamp, ids.astype("<i4").tobytes()))

    def add_texts(self, texts: dict[int, str]) -> None:
        self.db.executemany("UPDATE frames SET text = ?2 WHERE id = ?1", texts.items())
        self.db.commit()
        self.in_flight -= texts.keys()

    def without_features(self) -> list[int]:
        self.db.commit()
        query = "SELECT id FROM frames WHERE text IS NOT NULL EXCEPT SELECT id FROM features ORDER BY id"
        return [i for (i,) in self.db.execute(query)]

    def add_features(self, ids: list[int], vectors: np.ndarray) -> None:
        rows = [(i, vector.astype("<f4").tobytes()) for i, vector in zip(ids, vectors, strict=True)]
        self.db.executemany("INSERT INTO features VALUES (?, ?)", rows)
        self.db.commit()
