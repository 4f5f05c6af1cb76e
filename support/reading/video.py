"""Video files, read as a player does: their frames, and the time at which each is shown."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile, islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from support.errors import UserError
from support.reading import pictures
from support.reading.images import MAX_PIXELS

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".webm", ".mkv", ".avi", ".gif"),
    *(".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".wmv", ".asf", ".flv", ".ogv", ".mxf"),
    *(".qt", ".3g2", ".f4v", ".divx", ".mpe", ".m2t", ".mod", ".tod"),
)
# FFmpeg's names for those. It would read playlists too, which could open other files or URLs.
CONTAINERS = "mov,matroska,avi,gif,mpeg,mpegts,asf,flv,ogg,mxf"
SIDE_BY_SIDE = 1
TOP_AND_BOTTOM = 2
PAUSE = 1.5  # times the usual step between frames. Rounded times, as 0, 33, 67, differ by less.
MAX_GUESSING_ERROR = 0.25  # seconds. A frame of an mpg that comes still later follows a pause.
SEEK_AFTER = 1  # seconds. A range that starts sooner is decoded from the first frame.


class Span(NamedTuple):
    """A part of a recording, in seconds."""

    start: float
    end: float


WHOLE = Span(-math.inf, math.inf)


class Video(NamedTuple):
    """An open file, and the stream in it that is the video."""

    container: InputContainer
    stream: VideoStream
    start: float  # the seconds in its timestamps at which a player shows 0:00

    def seconds(self, timestamp: int, unit: av.AVRational | None = None) -> float:
        """A timestamp as the time that a player shows. Its unit is by default the stream's."""
        return timestamp * float(unit or self.stream.time_base or 0) - self.start

    @property
    def is_mpg(self) -> bool:
        """Such a file stores the times of only some frames, and FFmpeg guesses the others."""
        return self.container.format.name == "mpeg"

    @property
    def is_h264_avi(self) -> bool:
        """FFmpeg guesses such frames' times wrongly. Each is shown when it leaves the decoder."""
        return self.container.format.name == "avi" and self.stream.cctx.name == "h264"

    def timestamp_of(self, frame: av.VideoFrame) -> int | None:
        return frame.dts if self.is_h264_avi else frame.pts


class Opening(NamedTuple):
    """What the codec says at a video's first frame, which a seek passes by."""

    matrix: bytes | None  # H.264 may say only there how to turn the frames
    pixel_aspect: av.AVRational | None


class Frame(NamedTuple):
    time: float
    decoded: av.VideoFrame
    display: pictures.Display

    def pixels(self) -> np.ndarray:
        return pictures.as_shown(self.decoded, self.display)


@contextmanager
def open_video(path: Path, span: Span | None, codecs: bool = True) -> Iterator[Video]:
    """Open a video at a key frame before the span. Without `codecs` that is ten times quicker."""
    options = {"format_whitelist": CONTAINERS}
    if not codecs:
        options["codec_whitelist"] = "none"

    try:
        with av.open(path, container_options=options) as container:
            stream = find_stream(container, path, options)
            start = (container.start_time or 0) / av.time_base
            if container.format.name == "avi":
                start += avi_delay(path, options)
            video = Video(container, stream, start)
            if codecs:
                prepare_decoder(stream)
            if span and video.is_mpg:
                raise cannot_be_cut(path)
            if span and span.start > SEEK_AFTER:
                seek_before(video, span.start, codecs)
            yield video
    except (av.FFmpegError, EOFError):
        kinds = "an mp4, mov, webm, mkv, avi, gif, mpg, mts, wmv, flv, ogv or mxf"
        if path.suffix.lower() not in VIDEO_SUFFIXES:
            raise UserError(f"{path} is no clip: give a folder of frames, or {kinds}.") from None
        raise UserError(f"{path} is damaged, truncated, or not {kinds}.") from None


