"""The clips that an argument of translate.py, or of Translator.translate, stands for."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from support.console import say
from support.errors import UserError
from support.options import DataOptions, TranslationOptions
from support.reading import arrays
from support.reading.clips import FPS_IS_UNUSED, Entry
from support.reading.corpus import Corpus
from support.reading.folders import names_in
from support.reading.frame_choice import is_folder_of_clips
from support.reading.images import IMAGE_SUFFIXES
from support.reading.manifest import manifest_in
from support.reading.video import VIDEO_SUFFIXES

# Only the first two can be read. The others are refused by name, and not as damaged videos.
ANNOTATION_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".srt", ".vtt", ".eaf")


def entry_for(source: str | Path | ArrayLike, fps: float | None = None) -> Entry:
    """One clip: a video, a folder of frames, a file of features, or an array of frames."""
    if fps is not None and not 0 < fps < math.inf:
        raise UserError(f"fps must be a positive number, not {fps}.")
    if isinstance(source, str | Path):
        return Entry(str(source), Path(source), fps=fps)

    pixels = np.asarray(source)
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3:
        found = f"{pixels.dtype} {pixels.shape}"
        raise UserError(f"frames must be uint8 (T, height, width, 3), not {found}.")
    return Entry("the array", Path("the array"), fps=fps, pixels=pixels)


def entries_of_all(names: list[str], args: TranslationOptions) -> list[Entry]:
    entries = []
    for name in names:
        entries += entries_in(name, args.split_name, args)
    if not entries:
        raise UserError("name at least one video, folder or table with clips.")

    has_typed_fps = args.fps is not None and "fps" not in args.inherited
    if has_typed_fps and any(entry.is_video for entry in entries):
        say(FPS_IS_UNUSED)
    cut = [entry for entry in entries if entry.name and entry.span and entry.path.is_dir()]
    if cut and args.fps and cut[0].fps == args.fps and not has_typed_fps:
        cause = f"{cut[0].path} is cut at {cut[0].fps:g} frames a second"
        say(f"{cause}; if it has another rate, give --fps.")
    return entries


def entries_in(name: str, split: str | None, args: DataOptions) -> list[Entry]:
    """The rows of a table, the clips in a folder, or else the one clip of this name."""
    path = Path(name)
    if path.suffix.lower() in ANNOTATION_SUFFIXES or path.stem == "labels" or manifest_in(path):
        if not path.exists():
            raise UserError(f"{path} is missing.")
        corpus = Corpus(replace(args, data=name, limit=None), needs_text=False)
        return corpus.entries(split)

    inside = [path / inner for inner in names_in(path)]
    videos = [inner for inner in inside if inner.suffix.lower() in VIDEO_SUFFIXES]
    folders = [inner for inner in inside if inner.is_dir()]
    clips = sorted({*videos, *folders})
    pictures = [inner for inner in inside if inner.suffix.lower() in IMAGE_SUFFIXES]
    if not clips and not pictures:
        clips = [inner for inner in inside if arrays.is_array(inner)]

    if is_folder_of_clips(len(pictures), len(clips)):
        if split:
            cause = f"--split takes rows of a table, and {path} is a folder of clips"
            raise UserError(f"{cause}; name that split's table, or leave out the flag.")
        others = sorted(inner.name for inner in {*inside} - {*clips})
        if others:
            examples = ", ".join(others[:5]) + (", ..." if len(others) > 5 else "")
            say(f"Leaving out {len(others)} of the files in {path}, which are no clips: {examples}")
        return [entry_for(clip, args.fps) for clip in clips]
    if len(videos) > 1:
        cause = f"{path} holds {len(videos)} videos and {len(pictures)} pictures"
        raise UserError(f"{cause}; name the videos themselves, or move them out of the folder.")
    if clips:  # such as the video that the frames were cut from
        say(f"The pictures in {path} are taken as one clip, and {clips[0].name} is left out.")
    return [entry_for(name, args.fps)]
