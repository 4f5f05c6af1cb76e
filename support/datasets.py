"""Data sets as they are distributed: recognise the layout, list the clips, and say what is wrong with them."""

import dataclasses, functools, gzip, io, math, os, pickle, re, tomllib, unicodedata
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Annotated, Any
from support.cli import Flags, UserError, first_line, progress, say
from support.files import MAX_TEXT_BYTES, open_cache
from support.tables import Columns, Row, column_name, read_table
from support.video import VIDEOS, Clip, content_stamp

SPLITS = ("train", "dev", "test")
SPLIT = "(?P<split>train|dev|val|valid|validation|test)"
OPTIONAL = {"name", "start", "end", "split", "whole"}
FORMATS = tomllib.loads(Path(__file__).with_name("formats.toml").read_text("utf-8"))
LAYOUTS = {name: x | {"files": x["files"].replace("SPLIT", SPLIT)} for name, x in FORMATS["layouts"].items()}


@dataclasses.dataclass
class DataOptions(Flags):
    data: Annotated[str, "the data set's folder, whose layout is recognised, or one table with a split column"] = "data"
    frames: Annotated[str | None, "the folder that holds the clips, if they are not under --data"] = None
    columns: Annotated[str | None, "a table's: video=yid,text=raw-text; also start, end, split and name"] = None
    fps: Annotated[float | None, "the frame rate of folders of frames; known for the named data sets", "> 0"] = None
    lang: Annotated[str | None, "language of the sentences: de, zh, en, ...; known for the named data sets"] = None
    skip_bad_clips: Annotated[bool, "leave out, and name, clips that are missing or have no sentence"] = False
    out: Annotated[str, "the run's folder"] = "runs/mmslt"
    limit: Annotated[int | None, "a trial on the first N clips of each split, kept apart in OUT/trial-N", "> 0"] = None

    def folder(self, stage: str) -> Path:
        return Path(self.out, f"trial-{self.limit}" if self.limit else "", stage)

    def best(self, stage: str) -> Path:
        """A stage's best checkpoint. A trial that has none takes the full run's."""
        return (self.folder(stage) if self.folder(stage).exists() else Path(self.out, stage)) / "best.safetensors"


def without_split(name: str) -> str:
    """Other projects write a clip's name as test/NAME."""
    return re.sub(f"^({'|'.join(SPLITS)})/", "", name)


def split_named(word: str, where: str) -> str:
    if not re.fullmatch(SPLIT, word.lower()):
        raise UserError(f"{where}: {word!r} is not train, dev or test.")
    return "dev" if word.lower().startswith("val") else word.lower()


def levels(top: Path, depth: int = 8) -> Iterator[list[Path]]:
    """`top`, then the folders in it, then those in them. Folders of clips, with their many entries, are not entered."""
    level = [top]
    for _ in range(depth):
        yield level
        level = [folder / name for folder in level if len(names := entries(folder, 100)) < 100 for name in names]
        level = [path for path in level if path.is_dir()]


def entries(folder: Path, most: int | None = None) -> list[str]:
    if not (folder.is_dir() and os.access(folder, os.R_OK)):
        return []
    with os.scandir(folder) as listing:
        return sorted(entry.name for entry in islice(listing, most) if not entry.name.startswith((".", "__MACOSX")))


def by_spelling(folder: Path) -> dict[str, list[str]]:
    """A folder's entries under each way to write them: without a video's extension, and with é as one character."""
    found: dict[str, list[str]] = {}
    for name in entries(folder):
        for key in {name, name.rpartition(".")[0] if name.lower().endswith(VIDEOS) else name}:
            found.setdefault(unicodedata.normalize("NFC", key), []).append(name)
    return found


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is loaded")


