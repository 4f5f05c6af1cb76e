"""Video files, read as a player shows them: the times of the frames, and their pixels."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from support.errors import UserError
from support.reading.images import MAX_PIXELS

# Those in the second line cannot be read, but must get an error and not be passed over.
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".webm", ".mkv", ".avi", ".gif"),
    *(".mpg", ".mpeg", ".mts", ".wmv", ".flv"),
)
CONTAINERS = "mov,matroska,avi,gif"  # that FFmpeg may read. A playlist could open files or URLs.
TRUNCATION_WARNINGS = "ended prematurely|partial file|Packet corrupt|reached eof"  # FFmpeg's


class Span(NamedTuple):
    """A part of a recording, in seconds."""

    start: float
    end: float


WHOLE = Span(-math.inf, math.inf)


class Video(NamedTuple):
    """An open file, and the stream in it that is the video."""

    container: InputContainer
    stream: VideoStream

    def seconds(self, timestamp: int) -> float:
        """A timestamp of the stream, as the time that a player shows."""
        start = (self.container.start_time or 0) / av.time_base
        return timestamp * float(self.stream.time_base or 0) - start


class Packet(NamedTuple):
    """What the container says of a frame, without decoding it."""

    time: float  # NaN if it has none
    is_key: bool  # whether it can be decoded without the frames before it
    is_discarded: bool  # a trimmed video holds frames that it does not show


@contextmanager
def open_video(path: Path, span: Span | None, codecs: bool = True) -> Iterator[Video]:
    """Open a video at a key frame before the span. Without `codecs` that is ten times quicker."""
    options = {"format_whitelist": CONTAINERS}
    if not codecs:
        options["codec_whitelist"] = "none"

    try:
        with av.open(path, container_options=options) as container:
            stream = find_stream(container, path, options)
            if span and span.start > 1:
                # A second early, because frames are not stored in the order that they are shown.
                offset = int((span.start - 1) * av.time_base)
                container.seek((container.start_time or 0) + offset)
            yield Video(container, stream)
    except (av.FFmpegError, EOFError):
        kinds = "an mp4, mov, webm, mkv, avi or gif"
        raise UserError(f"{path} is damaged, truncated, or not {kinds}.") from None


def find_stream(container: InputContainer, path: Path, options: dict[str, str]) -> VideoStream:
    """The first video stream that is no cover picture."""
    streams = []
    for stream in container.streams.video:
        if stream.disposition.attached_pic not in stream.disposition:
            streams.append(stream)

    if len(streams) > 1:  # a cover may not be marked as one, but it has only one packet
        with av.open(path, container_options=options) as again:
            packets = islice(again.demux(), 500)
            counts = Counter(packet.stream_index for packet in packets if packet.size)
        streams = [stream for stream in streams if counts[stream.index] > 1] or streams

    if not streams or not streams[0].time_base or not streams[0].cctx:
        raise UserError(f"{path} holds no video, or is truncated.")
    return streams[0]


def decode(path: Path, span: Span | None) -> Iterator[tuple[float, av.VideoFrame]]:
    """A video's frames with their times, from a little before the span."""
    with open_video(path, span) as video:
        codec = video.stream.cctx
        codec.thread_count = 1
        # Most decoders hide damage unless they are told to fail. H.264's marks the frame, and if
        # told to fail, would do so on a healthy frame that depends on one before the seek.
        on_damage = "0" if codec.name == "h264" else "explode"
        codec.options = {"max_pixels": str(MAX_PIXELS), "err_detect": on_damage}

        previous_time = -math.inf
        for frame in video.container.decode(video.stream):
            time = video.seconds(frame.pts or 0)
            if frame.is_corrupt:
                raise UserError(f"{path} is damaged at {time:.2f} s.")
            if span and time <= previous_time:
                raise UserError(f"{path} has no true timestamps to cut it by; convert it to mp4.")
            previous_time = time

            pixel_aspect = video.stream.sample_aspect_ratio
            if pixel_aspect and pixel_aspect != 1:  # television's pixels are not square
                width = round(frame.width * float(pixel_aspect))
                frame = frame.reformat(width=width, format="rgb24")
            yield time, frame


def upright(frame: av.VideoFrame) -> np.ndarray:
    """A frame's RGB pixels, turned and mirrored as its display matrix says."""
    pixels = frame.to_ndarray(format="rgb24")
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if not matrix:
        return np.ascontiguousarray(pixels)

    # The pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5]
    x_direction = a
    y_direction = d
    if abs(b) > abs(a):  # a quarter turn
        pixels = pixels.swapaxes(0, 1)
        x_direction = c
        y_direction = b

    if x_direction < 0:
        pixels = pixels[:, ::-1]
    if y_direction < 0:
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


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
    if len(gaps) > 0 and times[0] >= first_key and gaps.min() > np.median(gaps) / 2:
        return times

    # Otherwise some may be hidden frames, or ones whose key frame was cut off. Decoding tells.
    frames = islice(decode(path, span), len(packets))
    return np.sort([time for time, _ in frames])


def list_packets(path: Path, span: Span | None) -> list[Packet]:
    """The packets from before the span to a second after it. A truncated file is refused."""
    # To seek takes the time at which the file starts, and only an mp4 tells that without a codec.
    needs_codecs = span is not None and path.suffix != ".mp4"
    end = (span or WHOLE).end

    packets = []
    with ffmpeg_warnings() as warnings, open_video(path, span, needs_codecs) as video:
        for packet in video.container.demux(video.stream):
            if not packet.size:
                continue
            time = math.nan if packet.pts is None else video.seconds(packet.pts)
            packets.append(Packet(time, packet.is_keyframe, packet.is_discard))
            if video.seconds(packet.dts or 0) > end + 1:
                break

        seems_empty = not packets and span is None
        if re.search(TRUNCATION_WARNINGS, str(warnings)) or ends_early(video, path, seems_empty):
            raise UserError(f"{path} is truncated; copy or download it again.")
    return packets


def ends_early(video: Video, path: Path, seems_empty: bool) -> bool:
    """The signs of a truncated file that FFmpeg gives no warning of."""
    declared_frames = video.stream.frames
    if video.container.format.name == "avi":  # whose duration is counted in frames
        return (video.stream.duration or 0) < declared_frames
    if seems_empty and declared_frames:
        return True
    if video.container.format.name == "gif":
        return b"\0;" not in path.read_bytes()[-8:]  # the trailer that ends a GIF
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