def avi_delay(path: Path, options: dict[str, str]) -> float:
    """An AVI stores only when to decode each frame. A codec that reorders them holds some back."""
    with av.open(path, container_options=options) as container:
        stream = find_stream(container, path, options)
        first, *later = islice(container.demux(stream), 10)
        # The first frame may be shown for long, so the step is taken from the others.
        steps = np.diff([packet.dts for packet in later if packet.dts is not None])
        if len(steps) == 0:
            return 0.0
        return stream.cctx.reorder_depth * int(steps.min()) * float(first.time_base or 0)


def cannot_be_cut(path: Path) -> UserError:
    return UserError(f"{path} has no true timestamps to cut it by; encode it again as mp4.")


def cannot_place_pause(path: Path) -> UserError:
    cause = f"{path} has a pause, and no true timestamps to tell which frame is held in it"
    return UserError(f"{cause}; encode the original recording as mp4.")


def seek_before(video: Video, time: float, codecs: bool) -> None:
    """Go to a key frame that is shown before this time, or else to the start.

    A seek may end between key frames, or in a part that an editor has cut out.
    """
    lead = 1  # seconds. There must be some, as frames are not stored in the order they are shown.
    while True:
        seek(video.container, time - lead)
        if first_time_shown(video, codecs) <= time or lead > time + 1:
            break
        lead *= 4
    seek(video.container, time - lead)


def seek(container: InputContainer, time: float) -> None:
    """To reach its first frame, an mts file needs a time before its start. An AVI refuses one."""
    start = container.start_time or 0
    try:
        container.seek(start + int(time * av.time_base))
    except av.PermissionError:
        container.seek(start)


def first_time_shown(video: Video, codecs: bool) -> float:
    """From here on. Without `codecs`, each packet that is not cut out is taken for a frame.

    It is infinite if the stream builds its picture up over many frames, which can leave flaws.
    """
    if codecs:
        frame = next_frame(video)
        timestamp = video.timestamp_of(frame) if frame and frame.key_frame else None
        return math.inf if timestamp is None else video.seconds(timestamp)
    for packet in from_first_key_frame(video):
        if not packet.is_discard:
            return video.seconds(packet.pts or packet.dts or 0)
    return math.inf


def next_frame(video: Video) -> av.VideoFrame | None:
    """None if decoding cannot start here."""
    with suppress(av.InvalidDataError):
        for packet in from_first_key_frame(video):
            for frame in video.stream.decode(packet):
                return frame
    return None


def from_first_key_frame(video: Video) -> Iterator[av.Packet]:
    """The coming packets. Those before a key frame cannot be decoded."""
    return dropwhile(lambda packet: not packet.is_keyframe, video.container.demux(video.stream))


def find_stream(container: InputContainer, path: Path, options: dict[str, str]) -> VideoStream:
    """The video stream that a player shows: the only one or the default, but no cover."""
    streams = []
    for stream in container.streams.video:
        if stream.disposition.attached_pic not in stream.disposition:
            streams.append(stream)

    if len(streams) > 1:  # a cover may not be marked as one, but it has only one packet
        with av.open(path, container_options=options) as again:
            packets = islice(again.demux(), 500)
            counts = Counter(packet.stream_index for packet in packets if packet.size)
        streams = [stream for stream in streams if counts[stream.index] > 1] or streams

    if len(streams) > 1:
        streams = [stream for stream in streams if stream.disposition.default in stream.disposition]
        if len(streams) != 1:  # some players would take the first, and others the largest
            cause = f"{path} has several video tracks, and no single one is the default"
            raise UserError(f"{cause}; keep one, as `ffmpeg -i IN -map 0:v:0 -c copy OUT` does.")
    if not streams or not streams[0].time_base or not streams[0].cctx:
        raise UserError(f"{path} holds no video, or is truncated.")
    return streams[0]


def opening_of(video: Video, frame: av.VideoFrame | None, path: Path) -> Opening:
    matrix = matrix_of(frame, path) if frame else None
    return Opening(matrix, video.stream.cctx.sample_aspect_ratio)


