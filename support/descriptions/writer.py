"""The writing side of the store, for the one process that holds its folder's lock."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from support.console import progress
from support.descriptions import store
from support.descriptions.authors import AuthorsDescriptions
from support.descriptions.jobs import Description, Job, Recipe, digest, nearest_ids, views
from support.errors import UserError
from support.options import changed_names, describe_change
from support.projection import Pace
from support.reading.clips import Clip

TABLES = {
    "settings": "json TEXT",
    "frames": "id INTEGER PRIMARY KEY, digest BLOB UNIQUE, text TEXT",
    "features": "id INTEGER UNIQUE, vector BLOB",
    "clips": "name TEXT, stamp INTEGER, ids BLOB, PRIMARY KEY (name, stamp)",
}
ENCODER_SETTINGS = {"encoder", "pooling"}  # which decide the features, and not the texts


class Writer:
    """Fills in whatever the store lacks for these clips."""

    def __init__(
        self, db: sqlite3.Connection, path: Path, recipe: Recipe, clips: Sequence[Clip]
    ) -> None:
        self.db = db
        self.recipe = recipe
        self.clips = clips
        self.in_flight: set[int] = set()  # the jobs that are handed out, and not yet answered
        self.new_texts = 0
        self.cut_texts = 0
        self.new_features = 0
        self.text_pace = Pace()
        self.feature_pace = Pace()

        earlier = store.stored_settings(db, path)
        if earlier:
            self.check_settings(earlier, path.parent)
        else:
            self.create_tables()
        settings = json.dumps(asdict(recipe))
        db.execute("REPLACE INTO settings (rowid, json) VALUES (1, ?)", [settings])
        db.execute(f"PRAGMA user_version = {store.FORMAT}")
        db.commit()

    def check_settings(self, earlier: dict[str, object], folder: Path) -> None:
        """A store never mixes settings. The encoder can change until it has made a feature."""
        now = asdict(self.recipe)
        names = changed_names(earlier, now)
        if not self.db.execute("SELECT 1 FROM features LIMIT 1").fetchone():
            names = [name for name in names if name not in ENCODER_SETTINGS]
        if not names:
            return

        changes = "; ".join(describe_change(name, earlier[name], now[name]) for name in names)
        advice = "choose another --out"
        if ENCODER_SETTINGS.issuperset(names):
            advice += f", with --texts-from {folder} to keep the texts"
        raise UserError(f"{folder} was made with other settings ({changes}); {advice}.")

    def create_tables(self) -> None:
        self.db.execute("BEGIN")
        for table, columns in TABLES.items():
            self.db.execute(f"DROP TABLE IF EXISTS {table}")
            self.db.execute(f"CREATE TABLE {table} ({columns})")

    def copy_texts(self, source: Path) -> None:
        """Take from another store every text that this one lacks, and its list of clips."""
        self.db.execute("ATTACH ? AS source", [str(source)])
        self.db.execute("""
            INSERT INTO main.frames (digest, text) SELECT digest, text FROM source.frames WHERE true
            ON CONFLICT (digest) DO UPDATE SET text = excluded.text WHERE text IS NULL
        """)

        # The two stores have given one frame different ids.
        query = """
            SELECT theirs.id, ours.id
            FROM source.frames AS theirs JOIN main.frames AS ours USING (digest)
        """
        our_id = dict(self.db.execute(query))
        for name, stamp, blob in self.db.execute("SELECT * FROM source.clips").fetchall():
            ids = [our_id[i] for i in np.frombuffer(blob, store.ID_TYPE).tolist()]
            row = [name, stamp, np.array(ids, store.ID_TYPE).tobytes()]
            self.db.execute("INSERT OR IGNORE INTO main.clips VALUES (?, ?, ?)", row)
        self.db.commit()
        self.db.execute("DETACH source")

    def copy_authors_texts(self, source: AuthorsDescriptions) -> None:
        """Here a row is known by its text, because their frames may not be quite ours."""
        for clip in progress(self.clips, "copying texts", unit="clip"):
            texts = source.texts(clip)
            ids = []
            for text in texts:
                row_id, _ = self.row_for(hashlib.sha256(text.encode()).digest())
                ids.append(row_id)
            self.add_clip(clip, np.array(ids))
            self.set_texts(dict(zip(ids, texts, strict=True)))

    def forget_blank_texts(self) -> None:
        self.db.execute("DELETE FROM features WHERE id IN (SELECT id FROM frames WHERE text = '')")
        self.db.execute("UPDATE frames SET text = NULL WHERE text = ''")

    def frames_without_text(self) -> Iterator[Job]:
        """A job for each such frame, once. It is one stream, so that batches fill across clips."""
        unfinished = [clip for clip in self.clips if not self.has_texts(clip)]
        for clip in progress(unfinished, "describing", unit="clip"):
            view_ids = []
            for n, frames in enumerate(views(clip, self.recipe)):
                row_id, lacks_text = self.row_for(digest(frames))
                view_ids.append(row_id)
                if lacks_text and row_id not in self.in_flight:
                    self.in_flight.add(row_id)
                    yield Job(row_id, frames, f"frame {n * self.recipe.every + 1} of {clip.name}")
            self.add_clip(clip, nearest_ids(view_ids, clip, self.recipe.every))

    def has_texts(self, clip: Clip) -> bool:
        ids = store.listed_ids(self.db, clip)
        if ids is None:
            return False
        self.add_clip(clip, ids)  # it may have been listed under a stamp of format 1
        return None not in store.select(self.db, "frames", "text", ids)

    def row_for(self, key: bytes) -> tuple[int, bool]:
        """The id that a digest has wherever it occurs, and whether its row still lacks a text."""
        self.db.execute("INSERT OR IGNORE INTO frames (digest) VALUES (?)", [key])
        query = "SELECT id, text IS NULL FROM frames WHERE digest = ?"
        return self.db.execute(query, [key]).fetchone()

    def add_clip(self, clip: Clip, ids: np.ndarray) -> None:
        # Delete any row of format 1 for this clip. The stamps of that format have 32 bits.
        query = "DELETE FROM clips WHERE name = ? AND stamp BETWEEN 0 AND 0xffffffff"
        self.db.execute(query, [clip.name])
        row = [clip.name, clip.stamp, ids.astype(store.ID_TYPE).tobytes()]
        self.db.execute("REPLACE INTO clips VALUES (?, ?, ?)", row)

    def add_texts(self, descriptions: dict[int, Description]) -> None:
        """Save the answers to some jobs, by their ids."""
        self.set_texts({row_id: answer.text for row_id, answer in descriptions.items()})
        self.in_flight -= descriptions.keys()
        self.new_texts += len(descriptions)
        self.text_pace.add(len(descriptions))
        self.cut_texts += sum(answer.is_cut for answer in descriptions.values())

    def set_texts(self, texts: dict[int, str]) -> None:
        rows = [(text, row_id) for row_id, text in texts.items()]
        self.db.executemany("UPDATE frames SET text = ? WHERE id = ?", rows)
        self.db.commit()

    def ids_without_features(self) -> list[int]:
        self.db.commit()  # the last clips' rows, which no text may have followed
        query = """
            SELECT id FROM frames WHERE text IS NOT NULL
            EXCEPT SELECT id FROM features ORDER BY id
        """
        return [row_id for (row_id,) in self.db.execute(query)]

    def lacks_features(self) -> bool:
        return bool(self.ids_without_features())

    def texts_without_features(self, batch_size: int) -> Iterator[tuple[list[int], list[str]]]:
        """Batches of them, each with its ids."""
        ids = self.ids_without_features()
        self.feature_pace = Pace()
        for start in progress(range(0, len(ids), batch_size), "embedding", unit="batch"):
            batch = ids[start : start + batch_size]
            yield batch, store.select(self.db, "frames", "text", batch)

    def add_features(self, ids: list[int], vectors: np.ndarray) -> None:
        blobs = [vector.astype(store.FEATURE_TYPE).tobytes() for vector in vectors]
        self.db.executemany("INSERT INTO features VALUES (?, ?)", zip(ids, blobs, strict=True))
        self.db.commit()
        self.new_features += len(ids)
        self.feature_pace.add(len(ids))
