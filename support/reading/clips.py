"""A clip is a video, a folder of frames, a file of features, a part of one, or an array."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import dropwhile, islice, takewhile
from pathlib import Path

import av
import numpy as np

from support.errors import UserError, first_line
from support.reading import (
    arrays,
    damage,
    frame_choice,
    frame_numbers,
    frame_order,
    images,
    packets,
    video,
)
from support.reading.file_cache import FileCache
from support.reading.video import PAUSE, WHOLE, Span

ROUNDING = 0.001  # seconds, by which a time in a table or in a webm file may be off
USUAL_FPS = 25  # for tolerances, where a clip's own rate is unknown
JITTER = 0.5 / USUAL_FPS  # seconds, by which the steps between frames may differ and count as even
MIN_STEP = 0.015  # seconds, a little less than at 60 frames a second
FPS_IS_UNUSED = "A video is read by its own timestamps: --fps is only for folders and features."


@dataclass(frozen=True, eq=False)
class Entry:
    """A clip as a table or the user names it, before its file has been looked at."""

    name: str
    path: Path
    text: str = ""
    split: str = ""
    where: str = ""  # the file and row that list it
    span: Span | None = None  # if it is only a part of the recording
    fps: float | None = None  # of a folder or an array, if it is known. A video tells its own.
    listed_frames: int = 0  # how many frames the annotation says it has, if it says
    other_path: Path | None = None  # a second file that the name could mean
    pixels: np.ndarray | None = None  # uint8 (T, height, width, 3), for a clip in no file
    footage: tuple[int, int, int] | None = None  # the Stretch that its features were made from

    @property
    def is_features(self) -> bool:
        return arrays.is_array(self.path)

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in video.VIDEO_SUFFIXES

    def error(self, cause: str) -> UserError:
        """An error that starts with the clip's row, if it has one."""
        return UserError(f"{self.where}: {cause}" if self.where else cause)


@dataclass(frozen=True, eq=False, kw_only=True)
class Clip(Entry):
    """An entry whose frames have been found."""

    times: np.ndarray  # of each frame, in seconds
    is_steady: bool = True  # whether those are evenly spaced. A screen recording's are not.
    held_until: float = 0  # seconds, if its last frame has a length of its own, as in many GIFs
    files: list[str] | None = None  # those of its frames, if it is a part of a folder
    doubt: str | None = None  # a sign that its folder lacks frames, or has too many
    # Two checksums, if they were asked for: of the whole video or folder, and of this part of it.
    recording: int = 0
    stamp: int = 0

    @property
    def frames(self) -> int:
        return len(self.times)

    @property
    def extent(self) -> tuple[int, int]:
        """Its first and last frame in the recording: a video's milliseconds, or else indices."""
        scale = (self.fps or 1) if self.path.is_dir() or self.is_features else 1000
        return round(self.times[0] * scale), round(self.times[-1] * scale)

    def at_rate(self, fps: float | None) -> list[int]:
        """The frame on screen at each tick of that rate. All frames, if either rate is unknown."""
        if not fps or not self.fps:
            return list(range(self.frames))

        span = self.span or WHOLE
        start = max(span.start, self.times[0])
        end = self.times[-1] + 1 / self.fps
        shorter_step = 1 / max(fps, self.fps)
        if self.held_until:
            end = min(self.held_until, span.end)
            end = max(end, self.times[-1] + shorter_step)  # so that the last frame gets a tick
        is_off = abs(span.end - end) > tolerance(self.fps, self.is_steady)
        if math.isfinite(span.end) and is_off:  # the last frame stays on screen until then
            end = span.end

        count = max(1, round((end - start) * fps))
        ticks = start + np.arange(count) / fps
        jitter = 0.49 / max(fps, self.fps)  # a frame that is this late still counts as on time
        return (np.searchsorted(self.times, ticks + jitter) - 1).tolist()


def tolerance(fps: float, is_steady: bool) -> float:
    """The seconds by which a part's frames may miss its start or end: one and a half frames.

    At a varying rate, a frame may be held for long, and that says nothing of how exact times are.
    """
    return 1.5 / (fps if is_steady else max(fps, USUAL_FPS))


def open_clip(entry: Entry, cache: FileCache | None = None, stamped: bool = False) -> Clip:
    """Find an entry's frames. Damage inside a file shows only when they are read."""
    if isinstance(entry, Clip):
        return entry
    try:
        return find_frames(entry, cache or FileCache(), stamped)
    except (UserError, OSError) as error:
        raise entry.error(first_line(error)) from None


