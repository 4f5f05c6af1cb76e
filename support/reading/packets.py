"""What a video's packets tell without decoding: its frames' times, and whether any are lost."""

import math
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from support.errors import UserError
from support.reading.pictures import FIRST_FIELD
from support.reading.video import WHOLE, Span, Video, decode, open_video

TRUNCATION_WARNINGS = "ended prematurely|partial file|Packet corrupt|reached eof"  # FFmpeg's
# Two for a damaged webm, one for a damaged ogv, and one for two joined mp4s.
DAMAGE_WARNINGS = "invalid as first byte|exceeds containing master|CRC mismatch|duplicated MOOV"
MAX_OGG_PAGE = 2**16  # bytes


class Packet(NamedTuple):
    """What the container says of a frame, without decoding it."""

    time: float  # NaN if it has none, or if that may be no frame's
    is_key: bool  # whether it can be decoded without the frames before it
    is_discarded: bool  # a trimmed video holds frames that it does not show


def timestamps(path: Path, span: Span | None) -> np.ndarray:
    """The rising times of a video's frames, from before the span to after it."""
    packets = list_packets(path, span)
    key_times = [packet.time for packet in packets if packet.is_key]
    first_key = key_times[0] if key_times else math.inf

    # A packet without a time is kept: its NaN fails the test below, so that decoding decides.
    earliest = min(first_key, (span or WHOLE).start - 1)
    shown = [packet for packet in packets if not (packet.is_discarded or packet.time < earliest)]
    times = np.sort([packet.time for packet in shown])

    # Usually each packet is a frame, and then the times start at a key frame and are well apart.
    gaps = np.diff(times)
    are_well_apart = len(gaps) > 0 and gaps.min() > np.median(gaps) / 2
    if are_well_apart and times[0] >= first_key:
        return times

    # Otherwise some may be hidden frames, or ones whose key frame was cut off. Decoding tells.
    decoded_times = []
    for frame in decode(path, span):
        decoded_times.append(frame.time)
        if frame.time > (span or WHOLE).end + 1:
            break
    return np.sort(decoded_times)


def list_packets(path: Path, span: Span | None) -> list[Packet]:
    """The packets from before the span to a second after it. A truncated file is refused."""
    # To seek takes the time at which the file starts, and only an mp4 tells that without a codec.
    needs_codecs = span is not None and path.suffix != ".mp4"
    end = (span or WHOLE).end

    packets = []
    reached = 0.0  # the seconds up to which any stream goes, the sound's too
    position = 0  # the byte up to which any goes
    with ffmpeg_warnings() as warnings, open_video(path, span, needs_codecs) as video:
        indexed = len(video.stream.index_entries)  # the frames that the file itself lists
        may_be_fields = video.stream.cctx.field_order in FIRST_FIELD  # two packets to a frame
        for packet in video.container.demux():
            if not packet.size:
                continue
            position = max(position, (packet.pos or 0) + packet.size)
            packet_end = (packet.pts or packet.dts or 0) + (packet.duration or 0)
            reached = max(reached, packet_end * float(packet.time_base or 0))
            if packet.stream_index != video.stream.index:
                continue

            time = math.nan
            if packet.pts is not None and not video.is_mpg and not may_be_fields:
                time = video.seconds(packet.pts)
            packets.append(Packet(time, packet.is_keyframe, packet.is_discard))
            if not packet.is_discard and video.seconds(packet.dts or 0) > end + 1:
                break

        seems_empty = not packets and span is None
        is_short = span is None and stops_before_its_length(video, reached, len(packets) >= indexed)
        is_partly_unread = span is None and has_unread_part(video, path, position)
        is_broken = is_short or is_partly_unread or starts_again(packets)
        if is_broken or is_truncated(video, path, str(warnings), seems_empty):
            advice = "copy it again, or if it was joined from parts, let FFmpeg encode them as one"
            raise UserError(f"{path} is truncated or damaged; {advice}.")
    return packets


def starts_again(packets: list[Packet]) -> bool:
    """A key frame is shown after all the frames before it, unless it begins a second file."""
    latest = -math.inf
    for packet in packets:
        if packet.is_discarded:
            continue
        if packet.is_key and packet.time < latest:
            return True
        latest = max(latest, packet.time)
    return False


def stops_before_its_length(video: Video, reached: float, has_all_listed: bool) -> bool:
    """For the containers in which FFmpeg gives no warning of a loss."""
    kind = video.container.format.name
    if kind == "avi":  # a frame's time is its place, so one that is lost moves the later ones up
        declared = video.stream.frames * float(video.stream.time_base or 0)
        return reached < declared - 0.1 and not has_all_listed  # its last frame may be held long
    if kind.startswith("mov"):  # to join a part of another codec, FFmpeg writes empty frames
        return not has_all_listed
    if kind not in ("asf", "flv", "mxf"):
        return False
    if video.container.duration is None:  # FFmpeg drops that of a wmv file that is too small for it
        return kind == "asf"
    return reached < video.container.duration / av.time_base - 0.5


def has_unread_part(video: Video, path: Path, position: int) -> bool:
    """FFmpeg may pass in silence over the zeros of a failed copy, or over a second joined file."""
    kind = video.container.format.name
    if kind in ("asf", "flv"):  # which keep only a short index after their last packet
        size = path.stat().st_size
        return size - position > max(size / 4, 4096)
    if kind.startswith("mov"):
        return has_lost_fragments(path)
    if kind not in ("gif", "mpegts"):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(bytes(4096)) >= 0  # neither has so many in a row of its own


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


def is_truncated(video: Video, path: Path, warnings: str, seems_empty: bool) -> bool:
    """Whether the file has lost frames."""
    if re.search(DAMAGE_WARNINGS, warnings):
        return True
    # A browser's recording declares no length, and may stop anywhere.
    if video.container.format.name == "matroska,webm" and video.container.duration is None:
        return False
    if re.search(TRUNCATION_WARNINGS, warnings):
        return True

    # FFmpeg gives no warning of these.
    declared_frames = video.stream.frames
    if video.container.format.name == "avi":  # whose duration is counted in frames
        return (video.stream.duration or 0) < declared_frames
    if seems_empty and declared_frames:
        return True
    if video.container.format.name == "gif":
        return b"\0;" not in last_bytes(path, 8)  # the trailer that ends a GIF
    if video.container.format.name == "ogg":
        last_page = last_bytes(path, MAX_OGG_PAGE).rpartition(b"OggS")[2]
        return len(last_page) < 2 or not last_page[1] & 4  # the flag for the end of a stream
    return False


def last_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - count))
        return file.read()


@contextmanager
def ffmpeg_warnings() -> Iterator[list[tuple[int, str, str]]]:
    """Collect them only for a while: PyAV's logging can deadlock other code's decoding threads."""
    av.logging.set_level(av.logging.WARNING)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as warnings:
            yield warnings
    finally:
        av.logging.set_level(None)
