"""Data sets as they are distributed: recognise the layout, list the clips, and say what is wrong with them."""

import gzip
import io
import os
import pickle
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from support import video
from support.cli import Flags, UserError, first_line, progress, say
from support.files import MAX_TEXT_BYTES
from support.tables import read_table

SPLITS = ("train", "dev", "test")
SPLIT = "(?P<split>train|dev|val|valid|validation|test)"
# Each layout is known by the name of its annotation files. Where a folder has several, the first here wins.
LAYOUTS = {
    "own tables": rf"{SPLIT}\.[ct]sv",
    "PHOENIX14T": rf"phoenix-2014-t\.{SPLIT}\.corpus\.csv",
    "CSL-Daily": r"(?P<split>split)_1\.txt",
    "How2Sign": rf"how2sign_realigned_{SPLIT}\.csv",
    "GFSLT-VLP labels": rf"labels\.{SPLIT}",
}
LANGUAGES = {"PHOENIX14T": "de", "CSL-Daily": "zh", "How2Sign": "en"}


@dataclass
class DataOptions(Flags):
    data: Annotated[str, "the data set's folder; its layout is recognised"] = "data"
    frames: Annotated[str | None, "the folder that holds the clips, if they are not under --data"] = None
    lang: Annotated[str | None, "language of the sentences: de, zh, en, ...; known for the named data sets"] = None
    skip_bad_clips: Annotated[bool, "leave out, and name, clips that are missing or have no sentence"] = False
    out: Annotated[str, "the run's folder"] = "runs/mmslt"


@dataclass
class Clip:
    name: str
    path: Path
    text: str = ""
    split: str = ""
    where: str = ""  # the file and row that list it
    frames: int = 0  # T: what the annotation says, if anything, until `check` counts them
    problem: str = ""

    def check(self) -> None:
        listed, self.frames = self.frames, 0
        try:
            if not self.name:
                raise UserError("the clip's name is empty.")
            self.frames = video.count_frames(self.path)
            if self.frames < listed:
                raise UserError(f"{self.path} has {self.frames} of its {listed} frames.")
            if not self.text:
                raise UserError(f"the sentence for {self.name} is empty.")
        except (UserError, OSError) as error:
            self.problem = f"{self.where}: {first_line(error)}"

    @cached_property
    def stamp(self) -> int:
        return video.stamp(self.path)


def clip_name(cell: str) -> str:
    return str(PurePosixPath(cell.replace("\\", "/"))) if cell else ""


def without_split(name: str) -> str:
    """Other projects write a clip's name as test/NAME."""
    return re.sub(f"^({'|'.join(SPLITS)})/", "", name)


def levels(top: Path, depth: int = 4) -> Iterator[list[Path]]:
    """`top`, then the folders in it, then those in them. Folders of clips, with their many entries, are not entered."""
    level = [top]
    for _ in range(depth + 1):
        yield level
        listings = [(folder, entries(folder)) for folder in level]
        level = [folder / name for folder, names in listings if len(names) < 100 for name in names]
        level = [path for path in level if path.is_dir() and not path.name.startswith((".", "__MACOSX"))]


def entries(folder: Path, most: int | None = 100) -> list[str]:
    if not os.access(folder, os.R_OK):
        return []
    with os.scandir(folder) as listing:
        return sorted(entry.name for entry in islice(listing, most))


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is loaded")


def read_labels(file: Path) -> list[tuple[str, str, str, int]]:
    """GFSLT-VLP's label file: each clip's name, sentence, folder and length."""
    try:
        with gzip.open(file) as stream:
            if len(content := stream.read(MAX_TEXT_BYTES + 1)) > MAX_TEXT_BYTES:
                raise ValueError(f"it unpacks to over {MAX_TEXT_BYTES >> 20} MB")
        labels = PlainUnpickler(io.BytesIO(content)).load()
        rows = []
        for key, label in labels.items():
            paths = label["imgs_path"]
            folder = str(PurePosixPath(paths[0]).parent) if paths else key
            rows.append((key.rpartition("/")[2], str(label["text"]), folder, len(paths)))
        return rows
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"{file} is not a GFSLT-VLP label file: {first_line(error)}.") from None


