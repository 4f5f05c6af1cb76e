"""Clips as people record them: a video file, part of one or a folder of frames in, RGB frames as a player shows out."""

import contextlib, dataclasses, decimal, hashlib, io, math, os, re, struct
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any
import av
import kornia_rs
import numpy as np
from PIL import Image, ImageOps
from support.cli import UserError, first_line
from support.files import cached

IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")
VIDEOS = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".gif", ".3gp", ".mpg", ".mpeg", ".mts", ".wmv", ".flv")
CONTAINERS = "mov,matroska,avi,gif"  # those that FFmpeg may read. A playlist could open other files or URLs.
MAX_PIXELS = 8192 * 8192
ROUNDING = 0.001  # of a time in a table, or in a webm file


@dataclasses.dataclass(eq=False)
class Clip:
    name: str
    path: Path
    text: str = ""
    split: str = ""
    where: str = ""  # the file and row that list it
    span: tuple[float, float] | None = None  # the seconds at which it starts and ends, if it is part of a recording
    fps: float | None = None  # `open` measures a video's. Frames have none, unless they are told it.
    frames: int = 0  # T: what the annotation says, if anything, until `open` counts them
    times: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))  # of each frame
    pixels: np.ndarray | None = None  # uint8 (T, height, width, 3), for a clip that is in no file
    stamp: int = 0  # see `content_stamp`
    problem: str = ""

    def checked(self, cache: dict | None = None, decode: bool = False) -> "Clip":
        """Find its frames, or else its problem. Damage inside a file shows only if they are decoded."""
        try:
            if not len(self.times):
                self.open(cache)
            for _ in read_frames(self) if decode else ():
                pass
        except (UserError, OSError) as error:
            self.frames, self.problem = 0, f"{self.where}: {first_line(error)}".removeprefix(": ")
        return self

    def open(self, cache: dict | None = None) -> None:
        start, end = self.span or (-math.inf, math.inf)
        if self.pixels is not None or self.path.is_dir():
            if self.span and not self.fps:
                raise UserError(f"{self.path} is a folder of frames, so its start and end need --fps.")
            times = np.arange(len(frame_names(self.path) if self.pixels is None else self.pixels)) / (self.fps or 1)
        elif not self.path.is_file():
            raise UserError(f"{self.path} is missing.")
        else:
            times = np.frombuffer(cached(cache, [self.path], self.span, lambda: timestamps(self).tobytes()))
            gaps = np.diff(times)
            self.fps = round(1 / gaps[gaps <= 1.5 * np.median(gaps)].mean(), 3) if gaps.all() and len(gaps) else None
        first, last = np.searchsorted(times, [start - ROUNDING, end - ROUNDING])
        is_held = 0 < first < len(times) and start + 1.5 / (self.fps or 25) < times[first] and start < end
        self.times = times[first - is_held : last]  # at a varying rate, an earlier frame may still be on screen
        # A caption's end is often rounded up, so it may lie a frame past that of the video.
        if self.span and (not len(self.times) or math.inf > end > times[-1] + 2 / (self.fps or 25) + ROUNDING):
            raise UserError(f"{start:g} to {end:g} s is not within {self.path}.")
        if not len(self.times):
            raise UserError(f"{self.path} is empty.")
        if len(self.times) < self.frames:
            raise UserError(f"{self.path} has {len(self.times)} of its {self.frames} frames.")
        self.frames = len(self.times)

    def at_rate(self, fps: float | None) -> list[int]:
        """The frame that is on screen at each tick of that rate. All of them, if either rate is unknown."""
        if not (fps and self.fps):
            return list(range(self.frames))
        (start, end), over = self.span or (-math.inf, math.inf), self.times[-1] + 1 / self.fps
        start, end = max(start, self.times[0]), end if math.inf > end > over + 1.5 / self.fps else over
        ticks = start + np.arange(max(1, round((end - start) * fps))) / fps
        return (np.searchsorted(self.times, ticks + 0.49 / max(fps, self.fps)) - 1).tolist()  # allowing for jitter


def frame_names(folder: Path) -> list[str]:
    """A folder's frames, unsorted. Hidden files, other files and an unnumbered picture among frames are left out."""
    names = [name for name in os.listdir(folder) if name[0] != "." and name.lower().endswith(IMAGES)]
    patterns = re.sub(r"[0-9]+", "/", "\0".join(names).lower()).split("\0")
    series = {pattern.rpartition(".")[0] for pattern in set(patterns) if "/" in pattern}
    if len(series) > 1:
        a, b = (name.replace("/", "N") for name in sorted(series)[:2])
        raise UserError(f"{folder} holds more than one series of frames ({a}, {b}); keep one.")
    return [name for name, pattern in zip(names, patterns, strict=True) if "/" in pattern] if series else names


