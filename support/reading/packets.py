"""What a video's packets tell without decoding: its frames' times, and their checksum."""

import hashlib
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from support.errors import UserError
from support.reading import damage, structure
from support.reading.pictures import FIRST_FIELD
from support.reading.video import WHOLE, Span, decode, open_video

MAX_UNDECODED = 2  # frames, that a clip may lack at its start or its end
# FFmpeg's filters that leave out a codec's headers, which an mts has with every key frame.
ONLY_PICTURES = {"h264": "filter_units=pass_types=1-5", "hevc": "filter_units=pass_types=0-31"}


class Packet(NamedTuple):
    """What the container says of a frame, without decoding it."""

    time: float  # NaN if it has none, or if that may be no frame's
    duration: float  # in seconds. It is 0 if the file does not say.
    is_key: bool  # whether it can be decoded without the frames before it
    is_discarded: bool  # a trimmed video holds frames that it does not show


def timestamps(path: Path, span: Span | None) -> tuple[np.ndarray, float]:
    """The rising times of a video's frames around the span, and the end of the last one."""
    packets = list_packets(path, span)
    check_starts_at_key_frame(packets, path)
    times = times_of_frames(packets, path, span)

    last = times.max(initial=0)
    ends = [packet.time + packet.duration for packet in packets if packet.time == last]
    return times, max(ends, default=last)


def times_of_frames(packets: list[Packet], path: Path, span: Span | None) -> np.ndarray:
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


def check_starts_at_key_frame(packets: list[Packet], path: Path) -> None:
    """Frames before the first key frame cannot be decoded, so the clip would lack its start."""
    before = takewhile(lambda packet: not packet.is_key, packets)
    lost = [packet for packet in before if not packet.is_discarded]
    if len(lost) > MAX_UNDECODED:
        cause = f"{path} starts between key frames, so its first {len(lost)} cannot be decoded"
        advice = "cut it again without `-c copy`, or to do without them, let FFmpeg encode it again"
        raise UserError(f"{cause}; {advice}.")


def list_packets(path: Path, span: Span | None) -> list[Packet]:
    """The packets from before the span to a second after it. A truncated file is refused."""
    # To seek takes the time at which the file starts, and only an mp4 tells that without a codec.
    needs_codecs = span is not None and path.suffix != ".mp4"
    start, end = span or WHOLE

    packets: list[Packet] = []
    reached = 0.0  # the seconds up to which any stream goes, the sound's too
    position = 0  # the byte up to which any goes
    with ffmpeg_warnings() as warnings, open_video(path, span, needs_codecs) as video:
        if video.container.format.name.startswith("mov") and structure.mp4_changes_speed(path):
            cause = f"{path} is marked to play at another speed, which FFmpeg does not follow"
            raise UserError(f"{cause}; export it from its editor so that it is encoded again.")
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
            is_early = video.seconds(packet.pts or packet.dts or 0) < start
            if is_early and not packets and not packet.is_keyframe:  # a seek may end among these
                continue

            time = math.nan
            if packet.pts is not None and not (video.is_mpg or video.is_h264_avi or may_be_fields):
                time = video.seconds(packet.pts)
            duration = (packet.duration or 0) * float(packet.time_base or 0)
            packets.append(Packet(time, duration, packet.is_keyframe, packet.is_discard))
            if not packet.is_discard and video.seconds(packet.dts or 0) > end + 1:
                break

        is_broken = (
            starts_again(packets)
            or damage.ffmpeg_reports_loss(video, str(warnings))
            or damage.has_lost_its_end(video, path)
        )
        if span is None and not is_broken:
            times = [packet.time for packet in packets if not packet.is_discarded]
            found = damage.Found(len(packets), times, indexed, reached, position)
            is_broken = damage.has_lost_a_part(video, path, found)
        if is_broken:
            advice = "copy it again, or if it was joined from parts, let FFmpeg encode them as one"
            raise UserError(f"{path} is truncated or damaged; {advice}.")
    return packets


def digest(path: Path) -> bytes:
    """Of a video's encoded frames. A copy with `ffmpeg -c copy` has other bytes, but these."""
    checksums = hashlib.sha256()
    with open_video(path, None, codecs=False) as video:
        filter_name = ONLY_PICTURES.get(video.stream.cctx.name, "null")
        only_pictures = av.BitStreamFilterContext(filter_name, video.stream)
        for packet in video.container.demux(video.stream):
            if not packet.size:  # which the filter would take for the end
                continue
            for picture in only_pictures.filter(packet):
                checksums.update(zlib.crc32(bytes(picture)).to_bytes(4))
    return checksums.digest()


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
