"""Signs that a video's file has lost a part. FFmpeg often passes over that in silence."""

import mmap
import os
import re
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from support.reading.video import Video

TRUNCATION_WARNINGS = "ended prematurely|partial file|Packet corrupt|reached eof"  # FFmpeg's
# Two for a damaged webm, one for a damaged ogv, and one for two joined mp4s.
DAMAGE_WARNINGS = "invalid as first byte|exceeds containing master|CRC mismatch|duplicated MOOV"
MAX_OGG_PAGE = 2**16  # bytes
MAX_ZEROS = 4095  # in a row. A failed copy leaves whole blocks of them.
MAX_PADDING = 16_000  # zeros, that fill up one of a wmv's packets


class Found(NamedTuple):
    """What a pass over all of a file's packets has found."""

    times: list[float]  # of the frames
    listed_frames: int  # in the file's own index
    seconds: float  # up to which any stream goes, the sound's too
    position: int  # the byte up to which any goes


def ffmpeg_reports_loss(video: Video, warnings: str) -> bool:
    if re.search(DAMAGE_WARNINGS, warnings):
        return True
    # A browser's recording declares no length, and may stop anywhere.
    if video.container.format.name == "matroska,webm" and video.container.duration is None:
        return False
    return bool(re.search(TRUNCATION_WARNINGS, warnings))


def has_lost_its_end(video: Video, path: Path) -> bool:
    """The signs that show without a pass over the whole file."""
    match video.container.format.name:
        case "avi":  # whose duration is counted in frames
            return (video.stream.duration or 0) < video.stream.frames
        case "gif":
            return b"\0;" not in last_bytes(path, 8)  # the trailer that ends a GIF
        case "ogg":
            last_page = last_bytes(path, MAX_OGG_PAGE).rpartition(b"OggS")[2]
            return len(last_page) < 2 or not last_page[1] & 4  # the flag for the end of a stream
    return False


def has_lost_a_part(video: Video, path: Path, found: Found) -> bool:
    if video.stream.frames and not found.times:
        return True

    lacks_listed_frames = len(found.times) < found.listed_frames
    match video.container.format.name.partition(",")[0]:
        case "avi":  # its last frame may be held long
            declared = video.stream.frames * float(video.stream.time_base or 0)
            return found.seconds < declared - 0.1 and lacks_listed_frames
        case "mov":  # to join a part of another codec, FFmpeg writes empty frames
            return lacks_listed_frames or has_lost_fragments(path)
        case "mxf":  # whose duration is counted in frames
            return len(found.times) < (video.stream.duration or 0)
        case "asf":  # FFmpeg drops the duration of a wmv file that is too small for it
            has_hole = has_pause(found.times) and has_zeros(path, over=MAX_PADDING)
            return has_hole or video.container.duration is None or stops_early(video, path, found)
        case "flv":  # whose sound may be plain zeros
            has_hole = has_pause(found.times) and has_zeros(path, over=MAX_ZEROS)
            return has_hole or stops_early(video, path, found)
        case "gif" | "mpegts":
            return has_zeros(path, over=MAX_ZEROS)
    return False


def stops_early(video: Video, path: Path, found: Found) -> bool:
    """Well before its declared length, or with more left of the file than a short index."""
    declared = (video.container.duration or 0) / av.time_base
    size = path.stat().st_size
    return found.seconds < declared - 0.5 or size - found.position > max(size / 4, 4096)


def has_lost_fragments(path: Path) -> bool:
    """An mp4 is a row of boxes, each with its size and name. A recorder's has many fragments."""
    is_fragmented = False
    with path.open("rb") as file:
        while len(header := file.read(8)) == 8:
            size = int.from_bytes(header[:4])
            name = header[4:]
            if not name.isalnum():  # no box starts here. In other mp4s that may be a camera's data.
                return is_fragmented
            if size < 8:  # a mark for the last box, or for one of over 4 GB
                break
            is_fragmented = is_fragmented or name == b"moof"
            file.seek(size - 8, os.SEEK_CUR)
    return False


def has_pause(times: list[float]) -> bool:
    gaps = np.diff(np.sort(times))
    return len(gaps) > 0 and bool(gaps.max() > 1.5 * np.median(gaps))


def has_zeros(path: Path, over: int) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(bytes(over + 1)) >= 0


def last_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - count))
        return file.read()