def read_labels(file: Path) -> list[Row]:
    """A label file of GFSLT-VLP, which lists each clip's frames, or of Uni-Sign, which names its video."""
    try:
        with gzip.open(file) as stream:
            if len(content := stream.read(MAX_TEXT_BYTES + 1)) > MAX_TEXT_BYTES:
                raise ValueError(f"it unpacks to over {MAX_TEXT_BYTES >> 20} MB")
        rows = []
        for n, (key, label) in enumerate(PlainUnpickler(io.BytesIO(content)).load().items(), 1):
            frames = label.get("imgs_path", [])
            video = str(PurePosixPath(frames[0]).parent if frames else label.get("video_path", key))
            row = {"name": key.rpartition("/")[2], "video": video, "text": str(label["text"])}
            rows.append(row | {"length": str(len(frames)), "where": f"{file.name} entry {n}"})
        return rows
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"{file} is not a label file of GFSLT-VLP or Uni-Sign: {first_line(error)}.") from None


def parse_columns(text: str) -> Columns:
    pairs = [[column_name(word) for word in pair.split("=")] for pair in text.split(",") if pair.strip()]
    if any(len(pair) != 2 or pair[0] not in {"video", "text", *OPTIONAL} for pair in pairs):
        raise UserError("--columns takes ROLE=COLUMN,..., with the roles video, text, start, end, split and name.")
    return {pair[0]: pair[1] for pair in pairs}


def column_choices(args: DataOptions) -> tuple[list[Columns], set[str]]:
    """The columns that a table may have, in the order to try them, and the roles that it may do without."""
    known, given = list(map(parse_columns, FORMATS["columns"])), parse_columns(args.columns or "")
    choices = [{role: name for role, name in (columns | given).items() if name} for columns in known]
    if "columns" in args.typed:
        return choices, OPTIONAL - given.keys()
    return choices + known, OPTIONAL  # a checkpoint's columns may be those of another table


def span(row: Row) -> tuple[float, float] | None:
    """A row's start and end, each in seconds or as hh:mm:ss.fff. An empty cell, or -1, is none."""
    times = []
    for role, unset in (("start", "0"), ("end", "inf")):
        cell = row.get(role, "").replace(",", ".")
        if not re.fullmatch(r"(-1(\.0*)?)?|([0-9]+:){0,2}([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", cell):
            raise UserError(f"{row['where']}: the {role} {row[role]!r} is neither seconds nor hh:mm:ss.fff.")
        parts = cell.split(":")[::-1] if cell and cell[0] != "-" else [unset]
        times.append(round(sum(float(part) * 60**n for n, part in enumerate(parts)), 6))
    return None if times == [0, math.inf] else (times[0], times[1])


def clip_name(row: Row) -> str:
    """The name column, or else the video's, with the times if the clip is part of it: talk.mp4@12.5-16."""
    times = "@{:.10g}-{:.10g}".format(*part) if (part := span(row)) else ""
    return row.get("name") or (row["video"] and str(PurePosixPath(row["video"].replace("\\", "/"))) + times)


