"""Annotation files: a row for each clip, with its video, its sentence and perhaps its times."""

import gzip
import io
import math
import pickle
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from support.console import say
from support.errors import UserError, first_line
from support.files import MAX_TEXT_BYTES
from support.options import DataOptions
from support.reading.table_header import Columns, Wanted, column_name
from support.reading.tables import read_table
from support.reading.times import UNSET, seconds_in
from support.reading.video import Span

OPTIONAL_ROLES = frozenset({"name", "start", "end", "split", "fps", "whole"})
OWN_COLUMNS = {role: role for role in ("video", "text", "start", "end", "split", "fps")}
PHOENIX_COLUMNS = {"video": "name", "text": "translation", "start": "start", "end": "end"}
HOW2SIGN_COLUMNS = {
    "name": "sentence_name",
    "video": "sentence_name",
    "text": "sentence",
    "whole": "video_name",
    "start": "start_realigned",
    "end": "end_realigned",
}
KNOWN_COLUMNS = [OWN_COLUMNS, PHOENIX_COLUMNS, HOW2SIGN_COLUMNS]

TIME = re.compile(
    r"""
    (?!.*:([6-9][0-9]|[0-9]{3}))  # after a colon, nothing is over 59
    ([0-9]+:){0,2}                # hours and minutes
    ([0-9]+\.?[0-9]*|\.[0-9]+)    # seconds
    ([eE][-+]?[0-9]{1,2})?        # a spreadsheet's exponent
    """,
    re.VERBOSE,
)
RATE = re.compile(r"([0-9]{1,9}(?:\.[0-9]*)?)(?:/([1-9][0-9]{0,8}))?")  # 29.97, or 30000/1001


@dataclass(frozen=True)
class Row:
    """One row's cells, by their roles."""

    where: str  # the file, and the row's number in it
    video: str = ""
    text: str = ""
    name: str = ""
    # Each of these is None if there is no such column.
    start: str | None = None
    end: str | None = None
    split: str | None = None
    whole: str | None = None  # How2Sign's recording, of which `video` is a part cut beforehand
    length: str = ""  # in frames
    fps: str = ""

    @property
    def span(self) -> Span | None:
        start = self.seconds("start", self.start or "", default=0.0)
        end = self.seconds("end", self.end or "", default=math.inf)
        if start == 0 and end == math.inf:
            return None
        if "" in (self.start, self.end):
            advice = "fill it, or write -1 for the video's own start or end"
            raise UserError(f"{self.where}: one of its two times is empty; {advice}.")
        return Span(start, end)

    def seconds(self, role: str, cell: str, default: float) -> float:
        """A time in seconds or as hh:mm:ss.fff, with a point or a comma."""
        time = cell.replace(",", ".")
        if UNSET.fullmatch(time):
            return default
        if not TIME.fullmatch(time):
            cause = f"the {role} {cell!r} is neither seconds nor hh:mm:ss.fff"
            raise UserError(f"{self.where}: {cause}.")
        return round(seconds_in(time), 6)

    @property
    def rate(self) -> float | None:
        """Its frames a second: a number, or a fraction such as ffprobe's 30000/1001."""
        if not self.fps:
            return None
        match = RATE.fullmatch(self.fps.replace(",", "."))
        if match is None or float(match[1]) == 0:
            advice = "mend it, or give --columns fps= to ignore that column"
            raise UserError(f"{self.where}: {self.fps!r} is no frame rate; {advice}.")
        return float(match[1]) / int(match[2] or 1)

    @property
    def clip_name(self) -> str:
        """The name column, or else the video's name with any times, such as talk.mp4@12.5-16."""
        span = self.span
        if self.name or not self.video:
            return self.name
        name = str(PurePosixPath(self.video.replace("\\", "/")))
        if span:
            name += f"@{span.start:.10g}-{span.end:.10g}"
        return name


def check_one_sentence_each(rows: list[Row]) -> None:
    """Two sentences for one whole video are the sign of times that have not been read."""
    has_sentences = any(row.text for row in rows)  # a table to translate needs none
    advice = "remove one, or name the columns of their times with --columns start=A,end=B"
    first_of: dict[str, Row] = {}
    for row in rows:
        if not row.video or row.span is not None or (has_sentences and not row.text):
            continue
        first = first_of.setdefault(str(PurePosixPath(row.video.replace("\\", "/"))), row)
        if first.text.split() != row.text.split():
            cause = f"{first.where} and {row.where} give the whole of {row.video} two sentences"
            raise UserError(f"{cause}; {advice}.")
        if first is not row and not has_sentences:
            cause = f"{first.where} and {row.where} both list the whole of {row.video}"
            raise UserError(f"{cause}; {advice}.")