def frame_files(folder: Path) -> list[str]:
    """In the order 1, 2, 10."""

    def in_order(number: str) -> list[str]:
        return sorted(names, key=lambda name: (list(map(decimal.Decimal, re.findall(number, name))), name))

    names = frame_names(folder)
    names = in_order(r"[0-9]+")
    if re.search(r"[0-9]\.[0-9]", "/".join(names)) and names != in_order(r"[0-9]+(?:\.[0-9]+)?"):
        raise UserError(f"the order of the frames in {folder} is unclear (is 0.10 after 0.9?); number them 1, 2, 3.")
    return [os.path.join(folder, name) for name in names]


@contextlib.contextmanager
def open_video(clip: Clip, **options: str) -> Iterator[tuple[Any, Any]]:
    """The container, at a key frame before the clip's start, and the stream that is the video and no cover picture."""
    options["format_whitelist"] = CONTAINERS
    try:
        with av.open(clip.path, container_options=options) as container:
            streams = [s for s in container.streams.video if s.disposition.attached_pic not in s.disposition]
            if len(streams) > 1:
                with av.open(clip.path, container_options=options) as again:
                    counts = Counter(packet.stream_index for packet in islice(again.demux(), 500) if packet.size)
                streams.sort(key=lambda stream: counts[stream.index] < 2)
            if not streams or not streams[0].time_base or not streams[0].cctx:
                raise UserError(f"{clip.path} holds no video, or is truncated.")
            if clip.span and clip.span[0] > 1:  # a second early, because frames are not stored in the order shown
                container.seek((container.start_time or 0) + int((clip.span[0] - 1) * av.time_base))
            yield container, streams[0]
    except (av.FFmpegError, EOFError):
        raise UserError(f"{clip.path} is damaged, truncated, or not an mp4, mov, webm, mkv, avi or gif.") from None


def seconds(pts: Any, container: Any, stream: Any) -> Any:
    """Timestamps as a player shows them."""
    return pts * float(stream.time_base) - (container.start_time or 0) / av.time_base


def decode(clip: Clip) -> Iterator[tuple[float, Any]]:
    """A video's frames with their times, from a little before the clip's start."""
    with open_video(clip) as (container, stream):
        is_h264 = stream.cctx.name == "h264"  # which marks damaged frames, and would fail on a healthy open GOP
        stream.cctx.options = {"max_pixels": str(MAX_PIXELS), "err_detect": "0" if is_h264 else "explode"}
        stream.cctx.thread_count, before = 1, -math.inf
        for frame in container.decode(stream):
            time = seconds(frame.pts or 0, container, stream)
            if frame.is_corrupt:
                raise UserError(f"{clip.path} is damaged at {time:.2f} s.")
            if clip.span and time <= before:
                raise UserError(f"{clip.path} has no true timestamps to cut it by; convert it to mp4.")
            if stream.sample_aspect_ratio and stream.sample_aspect_ratio != 1:  # television's pixels are not square
                frame = frame.reformat(round(frame.width * float(stream.sample_aspect_ratio)), format="rgb24")
            yield (before := time), frame


@contextlib.contextmanager
def ffmpeg_warnings() -> Iterator[list]:
    """Only for a while, because PyAV's logging can deadlock other code's decoding threads."""
    av.logging.set_level(av.logging.WARNING)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as log:
            yield log
    finally:
        av.logging.set_level(None)


