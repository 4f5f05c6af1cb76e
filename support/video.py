"""Clips as people record them: a video file or a folder of frames in, upright RGB frames out."""

import io
import os
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

import av
import kornia_rs
import numpy as np
from PIL import Image, ImageOps

from support.cli import UserError, first_line

IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")
CONTAINERS = "mov,matroska,avi"  # FFmpeg's names, which cover mp4 and webm. A playlist could open other files or URLs.
MAX_PIXELS = 8192 * 8192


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
        return sorted(names, key=lambda name: ([Decimal(n) for n in re.findall(number, name)], name))

    names = frame_names(folder)
    names = in_order(r"[0-9]+")
    if re.search(r"[0-9]\.[0-9]", "/".join(names)) and names != in_order(r"[0-9]+(?:\.[0-9]+)?"):
        raise UserError(f"the order of the frames in {folder} is unclear (is 0.10 after 0.9?); number them 1, 2, 3.")
    return [os.path.join(folder, name) for name in names]


def cut_short(path: Path) -> bool:
    """Whether a video ends before its container says it should. FFmpeg would just read fewer frames."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(256)
        if head.startswith(b"RIFF"):  # AVI
            return size < 8 + int.from_bytes(head[4:8], "little") < 2**32
        if head.startswith(b"\x1a\x45\xdf\xa3"):  # WebM: a Segment, whose length is all ones in a live recording
            at = head.find(b"\x18\x53\x80\x67") + 4
            width = 9 - head[at].bit_length()
            unknown = (1 << 7 * width) - 1
            length = int.from_bytes(head[at : at + width]) & unknown
            return length != unknown and size < at + width + length
        at = 0
        while at + 8 <= size:  # MP4 and MOV: a row of boxes, each a length and a type
            file.seek(at)
            box = file.read(16)
            length = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4])
            if length < 8 or not box[4:8].isalpha():
                break
            at += length
        return at > size


@contextmanager
def open_video(path: Path, **options: str) -> Iterator[Any]:
    try:
        options["format_whitelist"] = CONTAINERS
        with av.open(path, container_options=options) as container:
            if cut_short(path):
                raise UserError(f"{path} is truncated; copy or download it again.")
            if not container.streams.video:
                raise UserError(f"{path} holds no video.")
            yield container
    except (av.FFmpegError, EOFError):
        raise UserError(f"{path} is damaged, truncated, or not an mp4, mov, webm, mkv or avi video.") from None


def count_frames(path: Path) -> int:
    """A clip's length, without decoding it."""
    if path.is_dir():
        count = len(frame_names(path))
    elif not path.is_file():
        raise UserError(f"{path} is missing.")
    elif not path.stat().st_size:
        count = 0
    else:
        with open_video(path, codec_whitelist="none") as container:  # no trial decoding: ten times quicker to open
            stream = container.streams.video[0]
            indexed = "mp4" in container.format.name and 0 < len(stream.index_entries) <= stream.frames
            packets = stream.index_entries if indexed else container.demux(stream)
            count = sum(packet.size > 0 and not packet.is_discard for packet in packets)  # a trimmed video hides some
    if not count:
        raise UserError(f"{path} is empty.")
    return count


def stamp(path: Path) -> int:
    """A quick checksum of a few parts of a clip. It follows the content, so copying a data set keeps it."""
    files = sorted(frame_names(path)) if path.is_dir() else [""]
    value = 0
    for name in dict.fromkeys([files[0], files[len(files) // 2], files[-1]]):
        with open(path / name, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(size // 2)
            value = zlib.crc32(size.to_bytes(8) + file.read(4096), value)
    return value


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


def read_frames(path: Path, count: int, indices: Sequence[int] | None = None) -> Iterator[np.ndarray]:
    """Yield uint8 (height, width, 3) frames, one at a time: those at the rising `indices`, or all `count` of them."""
    wanted = set(range(count) if indices is None else indices)
    if path.is_dir():
        files = frame_files(path)
        yield from (read_image(file) for t, file in enumerate(files) if t in wanted)
        found = len(files)
    else:
        with open_video(path) as container:
            stream, found = container.streams.video[0], 0
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS), "err_detect": "explode"}
            stream.codec_context.thread_count = 1
            for frame in container.decode(stream):
                if frame.is_corrupt:
                    raise UserError(f"{path} is damaged at frame {found + 1}.")
                if found in wanted:
                    yield np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
                found += 1
    if found != count:
        raise UserError(f"{path} is damaged or truncated: {found} of its {count} frames can be read.")