def parse_columns(text: str) -> Columns:
    """The value of --columns, such as "video=yid,start=". A role without a name has no column."""
    columns = {}
    for pair in text.split(","):
        if not pair.strip():
            continue
        words = [column_name(word) for word in pair.split("=")]
        if len(words) != 2 or words[0] not in {"video", "text", *OPTIONAL_ROLES}:
            roles = "video, text, start, end, split, fps and name"
            raise UserError(f"--columns takes ROLE=COLUMN,..., with the roles {roles}.")
        role, name = words
        columns[role] = name
    return columns


def wanted_columns(args: DataOptions, needs_text: bool = True) -> Wanted:
    """The known sets of columns, each changed as --columns says."""
    given = parse_columns(args.columns or "")
    choices = []
    for known in KNOWN_COLUMNS:
        changed = known | given
        choices.append({role: name for role, name in changed.items() if name})

    optional = OPTIONAL_ROLES
    if "columns" in args.inherited:  # a checkpoint's columns may be those of another table
        choices += KNOWN_COLUMNS
    else:
        optional = optional.difference(given)
    if not needs_text:
        optional |= {"text"}
    return Wanted(choices, optional)


def read_rows(path: Path, wanted: Wanted) -> list[Row]:
    return [Row(row.where, **row.cells) for row in read_table(path, wanted)]


def read_csl_daily(split_file: Path) -> list[Row]:
    """CSL-Daily has its splits in one file, and its sentences in video_map.txt beside that."""
    sentence_columns = Wanted([{"video": "name", "text": "char", "length": "length"}])
    sentence_rows = read_rows(split_file.with_name("video_map.txt"), sentence_columns)
    split_rows = read_rows(split_file, Wanted([{"video": "name", "split": "split"}]))

    with_split = {row.video for row in split_rows}
    for row in sentence_rows:
        if row.video not in with_split:
            say(f"{row.where}: {row.video} is in no split, and is left out.")

    sentences = {row.video: row for row in sentence_rows}
    rows = []
    for row in split_rows:
        if row.video not in sentences:
            cause = f"{row.video} ({row.split}) has no sentence in video_map.txt"
            say(f"{row.where}: {cause}, and is left out.")
            continue
        sentence = sentences[row.video]
        text = "".join(sentence.text.split())  # it has a space after each character
        rows.append(replace(row, text=text, length=sentence.length))
    return rows


class PlainUnpickler(pickle.Unpickler):
    """It allows no class or function, so a file cannot run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is loaded")


def read_labels(path: Path) -> list[Row]:
    """A label file of GFSLT-VLP or Uni-Sign: a gzipped pickle, with a dict for each clip."""
    try:
        with gzip.open(path) as file:
            content = file.read(MAX_TEXT_BYTES + 1)
        if len(content) > MAX_TEXT_BYTES:
            raise ValueError(f"it unpacks to over {MAX_TEXT_BYTES >> 20} MB")

        labels = PlainUnpickler(io.BytesIO(content)).load()
        if not isinstance(labels, dict):
            raise ValueError(f"it holds a {type(labels).__name__}, and not a dict of clips")
        rows = []
        for number, (key, label) in enumerate(labels.items(), start=1):
            rows.append(label_row(f"{path.name} entry {number}", key, label))
        return rows
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = f"{path} is not a label file of GFSLT-VLP or Uni-Sign ({first_line(error)})"
        raise UserError(f"{cause}; if it is gzipped text, unpack it.") from None


def label_row(where: str, key: str, label: dict[str, Any]) -> Row:
    """GFSLT-VLP lists each clip's frames, and Uni-Sign names its video."""
    frames = label.get("imgs_path", [])
    video = PurePosixPath(frames[0]).parent if frames else label.get("video_path", key)
    name = key.rpartition("/")[2]
    text = str(label["text"])
    length = str(len(frames))
    return Row(where, str(video), text=text, name=name, length=length)