def timestamps(clip: Clip) -> np.ndarray:
    """The rising times of a video's frames, from before the clip's start to after its end."""
    (start, end), listed = clip.span or (-math.inf, math.inf), []
    # With no codec allowed, opening is ten times quicker. But only an mp4 file then tells when it starts.
    quick = {"codec_whitelist": "none"} if clip.path.suffix == ".mp4" or not clip.span else {}
    with ffmpeg_warnings() as log, open_video(clip, **quick) as (container, stream):
        for packet in (packet for packet in container.demux(stream) if packet.size):
            time = math.nan if packet.pts is None else seconds(packet.pts, container, stream)
            listed.append((time, packet.is_keyframe, packet.is_discard))  # a trimmed video discards some
            if seconds(packet.dts or 0, container, stream) > end + 1:
                break
        # FFmpeg tells of a truncated file in its log, for AVI by a duration below the header's, and for GIF not at all.
        kind, told = container.format.name, "ended prematurely|partial file|Packet corrupt|reached eof"
        short = (stream.duration or 0) < stream.frames if kind == "avi" else stream.frames and not (listed or clip.span)
        if short or re.search(told, str(log)) or (kind == "gif" and b"\0;" not in clip.path.read_bytes()[-8:]):
            raise UserError(f"{clip.path} is truncated; copy or download it again.")
    first_key = next((time for time, is_key, _ in listed if is_key), math.inf)
    times = np.sort([time for time, _, discarded in listed if not (discarded or time < min(first_key, start - 1))])
    if len(gaps := np.diff(times)) and times[0] >= first_key and gaps.min() > np.median(gaps) / 2:
        return times
    # Some of the packets may be no frames: hidden ones, or ones whose key frame was cut off. Only decoding tells.
    return np.sort([time for time, _ in islice(decode(clip), len(listed))])


def upright(frame: Any) -> np.ndarray:
    """A decoded frame, turned and mirrored as its display matrix says: (x, y) is shown at (a x + c y, b x + d y)."""
    pixels, matrix = frame.to_ndarray(format="rgb24"), frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5] if matrix else (1, 0, 0, 0, 1)
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


def content_stamp(clip: Clip, cache: dict) -> int:
    """A checksum of every byte of a clip's files, and of which part the clip is. Copying and renaming keep it."""
    folder = str(clip.path) if clip.path.is_dir() else ""

    def checksums() -> Iterator[bytes]:
        for name in frame_files(clip.path) if folder else files:
            with open(name, "rb") as file:
                yield hashlib.file_digest(file, "sha256").digest()

    files = [f"{folder}/{name}" for name in sorted(frame_names(clip.path))] if folder else [str(clip.path)]
    whole = cached(cache, files, "content", lambda: hashlib.sha256(b"".join(checksums())).digest())
    part = (round(1000 * clip.times[0]) if clip.span else 0, clip.frames)
    return int.from_bytes(hashlib.sha256(whole + repr(part).encode()).digest()[:8], signed=True)


def read_image(path: str) -> np.ndarray:
    try:
        with open(path, "rb") as file:
            content = file.read()
        if content.startswith(b"\x89PNG") and content[24:26] == b"\x08\x02":  # 8-bit RGB, as in PHOENIX14T
            width, height = struct.unpack(">II", content[16:24])
            if width * height <= MAX_PIXELS and b"eXIf" not in content:
                return kornia_rs.io.decode_image_png_u8(content, (height, width), "rgb")  # twice Pillow's speed
        with Image.open(io.BytesIO(content), formats=["JPEG", "PNG", "BMP", "WEBP", "TIFF"]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError("it is over 8192 x 8192 pixels")
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16"):  # Pillow would clip 16-bit grey to white
                return (np.array(image) >> 8).astype(np.uint8)[..., None].repeat(3, axis=2)
            return np.array(image if image.mode == "RGB" else image.convert("RGB"))
    except Exception as error:  # kornia_rs raises nothing more specific
        cause = "" if isinstance(error, Image.UnidentifiedImageError) else f" ({first_line(error)})"
        raise UserError(f"{path} cannot be read as a picture{cause}.") from None


def read_frames(clip: Clip, indices: Sequence[int] | None = None) -> Iterator[np.ndarray]:
    """Yield uint8 (height, width, 3) frames, one at a time: all, or those at `indices`, which rise and may repeat."""
    indices = range(clip.frames) if indices is None else indices
    if clip.pixels is not None:
        yield from (np.array(clip.pixels[t]) for t in indices)
    elif clip.path.is_dir():
        if len(files := frame_files(clip.path)[round(clip.times[0] * (clip.fps or 1)) :]) < clip.frames:
            raise UserError(f"{clip.path} has lost frames since it was opened.")
        yield from (read_image(files[t]) for t in indices)
    else:
        frames, frame = (x for time, x in decode(clip) if not clip.span or time >= clip.times[0]), None
        for before, t in pairwise([-1, *indices]):
            for _ in range(t - before):
                frame = next(frames, frame)  # if the last packets were no frames, a player holds the one before
            if frame is None:
                raise UserError(f"{clip.path} has no frame that can be decoded.")
            yield upright(frame)