def find_frames(entry: Entry, cache: FileCache, stamped: bool) -> Clip:
    path = entry.path
    if not entry.name:
        raise UserError("the clip's name is empty.")
    if entry.other_path:
        one = f"{path.name}/" if path.is_dir() else path.name
        raise UserError(f"{entry.name} could be {one} or {entry.other_path.name}; name one.")

    fps = entry.fps
    is_steady = True
    held_until = 0.0
    if entry.pixels is not None:
        paths = []
        all_times = np.arange(len(entry.pixels)) / (fps or 1)
    elif path.is_dir():
        paths = folder_paths(entry, cache)
        all_times = np.arange(len(paths)) / (fps or 1)
    elif path.is_file() and entry.is_features:
        if entry.span and not fps:
            raise UserError(f"{path} is a file of features, so its start and end need --fps.")
        paths = [str(path)]
        all_times = np.arange(len(arrays.open_array(path))) / (fps or 1)
    elif path.is_file():
        paths = [str(path)]
        all_times, end = video_times(entry, cache)
        fps = measure_rate(all_times)
        last_length = end - all_times.max(initial=0)  # which is 0 if the file does not say
        if fps and last_length and abs(last_length - 1 / fps) > JITTER:
            held_until = end
        gaps = np.diff(all_times)
        is_steady = len(gaps) == 0 or bool(np.ptp(gaps) < JITTER)
    else:
        raise UserError(f"{path} is missing.")

    times = all_times
    if entry.span:
        times = within_span(all_times, entry.span, fps or USUAL_FPS, is_steady, held_until, path)
    if len(times) == 0:
        raise UserError(f"{path} is empty of frames.")
    if len(times) < entry.listed_frames:
        raise UserError(f"{path} has {len(times)} of its {entry.listed_frames} frames.")

    entry = replace(entry, fps=fps)
    times = times.copy()  # a slice would keep all the times in memory
    clip = Clip(**vars(entry), times=times, is_steady=is_steady, held_until=held_until)
    if entry.span and path.is_dir():
        first, last = clip.extent
        doubt = cache.once(("doubt", path), lambda: frame_numbers.doubt_about_times(path, paths))
        clip = replace(clip, files=paths[first : last + 1], doubt=doubt)
    elif path.is_dir():
        clip = replace(clip, doubt=frame_numbers.doubt_about(path, paths))
    return with_checksums(clip, paths, cache) if stamped else clip


def folder_paths(entry: Entry, cache: FileCache) -> list[str]:
    """Those of a folder's frames. To put them in order is slow, and only a part needs it now."""
    folder = entry.path
    if entry.span is None:
        return [f"{folder}/{name}" for name in sorted(frame_choice.frame_names(folder))]
    if not entry.fps:
        raise UserError(f"{folder} is a folder of frames, so its start and end need --fps.")

    def in_order() -> list[str]:
        paths = frame_order.frame_files(folder)
        if paths:
            frame_numbers.check_evenly_numbered(paths)
        return paths

    return cache.once(("frames", folder), in_order)


def video_times(entry: Entry, cache: FileCache) -> tuple[np.ndarray, float]:
    """When each frame starts, and when the last one ends."""

    def read() -> bytes:
        times, end = packets.timestamps(entry.path, entry.span)
        # A part may stop early or pause because frames are lost. Only the whole file shows that.
        if entry.span and (end < entry.span.end or damage.has_pause(times.tolist())):
            cache.once(("whole", entry.path), lambda: len(packets.list_packets(entry.path, None)))
        return np.append(times, end).tobytes()  # the cache holds bytes

    key = ("times and end", entry.span)
    times = np.frombuffer(cache.get(key, [str(entry.path)], read))
    return times[:-1], times[-1]


def measure_rate(times: np.ndarray) -> float | None:
    """A video's frames a second, apart from any pauses. None if its times do not tell."""
    gaps = np.diff(times)
    if not gaps.any():
        return None
    # A browser may record its frames in bursts. If most are in one, no gap is the usual one.
    are_bunched = np.mean(gaps < MIN_STEP) >= 0.5
    if are_bunched:
        return round(1 / gaps.mean(), 3)
    gaps = gaps[gaps > 0]

    # If the gaps are whole multiples of the shortest, that is the step at which it was recorded.
    short_gaps = gaps[gaps < PAUSE * gaps.min()]
    if len(short_gaps) >= len(gaps) / 5 and are_multiples(gaps, short_gaps.mean()):
        return round(1 / short_gaps.mean(), 3)
    usual_gaps = gaps[gaps <= PAUSE * np.median(gaps)]
    return round(1 / usual_gaps.mean(), 3)


def are_multiples(gaps: np.ndarray, step: float) -> bool:
    """A screen recorder leaves out each frame that shows nothing new, which may be most of them."""
    steps = gaps / step
    are_whole = np.mean(np.abs(steps - steps.round()) < 0.1) >= 0.9
    # Rounding alone gives whole numbers too: of a tiny step, or a GIF's 20, 10 and 20 ms.
    return bool(are_whole and step > MIN_STEP and steps.max() > 2.5)