class Dataset:
    def __init__(self, args: DataOptions, needs_text: bool = True) -> None:
        self.args, self.top, self.needs_text = args, Path(args.data), needs_text
        if not self.top.exists():
            raise UserError(f"there is no folder {self.top}; name the data set's folder or table with --data.")
        self.skipped: list[Clip] = []
        self.listing = functools.cache(by_spelling)
        self.layout, self.files = self.recognise()
        self.table = self.read(self.files[""]) if "" in self.files else []  # the rows of one file with every split
        self.splits = [split for split in SPLITS if split in (*self.files, *(row["split"] for row in self.table))]
        if not self.splits and needs_text:
            raise UserError(f"{self.top} needs rows, and a column split with train, dev or test.")

    def recognise(self) -> tuple[str, dict[str, Path]]:
        """The layout, and each split's annotation file. That of "" has them all."""
        if self.top.is_file():
            named = (layout for layout in LAYOUTS if re.fullmatch(LAYOUTS[layout]["files"], self.top.name.lower()))
            return next(named, "own tables"), {"": self.top}
        for level in levels(self.top):
            files = [(folder, name) for folder in level for name in entries(folder)]
            for layout in LAYOUTS:
                found: dict[str, Path] = {}
                for folder, name in files:
                    if match := re.fullmatch(LAYOUTS[layout]["files"], name.lower()):
                        split, file = split_named(match["split"], name) if match.groups() else "", folder / name
                        if found.setdefault(split, file) != file:
                            raise UserError(f"both {found[split]} and {file} could be the {split} split; keep one.")
                if found:
                    return layout, found
        expected = "PHOENIX14T, CSL-Daily, How2Sign, label files, or train.csv, dev.csv and test.csv"
        raise UserError(f"{self.top} holds no data set: expected {expected}. --data may also name one table.")

    def setting(self, name: str) -> Any:
        """A flag's value, or the layout's. A value from a checkpoint yields to that of another data set."""
        known, typed = LAYOUTS[self.layout].get(name), self.args.typed
        return known if known and "data" in typed and name not in typed else getattr(self.args, name) or known

    @property
    def lang(self) -> str:
        if not self.setting("lang"):
            raise UserError("name the language of the sentences with --lang, for example --lang en.")
        return self.setting("lang")

    def read(self, file: Path) -> list[Row]:
        """An annotation file's rows, each with its split, or with "" if neither it nor the file's name gives one."""
        choices, optional = column_choices(self.args)
        read: Any = {"CSL-Daily": self.read_csl_daily, "label files": read_labels}.get(self.layout)
        rows = read(file) if read else read_table(file, choices, optional if self.needs_text else {"text", *optional})
        named = re.fullmatch(LAYOUTS[self.layout]["files"], file.name.lower())
        for row in rows:
            word = row["split"] if "split" in row and "" in self.files else named["split"] if named else None
            row["split"] = "" if word is None else split_named(word, row["where"])
            if self.layout == "PHOENIX14T":  # its own `video` column names a folder 1/ that is not on disk
                row["name"], row["video"] = row["video"], f"{row['split']}/{row['video']}"
            if re.search(r"\n.*\.(mp4|mov|webm|mkv|avi)\s*[,;\t|]", row.get("text", ""), re.IGNORECASE):
                raise UserError(f'{row["where"]}: an unclosed quote (") has swallowed the next row.')
        return rows

    def read_csl_daily(self, file: Path) -> list[Row]:
        table = read_table(file.with_name("video_map.txt"), [{"video": "name", "text": "char", "length": "length"}])
        known = {row["video"]: row | {"text": "".join(row["text"].split())} for row in table}
        rows = read_table(file, [{"video": "name", "split": "split"}])
        listed = {row["video"]: row for row in rows}
        for name in sorted(known.keys() ^ listed.keys()):
            cause = "is in no split" if name in known else f"({listed[name]['split']}) has no sentence in video_map.txt"
            say(f"{(known | listed)[name]['where']}: {name} {cause}, and is left out.")
        return [known[row["video"]] | row for row in rows if row["video"] in known]

    def find(self, root: Path, cell: str) -> list[Path]:
        """The files or folders that a cell can mean."""
        path = root / cell.replace("\\", "/")
        names = [path.name] if path.exists() else self.listing(path.parent).get(unicodedata.normalize("NFC", path.name))
        return [path.parent / name for name in names or []]

    def clip_folder(self, file: Path, cells: set[str]) -> Path:
        """Where the cells lead somewhere: the layout's usual folder, or else another under --frames or --data."""
        if self.layout == "own tables":
            return Path(self.args.frames or file.parent)
        usual = Path(self.args.frames or os.path.normpath(file.absolute().parent / LAYOUTS[self.layout]["folder"]))
        starts, others = {cell.partition("/")[0] for cell in cells}, levels(Path(self.args.frames or self.top))
        for folder in chain([usual], chain.from_iterable(others)) if cells else ():
            if starts & self.listing(folder).keys() and any(self.find(folder, cell) for cell in cells):
                return folder
        return usual

    def rows(self, split: str | None) -> list[Clip]:
        """A split as its annotation lists it. None is all of a single table."""
        if split and split not in self.splits:
            raise UserError(f"{self.top} has no {split} split.")
        file, clips = self.files.get(split or "") or self.files[""], []
        rows = [row for row in self.table if split in (None, row["split"])] if "" in self.files else self.read(file)
        root, whole_root = (self.clip_folder(file, {r[key] for r in rows if key in r}) for key in ("video", "whole"))
        for row in rows[: self.args.limit]:
            # How2Sign's sentence clips were cut at other times than its table's, so a whole video is preferred.
            whole = self.find(whole_root, row["whole"]) if row.get("whole") and span(row) else []
            paths = whole or self.find(root, row["video"]) or [root / row["video"]]
            recordings = [path for path in paths if span(row) and path.suffix != ".gif"]  # times mean no preview GIF
            path, *others = recordings or paths
            clip = Clip(clip_name(row), path, " ".join(row.get("text", "").split()), row["split"], row["where"])
            clip.span, clip.fps = span(row) if whole or "whole" not in row else None, self.setting("fps")
            clip.frames = int(row["length"]) if row.get("length", "").isdecimal() else 0
            if others:
                clip.problem = f"{clip.where}: {clip.name} could be {path.name} or {others[0].name}; name one"
            clips.append(clip)
        if rows and "whole" in rows[0]:
            cut = f"{sum(bool(clip.span) for clip in clips)} of {len(clips)} clips are cut from the whole videos"
            say(f"{file.name}: {cut}; any others are the sentence clips, which have the original times.")
        return clips

    def checked(self, split: str | None, cache: dict | None = None) -> list[Clip]:
        """The split's clips, each either opened or with its problem."""
        clips = self.rows(split)
        for clip in progress([clip for clip in clips if not clip.problem], "opening", unit="clip", delay=2):
            if not clip.name:
                clip.problem = f"{clip.where}: the clip's name is empty"
            elif not clip.checked(cache).problem and self.needs_text and not clip.text:
                clip.problem = f"{clip.where}: the sentence for {clip.name} is empty"
        return clips

    def clips(self, split: str, scored: bool = False) -> list[Clip]:
        """A split that is fit to use, and stamped. No clip is left out without a message."""
        with open_cache(Path(self.args.out)) as cache:
            clips = self.checked(split, cache)
            if bad := [clip for clip in clips if clip.problem]:
                # How2Sign is distributed with a few rows that have no clip. To score without them takes the flag.
                usual = self.layout == "How2Sign" and not scored and len(bad) <= len(clips) / 2
                count = f"{len(bad)} of {len(clips)} {split} clips"
                if not (self.args.skip_bad_clips or (usual and not any(clip.path.exists() for clip in bad))):
                    advice = "data.py lists them, and --skip-bad-clips leaves them out"
                    raise UserError(f"{bad[0].problem} ({count} are unusable: {advice}).")
                say("\n  ".join([f"Leaving out {count}, which data.py lists:", *(clip.problem for clip in bad[:10])]))
                self.skipped += bad
            if not (clips := [clip for clip in clips if not clip.problem]):
                raise UserError(f"the {split} split of {self.top} has no clips.")
            for clip in progress(clips, "checksums", unit="clip", delay=2):
                clip.stamp = content_stamp(clip, cache)
        return clips


def repeats(clips: list[Clip]) -> list[str]:
    """Clips that are listed twice, in one split or in two."""
    first: dict[object, Clip] = {}
    found = []
    for clip in (clip for clip in clips if clip.name):
        identity = (clip.path.stat().st_dev, clip.path.stat().st_ino) if clip.frames else clip.path
        for other in (first.setdefault(clip.name, clip), first.setdefault((identity, clip.span), clip)):
            if other is not clip:
                place = "twice in" if other.split == clip.split else f"in two splits, {other.split} and"
                found.append(f"{clip.where}: {clip.name} is listed {place} {clip.split} ({other.where})")
                break
    return found
