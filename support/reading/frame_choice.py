"""Which of a folder's files are its frames."""

import os
import re
from pathlib import Path

from support.errors import UserError
from support.reading.folders import HIDDEN
from support.reading.images import IMAGE_SUFFIXES
from support.reading.video import VIDEO_SUFFIXES

INTEGER = re.compile(r"[0-9]+")
MAX_THUMBNAILS = 10  # for each video or subfolder in a folder

# What may stand in a frame's place: 5.heic, or an unfinished copy like 5.png.part or .5.png.icloud.
OTHER_FORMATS = "jfif|jpe|avif|heic|heif|jxl|jp2|ppm|pgm|tga|exr|dpx"
UNREADABLE = re.compile(rf"\.?(.*?)\.({OTHER_FORMATS}|(png|jpe?g|bmp|webp|tiff?)\.\w+)")


def frame_names(folder: Path) -> list[str]:
    """A folder's frames, unsorted, without hidden files or a cover among numbered pictures."""
    names = []
    other_names = []
    clips = []
    for entry in os.scandir(folder):
        name = entry.name
        is_hidden = name.startswith(HIDDEN)
        if not is_hidden and name.lower().endswith(IMAGE_SUFFIXES):
            names.append(name)
        elif not is_hidden and (name.lower().endswith(VIDEO_SUFFIXES) or entry.is_dir()):
            clips.append(name)
        else:
            other_names.append(name)
    check_is_no_folder_of_clips(folder, names, clips)

    # A name's pattern has a slash for each number, as in "images/.png". A data set has a million
    # names, so one substitution does a whole folder. No name can hold a slash or a NUL.
    patterns = INTEGER.sub("/", "\0".join(names).lower()).split("\0")
    series = {pattern.rpartition(".")[0] for pattern in set(patterns) if "/" in pattern}
    if not series:
        check_no_frame_is_left_out(folder, [], other_names)
        return names
    if len(series) > 1:
        examples = ", ".join(sorted(series)[:2]).replace("/", "#")
        cause = f"{folder} holds more than one series of frames ({examples})"
        raise UserError(f"{cause}; keep one, or number one clip's frames 1, 2, 3.")
    frames = [name for name, pattern in zip(names, patterns, strict=True) if "/" in pattern]

    has_several_suffixes = len(set(patterns)) > 1
    if has_several_suffixes and len({name.rpartition(".")[0] for name in frames}) < len(frames):
        raise UserError(f"{folder} holds the same frame in two formats; keep one.")
    if len(frames) < len(names):
        check_cover_is_no_frame(folder, set(names) - set(frames), min(series))
    if other_names:
        check_no_frame_is_left_out(folder, frames, other_names)
    return frames


def is_folder_of_clips(pictures: int, clips: int) -> bool:
    """A few pictures for each video or subfolder are thumbnails. Far more are one clip's frames."""
    return clips > 0 and pictures <= MAX_THUMBNAILS * clips


def check_is_no_folder_of_clips(folder: Path, pictures: list[str], clips: list[str]) -> None:
    if is_folder_of_clips(len(pictures), len(clips)):
        cause = f"{folder} holds videos or folders such as {min(clips)}, and few or no frames"
        raise UserError(f"{cause}; name those themselves, or move them out of the folder.")


def check_cover_is_no_frame(folder: Path, unnumbered: set[str], series: str) -> None:
    """A browser saves frame.png, then frame (1).png. Other programs go on with frame_2.png."""
    for name in sorted(unnumbered):
        stem = name.lower().rpartition(".")[0]
        if series.rstrip("/()_- ") == stem:
            raise UserError(f"{folder / name} may be the first frame; number it, or remove it.")


def check_no_frame_is_left_out(folder: Path, frames: list[str], other_names: list[str]) -> None:
    """Refuse a file that is named like the frames, if no picture that can be read has its name."""
    stems = {name.lower().rpartition(".")[0] for name in frames}
    series = INTEGER.sub("/", min(stems)) if stems else None
    for name in sorted(other_names):
        match = UNREADABLE.fullmatch(name.lower())
        if match is None or match[1] in stems:
            continue
        pattern = INTEGER.sub("/", match[1])
        if pattern == series or (series is None and "/" in pattern):
            cause = f"{folder / name} is named like a frame, and is no picture that can be read"
            raise UserError(f"{cause}; finish copying it, convert it to png, or remove it.")
