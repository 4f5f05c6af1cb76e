"""A data set on disk: its splits, the clips that each lists, and which of those are fit to use."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from support.console import say
from support.errors import UserError
from support.options import DataOptions, fields_of
from support.reading import annotations, layouts, manifest
from support.reading.annotations import Row
from support.reading.arrays import is_array
from support.reading.clips import Clip, Entry
from support.reading.file_cache import open_cache
from support.reading.folders import Finder
from support.reading.layouts import ALL_SPLITS
from support.reading.opening import Opened, open_entries
from support.splits import SPLITS, split_named, splits_in

# A line break, and then a video's name and a separator: a row that has become part of a sentence.
SWALLOWED_ROW = re.compile(r"\n.*\.(mp4|mov|webm|mkv|avi)\s*[,;\t|]", re.IGNORECASE)


class Corpus:
    def __init__(self, args: DataOptions, needs_text: bool = True) -> None:
        self.args = DataOptions(**fields_of(DataOptions, vars(args)))  # so that it can be pickled
        self.needs_text = needs_text
        self.top = Path(args.data)
        self.manifest = manifest.manifest_in(self.top)  # only a folder of tools.extract has one
        if self.manifest is None:
            self.layout, self.files = layouts.recognise(self.top)
        else:
            self.layout = layouts.extracted(self.manifest)
            self.files = {clip.split: self.top for clip in self.manifest.clips}
        self.finder = Finder()
        self.skipped: list[Entry] = []
        self.has_whole_videos = False  # whether a table has How2Sign's column for them

        # One file with every split is read now, to learn which splits there are.
        self.all_rows: list[Row] = []
        if ALL_SPLITS in self.files:
            self.all_rows = self.read(self.files[ALL_SPLITS])
        present = {*self.files, *(row.split for row in self.all_rows)}
        self.splits = [split for split in SPLITS if split in present]
        if needs_text and not self.splits:
            raise UserError(f"{self.top} needs rows, and a column split with train, dev or test.")

    @property
    def lang(self) -> str:
        lang = self.args.lang or self.layout.lang
        if "lang" in self.args.inherited:
            lang = self.layout.lang or self.args.lang
        if not lang:
            example = "for example --lang en"
            raise UserError(f"name the language of the sentences with --lang, {example}.")
        return lang

    @property
    def fps(self) -> float | None:
        """The rate of its folders of frames."""
        if "fps" in self.args.inherited:
            return self.layout.fps or self.args.fps
        return self.args.fps or self.layout.fps

    def read(self, file: Path) -> list[Row]:
        """An annotation file's rows, each with its split if the row or the file's name has one."""
        if self.layout is layouts.CSL_DAILY:
            rows = annotations.read_csl_daily(file)
        elif self.layout is layouts.LABEL_FILES:
            rows = annotations.read_labels(file)
        else:
            wanted = annotations.wanted_columns(self.args, self.needs_text)
            rows = annotations.read_rows(file, wanted)

        file_split = self.layout.split_of(file.name)
        settled = []
        for row in rows:
            if SWALLOWED_ROW.search(row.text):
                raise UserError(f'{row.where}: an unclosed quote (") has swallowed the next row.')

            split = file_split
            if row.split is not None and ALL_SPLITS in self.files:
                split = split_named(row.split, row.where)
            elif splits_in(row.split or "") - {file_split}:
                cause = f"{row.where} is marked {row.split}, in the table of the {split} split"
                raise UserError(f"{cause}; move it, or give --columns split= to ignore that.")

            if self.layout is layouts.PHOENIX14T:
                # Its own `video` column names a folder 1/ that is not on disk.
                row = replace(row, name=row.video, video=f"{split}/{row.video}")
            settled.append(replace(row, split=split))
        annotations.check_one_sentence_each(settled)
        self.has_whole_videos = any(row.whole is not None for row in settled)
        return settled

    def entries(self, split: str | None) -> list[Entry]:
        """A split's clips, up to --limit. None stands for all the rows of a single table."""
        entries = self.all_entries(split)[: self.args.limit]
        if self.has_whole_videos:
            cut = sum(entry.span is not None for entry in entries)
            others = "any others are the sentence clips, which have the original times"
            say(f"How2Sign: {cut} of {len(entries)} clips are cut from the whole videos; {others}.")
        return entries

    def all_entries(self, split: str | None) -> list[Entry]:
        """A split as its annotation lists it, even in a trial."""
        if split and split not in self.splits:
            raise UserError(f"{self.top} has no {split} split.")
        if self.manifest is not None:
            return self.manifest.entries(self.top, split)
        if ALL_SPLITS in self.files:
            file = self.files[ALL_SPLITS]
            rows = [row for row in self.all_rows if split in (None, row.split)]
        else:
            file = self.files[str(split)]
            rows = self.read(file)

        root = self.clip_folder(file, {row.video for row in rows})
        whole_root = self.clip_folder(file, {row.whole for row in rows if row.whole is not None})
        if self.layout is layouts.OWN_TABLES:
            rows = self.into_subfolders(rows, root)
        return [self.entry(row, root, whole_root) for row in rows]

    def into_subfolders(self, rows: list[Row], root: Path) -> list[Row]:
        """If no clip is where the table says, each may be further down, as in test/signer/ID."""
        if any(self.finder.find(root, row.video) for row in rows if row.video):
            return rows

        moved = []
        for row in rows:
            paths = self.finder.search(root, row.video, row.split)
            if len(paths) > 1:
                cause = f"{row.video} could be {paths[0]} or {paths[1]}"
                raise UserError(f"{row.where}: {cause}; give its whole path in the table.")
            if paths:
                row = replace(row, name=row.clip_name, video=str(paths[0].relative_to(root)))
            moved.append(row)
        self.check_none_is_of_other_split(moved, root)
        return moved

    def check_none_is_of_other_split(self, rows: list[Row], root: Path) -> None:
        """If a split's videos are missing, a search may find another's that have the same names."""
        by_path = {root / row.video: row for row in rows if row.span is None}
        other_splits = self.files.keys() - {ALL_SPLITS, *(row.split for row in rows)}
        for split in sorted(other_splits):
            for other in self.read(self.files[split]):
                for path in self.finder.search(root, other.video, split):
                    row = by_path.get(path)
                    if row is not None and row.text.split() != other.text.split():
                        cause = f"{path} may be the clip of {row.where} or of {other.where}"
                        raise UserError(f"{cause}; give each clip's folder in the tables.")

    def clip_folder(self, file: Path, cells: set[str]) -> Path:
        """The folder that the cells of this annotation file start from."""
        if self.layout is layouts.OWN_TABLES:
            return Path(self.args.frames or file.parent)
        if self.args.frames:
            frames = Path(self.args.frames)
            return self.finder.find_root(cells, usual=frames, top=frames)
        usual = Path(os.path.abspath(file.parent / self.layout.clips))
        return self.finder.find_root(cells, usual, self.top)

    def entry(self, row: Row, root: Path, whole_root: Path) -> Entry:
        span = row.span
        paths = self.finder.find(root, row.video) or [root / row.video]

        # How2Sign's sentence clips were cut at other times than those in its table. So a clip is
        # cut from the whole video where that is present, and is otherwise the sentence clip, uncut.
        if row.whole is not None and span is not None:
            whole_videos = self.finder.find(whole_root, row.whole) if row.whole else []
            if whole_videos:
                paths = whole_videos
            else:
                span = None

        # A row with times means the recording, and not a preview GIF of the same name. And frames
        # that were extracted beside it may have another rate, so the row must say which it means.
        if row.span:
            if paths[0].is_dir() and not row.video.endswith(("/", "\\")):
                paths = paths + self.finder.videos_named_like(paths[0])
            paths = [path for path in paths if path.suffix != ".gif"] or paths

        return Entry(
            name=row.clip_name,
            path=paths[0],
            other_path=paths[1] if len(paths) > 1 else None,
            text=" ".join(row.text.split()),
            split=row.split or "",
            where=row.where,
            span=span,
            fps=self.rate_of(row, paths[0]),
            listed_frames=int(row.length) if row.length.isdecimal() else 0,
        )

    def rate_of(self, row: Row, path: Path) -> float | None:
        """That of a folder or a file of features. A video tells its own, whatever its row says."""
        rate = row.rate if row.fps and (path.is_dir() or is_array(path)) else None
        given = None if "fps" in self.args.inherited else self.args.fps
        if rate and given and not math.isclose(rate, given, rel_tol=0.02):
            cause = f"{row.where} has {rate:g} frames a second, and --fps is {given:g}"
            raise UserError(f"{cause}; correct one, or give --columns fps= to ignore that column.")
        return rate or self.fps

    def clips(self, splits: Sequence[str], scored: bool = False) -> list[Clip]:
        """These splits' clips, stamped. A bad one is refused, or named and put in `skipped`."""
        clips: list[Clip] = []
        with open_cache(Path(self.args.out)) as cache:
            for split in splits:
                opened = open_entries(self.entries(split), cache)
                if opened.errors:
                    self.allow_leaving_out(opened, split, scored)
                if not opened.clips:
                    raise UserError(f"the {split} split of {self.top} has no clips.")
                clips += opened.clips.values()
                self.skipped += opened.errors.keys()
        return clips

    def skipped_names(self, split: str) -> list[str]:
        """Those of the clips that were left out, by `clips` or when the features were extracted."""
        earlier = self.manifest.skipped.get(split, []) if self.manifest else []
        return earlier + [entry.name for entry in self.skipped if entry.split == split]

    def allow_leaving_out(self, opened: Opened, split: str, scored: bool) -> None:
        """Name the bad clips if they may be left out, and otherwise refuse the split."""
        errors = [str(error) for error in opened.errors.values()]
        count = f"{len(errors)} of {len(errors) + len(opened.clips)} {split} clips"

        # How2Sign is distributed with a few rows that have no clip. A score still needs the flag.
        are_few = len(errors) <= len(opened.clips)
        are_missing = not any(entry.path.exists() for entry in opened.errors)
        is_usual = self.layout is layouts.HOW2SIGN and are_few and are_missing and not scored
        if not is_usual and not self.args.skip_bad_clips:
            advice = "data.py lists them, and --skip-bad-clips leaves them out"
            raise UserError(f"{errors[0]} ({count} are unusable: {advice}).")

        say(f"Leaving out {count}, which data.py lists:")
        for error in errors[:10]:
            say(f"  {error}")