def read_opening(path: Path) -> Opening:
    with open_video(path, None) as video:
        return opening_of(video, next_frame(video), path)


def decode(path: Path, span: Span | None) -> Iterator[Frame]:
    """A video's frames, from a little before the span."""
    with open_video(path, span) as video:
        previous_time = -math.inf
        step = 0.0  # the seconds for which the previous frame is shown
        margins = video.stream.cctx.coded_side_data.get("frame_cropping")
        opening = read_opening(path) if span and span.start > SEEK_AFTER else None
        matrix = opening.matrix if opening else None
        field_order = video.stream.cctx.field_order
        for frame in pictures.deinterlaced(decode_packets(video, path), field_order):
            time = video.seconds(frame.pts or 0, frame.time_base)
            if step and video.is_mpg and time > previous_time + step + MAX_GUESSING_ERROR:
                raise cannot_place_pause(path)
            if step and (frame.pts is None or video.is_mpg):
                time = previous_time + step
            if span and time < previous_time:
                raise cannot_be_cut(path)
            previous_time = time
            step = frame.duration * float(frame.time_base or 0)
            if not step or video.is_h264_avi:  # which may count in far smaller steps
                step = 1 / float(video.stream.guessed_rate or 25)
            check_has_one_view(frame, path)

            # Only the codec tells of a change, as when television switches from 4:3 to 16:9.
            # Until then, a container other than MPEG's may overrule it.
            opening = opening or opening_of(video, frame, path)
            pixel_aspect = video.stream.cctx.sample_aspect_ratio
            is_mpeg = video.container.format.name in ("mpeg", "mpegts")
            if pixel_aspect == opening.pixel_aspect and not is_mpeg:
                pixel_aspect = video.stream.sample_aspect_ratio

            # H.264 may give this only with a key frame, and it then holds for those that follow.
            matrix = matrix_of(frame, path) or matrix
            yield Frame(time, frame, pictures.Display(pixel_aspect, margins, matrix))


def check_has_one_view(frame: av.VideoFrame, path: Path) -> None:
    """The middle of a 3D video's frame is the seam between its two pictures."""
    stereo = frame.side_data.get("STEREO3D")  # FFmpeg's AVStereo3D, which starts with the layout
    if stereo and bytes(stereo)[0] in (SIDE_BY_SIDE, TOP_AND_BOTTOM):
        advice = "keep one, with FFmpeg's filter stereo3d"
        raise UserError(f"{path} is a 3D video, with a picture for each eye; {advice}.")


def matrix_of(frame: av.VideoFrame, path: Path) -> bytes | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if 1 < frame.rotation % 90 < 89:  # it is cut to whole degrees, so 90 may come as 89
        cause = f"{path} is to be shown turned by about {frame.rotation} degrees"
        raise UserError(f"{cause}, and only quarter turns are made; encode it again with FFmpeg.")
    return bytes(matrix) if matrix else None


def prepare_decoder(stream: VideoStream) -> None:
    codec = stream.cctx
    codec.thread_count = 1
    # Most decoders hide damage unless they are told to fail. H.264's marks the frame, and if told
    # to fail, would do so on a healthy frame that depends on one before the seek.
    on_damage = "0" if codec.name == "h264" else "explode"
    codec.options = {
        "max_pixels": str(MAX_PIXELS),
        "err_detect": on_damage,
        "flags": "+unaligned",  # or the decoder may leave in a left margin that the stream crops
    }


def decode_packets(video: Video, path: Path) -> Iterator[av.VideoFrame]:
    for packet in from_first_key_frame(video):
        for frame in video.stream.decode(packet):
            if frame.is_corrupt:
                raise UserError(f"{path} is damaged at {video.seconds(frame.pts or 0):.2f} s.")
            frame.pts = video.timestamp_of(frame)
            yield frame