class Dataset:
    def __init__(self, args: DataOptions) -> None:
        self.args, self.top = args, Path(args.data)
        if not self.top.is_dir():
            raise UserError(f"there is no folder {self.top}; name the data set's folder with --data.")
        self.layout, self.files = self.recognise()
        self.notes: list[str] = []  # oddities of the annotation that stop nothing
        self.skipped: list[Clip] = []

    def recognise(self) -> tuple[str, dict[str, Path]]:
        for level in levels(self.top):
            files = [(folder, name) for folder in level for name in entries(folder, None)]
            for layout, pattern in LAYOUTS.items():
                found: dict[str, Path] = {}
                for folder, name in files:
                    if match := re.fullmatch(pattern, name.lower()):
                        file = folder / name
                        split = "dev" if match["split"].startswith("val") else match["split"]
                        if found.setdefault(split, file) != file:
                            raise UserError(f"both {found[split]} and {file} could be the {split} split; keep one.")
                if found:
                    return layout, dict.fromkeys(SPLITS, found["split"]) if layout == "CSL-Daily" else found
        raise UserError(
            f"{self.top} holds no data set: expected PHOENIX14T, CSL-Daily, How2Sign, GFSLT-VLP labels, "
            "or train.csv, dev.csv and test.csv with the columns video and text."
        )

    @property
    def splits(self) -> list[str]:
        return [split for split in SPLITS if split in self.files]

    @property
    def lang(self) -> str:
        known, typed = LANGUAGES.get(self.layout), self.args.typed
        other_data = "data" in typed and "lang" not in typed  # then a language handed down by a checkpoint yields
        if not (lang := known if known and other_data else self.args.lang or known):
            raise UserError("name the language of the sentences with --lang, for example --lang en.")
        return lang

    def clip_folder(self, usual: Path, samples: list[str]) -> Path:
        """The folder in which the clips' relative paths lead somewhere: the usual one, or another under --data."""
        samples = samples[:: len(samples) // 8 + 1]
        others = chain.from_iterable(levels(Path(self.args.frames or self.top), 5))
        for folder in chain([Path(self.args.frames or usual)], others):
            if any((folder / sample).exists() for sample in samples):
                return folder
        return Path(self.args.frames or usual)

    def rows(self, split: str) -> list[Clip]:
        """A split as its annotation lists it."""
        if split not in self.files:
            raise UserError(f"{self.top} has no {split} split.")
        file = self.files[split]
        rows: list[tuple[str, str, str, str, int]]  # where, name, sentence, relative path, listed length
        if self.layout == "PHOENIX14T":  # its `video` column names a folder 1/ that is not on disk
            usual = file.absolute().parent.parent.parent / "features/fullFrame-210x260px"
            table = read_table(file, "name", "translation")
            rows = [(where, name, text, f"{split}/{name}", 0) for where, (name, text) in table]
        elif self.layout == "How2Sign":
            usual = file.parent / "raw_videos"
            table = read_table(file, "sentence_name", "sentence")
            rows = [(where, name, text, f"{name}.mp4", 0) for where, (name, text) in table]
        elif self.layout == "CSL-Daily":
            usual, rows = file.absolute().parent.parent / "sentence_frames-512x512", self.csl_daily[split]
        elif self.layout == "GFSLT-VLP labels":
            usual, rows = file.parent, [(f"{file.name} entry {i}", *row) for i, row in enumerate(read_labels(file), 1)]
        else:
            return self.own_table(file, split)
        root = self.clip_folder(usual, [row[3] for row in rows])
        return [Clip(name, root / path, " ".join(text.split()), split, where, T) for where, name, text, path, T in rows]

    @cached_property
    def csl_daily(self) -> dict[str, list[tuple[str, str, str, str, int]]]:
        file = self.files["train"]
        table = read_table(file.with_name("video_map.txt"), "name", "char", "length")
        known = {name: (where, "".join(text.split()), length) for where, (name, text, length) in table}
        rows: dict[str, list] = {split: [] for split in SPLITS}
        for where, (name, split) in read_table(file, "name", "split"):
            if split not in rows:
                raise UserError(f"{where}: {split!r} is not train, dev or test.")
            if name in known:
                _, text, length = known[name]
                rows[split].append((where, name, text, name, int(length) if length.isdecimal() else 0))
            else:
                self.notes.append(f"{where}: {name} ({split}) has no sentence in video_map.txt, and is left out")
        for name in sorted(set(known) - {row[1] for split in SPLITS for row in rows[split]}):
            self.notes.append(f"{known[name][0]}: {name} is in no split, and is left out")
        return rows

    def own_table(self, file: Path, split: str) -> list[Clip]:
        root, clips = Path(self.args.frames or file.parent), []
        for where, (cell, text) in read_table(file, "video", "text"):
            if re.search(r"\n.*\.(mp4|mov|webm|mkv|avi)\s*[,;\t|]", text, re.IGNORECASE):
                raise UserError(f'{where}: an unclosed quote (") has swallowed the next row.')
            name = clip_name(cell)
            # macOS may store é as e and an accent, while the table has it as one character, or the reverse.
            spellings = (root / unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
            path = root / name if name.isascii() else next(filter(os.path.exists, spellings), root / name)
            clips.append(Clip(name, path, " ".join(text.split()), split, where))
        return clips

    def checked(self, split: str) -> list[Clip]:
        clips = self.rows(split)
        for clip in progress(clips, f"opening {split}", unit="clip", delay=2):
            clip.check()
        return clips

    def clips(self, split: str, scored: bool = False) -> list[Clip]:
        """A split that is fit to use. No clip is left out without a message."""
        clips = self.checked(split)
        while self.notes:
            say(f"{self.notes.pop(0)}.")
        if bad := [clip for clip in clips if clip.problem]:
            # How2Sign is distributed with a few rows that have no clip. To score without them takes the flag.
            usual = self.layout == "How2Sign" and not scored and len(bad) <= len(clips) / 2
            if not (self.args.skip_bad_clips or (usual and not any(clip.path.exists() for clip in bad))):
                raise UserError(
                    f"{bad[0].problem} ({len(bad)} of {len(clips)} {split} clips are unusable: "
                    "data.py lists them, and --skip-bad-clips leaves them out)."
                )
            say(f"Leaving out {len(bad)} of {len(clips)} {split} clips:")
            say("\n".join(f"  {clip.problem}" for clip in bad[:10]) + "\n  (data.py lists them all)" * (len(bad) > 10))
            self.skipped += bad
        if len(bad) == len(clips):
            raise UserError(f"the {split} split of {self.top} has no clips.")
        return [clip for clip in clips if not clip.problem]


def repeats(clips: list[Clip]) -> list[str]:
    """Clips that are listed twice, in one split or in two."""
    first: dict[object, Clip] = {}
    found = []
    for clip in (clip for clip in clips if clip.name):
        identity = (clip.path.stat().st_dev, clip.path.stat().st_ino) if clip.frames else clip.path
        for other in (first.setdefault(clip.name, clip), first.setdefault(identity, clip)):
            if other is not clip:
                place = "twice in" if other.split == clip.split else f"in two splits, {other.split} and"
                found.append(f"{clip.where}: {clip.name} is listed {place} {clip.split} ({other.where})")
                break
    return found