def within_span(
    times: np.ndarray, span: Span, fps: float, is_steady: bool, held_until: float, path: Path
) -> np.ndarray:
    """The times of the frames that are on screen during the span."""
    if span.end <= span.start:
        raise UserError(f"its end, {span.end:g} s, is not after its start, {span.start:g} s.")
    first, last = np.searchsorted(times, [span.start - ROUNDING, span.end - ROUNDING])

    # At a varying rate, the span may start in a pause, with an earlier frame still on screen.
    latest_start = span.start + tolerance(fps, is_steady)
    next_time = times[first] if first < len(times) else held_until
    starts_in_pause = first > 0 and latest_start < next_time
    if starts_in_pause:
        first -= 1
    within = times[first:last]

    outside = UserError(f"{span.start:g} to {span.end:g} s is not within {path}.")
    if len(within) == 0 and 0 < first < len(times):
        raise UserError(f"no frame of {path} starts between {span.start:g} and {span.end:g} s.")
    if len(within) == 0:
        raise outside
    # A caption's end is often rounded up, so it may lie one frame past the end of the video.
    latest_end = max(times[-1] + 1 / fps, held_until) + 1 / fps + ROUNDING
    if math.isfinite(span.end) and span.end > latest_end:
        raise outside
    return within


def with_checksums(clip: Clip, paths: list[str], cache: FileCache) -> Clip:
    """They are of its files' content, so renaming or copying the clip keeps them."""

    def hash_files() -> bytes:
        in_order = frame_order.frame_files(clip.path) if clip.path.is_dir() else paths
        # Many at once, because on a network disk the time goes in waiting for each file.
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(file_digest, in_order))
        return hashlib.sha256(b"".join(digests)).digest()

    content = cache.once(("content", clip.path), lambda: cache.get("content", paths, hash_files))
    start_milliseconds = round(1000 * clip.times[0]) if clip.span else 0
    part = repr((start_milliseconds, clip.frames)).encode()

    def hash_packets() -> bytes:
        return cache.get("packets", paths, lambda: packets.digest(clip.path))

    recording = content
    if clip.is_video and clip.path.is_file():
        recording = cache.once(("packets", clip.path), hash_packets)
    return replace(clip, recording=checksum(recording), stamp=checksum(content + part))


def file_digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def checksum(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def read_frames(clip: Clip, indices: Sequence[int] | None = None) -> Iterator[np.ndarray]:
    """Yield uint8 (height, width, 3) frames: all, or those at `indices`, a sorted list."""
    if indices is None:
        indices = range(clip.frames)

    if clip.is_features:
        raise clip.error(f"{clip.path} holds features, and this needs the pictures.")
    if clip.pixels is not None:
        for t in indices:
            yield np.array(clip.pixels[t])
    elif clip.path.is_dir():
        yield from read_from_folder(clip, indices)
    else:
        yield from read_from_video(clip, indices)


def read_features(clip: Clip, indices: Sequence[int]) -> np.ndarray:
    """float32 (len(indices), C)"""
    first, _ = clip.extent
    return arrays.read_rows(clip.path, [first + t for t in indices])


def read_from_folder(clip: Clip, indices: Sequence[int]) -> Iterator[np.ndarray]:
    paths = clip.files or frame_order.frame_files(clip.path)
    if len(paths) < clip.frames:
        raise UserError(f"{clip.path} has lost frames since it was opened.")
    is_most_of_it = len(indices) > 1 and indices[-1] - indices[0] >= clip.frames / 2
    yield from images.read_images([paths[t] for t in indices], is_most_of_it)


def read_from_video(clip: Clip, indices: Sequence[int]) -> Iterator[np.ndarray]:
    frames = video.decode(clip.path, clip.span)
    if clip.span:
        from_start = dropwhile(lambda frame: frame.time < clip.times[0], frames)
        frames = takewhile(lambda frame: frame.time <= clip.times[-1], from_start)

    frame = None
    decoded = 0
    for t in indices:
        for later in islice(frames, t + 1 - decoded):
            if frame and later.time < frame.time and not clip.is_steady:
                raise video.cannot_place_pause(clip.path)
            frame = later
            decoded += 1
        # If the last packet or two turn out to be no frames, a player holds the one before.
        if frame is None or decoded + packets.MAX_UNDECODED <= t:
            cause = f"only {decoded} of the {clip.frames} frames in {clip.path} can be decoded"
            raise UserError(f"{cause}; if it was cut or joined with `-c copy`, do so without that.")
        try:
            pixels = frame.pixels()
        except av.FFmpegError:
            raise UserError(f"FFmpeg cannot convert the colours of {clip.path}.") from None
        yield pixels
