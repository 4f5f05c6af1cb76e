"""Signs that a video's file has lost a part. FFmpeg often passes over that in silence."""

import mmap
import re
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from support.reading import structure
from support.reading.video import PAUSE, Video

TRUNCATION_WARNINGS = "ended prematurely|partial file|Packet corrupt|reached eof"  # FFmpeg's
DAMAGE_WARNINGS = (
    "invalid as first byte|exceeds containing master"  # webm
    "|CRC mismatch"  # ogv
    "|duplicated MOOV"  # two joined mp4s
    "|Packet mismatch"  # flv
    "|packet_obj_size|asf skip"  # wmv
)
STREAMED_AVI = 2**30  # frames. FFmpeg declares so many when it writes to a pipe.
MAX_OGG_PAGE = 2**16  # bytes
MAX_ZEROS = 4095  # in a row. A failed copy leaves whole blocks of them.


class Found(NamedTuple):
    """What a pass over all of a file's packets has found."""

    frames: int
    times: list[float]  # of those that are shown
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
            return (video.stream.duration or 0) < frames_of_avi(video)
        case "gif":
            return b"\0;" not in last_bytes(path, 8)  # the trailer that ends a GIF
        case "ogg":
            last_page = last_bytes(path, MAX_OGG_PAGE).rpartition(b"OggS")[2]
            return len(last_page) < 2 or not last_page[1] & 4  # the flag for the end of a stream
    return False


def has_lost_a_part(video: Video, path: Path, found: Found) -> bool:
    if video.stream.frames and not found.frames:
        return True

    lacks_listed_frames = found.frames < found.listed_frames
    match video.container.format.name.partition(",")[0]:
        case "avi":  # its last frame may be held long
            declared = frames_of_avi(video) * float(video.stream.time_base or 0)
            return found.seconds < declared - 0.1 and lacks_listed_frames
        case "mov":  # to join a part of another codec, FFmpeg writes empty frames
            return lacks_listed_frames or not structure.mp4_is_whole(path, has_pause(found.times))
        case "mxf":  # whose duration is counted in frames. With more, a second file was joined on.
            return bool(video.stream.duration) and found.frames != video.stream.duration
        case "asf":
            return not structure.wmv_is_whole(path)
        case "gif":
            return not structure.gif_is_whole(path)
        case "flv":  # whose sound may be plain zeros
            has_hole = has_pause(found.times) and has_zeros(path)
            return has_hole or stops_early(video, path, found)
        case "mpegts":
            return has_zeros(path)
    return False


def frames_of_avi(video: Video) -> int:
    """How many it declares, or 0."""
    return 0 if video.stream.frames == STREAMED_AVI else video.stream.frames


def stops_early(video: Video, path: Path, found: Found) -> bool:
    """Well before its declared length, or with more left of the file than a short index."""
    declared = (video.container.duration or 0) / av.time_base
    size = path.stat().st_size
    return found.seconds < declared - 0.5 or size - found.position > max(size / 4, 4096)


def has_pause(times: list[float]) -> bool:
    gaps = np.diff(np.sort(times))
    return len(gaps) > 0 and bool(gaps.max() > PAUSE * np.median(gaps))


def has_zeros(path: Path) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(bytes(MAX_ZEROS + 1)) >= 0


def last_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - count))
        return file.read()
