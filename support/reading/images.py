"""Folders of frames: which files are the frames, in what order, and their pixels."""

import io
import os
import re
import struct
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import kornia_rs
import numpy as np
from PIL import Image, ImageOps

from support.errors import UserError, first_line

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")
IMAGE_FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "TIFF"]
MAX_PIXELS = 8192 * 8192
INTEGER = re.compile(r"[0-9]+")
DECIMAL = re.compile(r"[0-9]+(?:\.[0-9]+)?")
COUNTED = re.compile(r"(.*[^0-9.])([0-9]+)\.\w+")  # take2_001.png has take2_ and the count 001
# A time, and then a count that starts again each second: 00_01_24.png, or 20260101120001-24.png.
TIMECODE = re.compile(r"((?<!\d)\d\d\D\d\d|\d{8}\D?\d{6})\D\d+\.\w+$")
HIGHEST = re.compile(r"9+|12|23|28|29|30|31|59|235959[0-9]*")  # of a counter, a date or a clock
MAX_COUNT_BY_CHANCE = 3  # so few numbers may be consecutive without being a count
MAX_COUNT_STEP = 7  # a last number that rises by more is in milliseconds


def frame_names(folder: Path) -> list[str]:
    """A folder's frames, unsorted, without hidden files or a cover among numbered pictures."""
    names = []
    for name in os.listdir(folder):
        if not name.startswith(".") and name.lower().endswith(IMAGE_SUFFIXES):
            names.append(name)

    # A name's pattern has a slash for each number, as in "images/.png". A data set has a million
    # names, so one substitution does a whole folder. No name can hold a slash or a NUL.
    patterns = INTEGER.sub("/", "\0".join(names).lower()).split("\0")
    series = {pattern.rpartition(".")[0] for pattern in set(patterns) if "/" in pattern}
    if not series:
        return names
    if len(series) > 1:
        examples = ", ".join(sorted(series)[:2]).replace("/", "N")
        cause = f"{folder} holds more than one series of frames ({examples})"
        raise UserError(f"{cause}; keep one, or number one clip's frames 1, 2, 3.")
    frames = [name for name, pattern in zip(names, patterns, strict=True) if "/" in pattern]

    has_several_suffixes = len(set(patterns)) > 1
    if has_several_suffixes and len({name.rpartition(".")[0] for name in frames}) < len(frames):
        raise UserError(f"{folder} holds the same frame in two formats; keep one.")
    return frames


def in_order(names: list[str], number: re.Pattern[str]) -> list[str]:
    """Sorted by the numbers in them: 1, 2, 10."""

    def key(name: str) -> tuple[list[Decimal], str]:
        return [Decimal(digits) for digits in number.findall(name)], name

    return sorted(names, key=key)


def frame_files(folder: Path) -> list[str]:
    """The paths of a folder's frames, in order."""
    names = in_order(frame_names(folder), INTEGER)
    has_decimals = re.search(r"[0-9]\.[0-9]", "/".join(names))
    if has_decimals and names != in_order(names, DECIMAL):
        cause = f"the order of the frames in {folder} is unclear (is 0.10 after 0.9?)"
        raise UserError(f"{cause}; number them 1, 2, 3.")
    if len(names) > 1:
        check_is_one_clip(folder, names)
        check_order_is_clear(folder, names)
    return [os.path.join(folder, name) for name in names]


def check_is_one_clip(folder: Path, names: list[str]) -> None:
    """Refuse names whose count starts again, as in take1_0.png, take1_1.png, take2_0.png."""
    first = COUNTED.fullmatch(names[0])
    second = COUNTED.fullmatch(names[1])
    last = COUNTED.fullmatch(names[-1])
    if first is None or second is None or last is None or TIMECODE.search(names[0]):
        return

    is_a_count = first[1] == second[1] and int(second[2]) - int(first[2]) <= MAX_COUNT_STEP
    if is_a_count and first[1] != last[1]:
        cause = f"{folder} seems to hold the frames of several clips ({names[0]}, {names[-1]})"
        raise UserError(f"{cause}; give each clip a folder, or number one clip's frames 1, 2, 3.")


def check_order_is_clear(folder: Path, names: list[str]) -> None:
    """Refuse numbers that are absent, repeat, disagree, or run over as from 9999 to 0001."""
    advice = "keep one clip's frames, and number them 1, 2, 3"
    numbers = [[int(digits) for digits in INTEGER.findall(name)] for name in names]
    if not numbers[0]:
        raise UserError(f"the pictures in {folder} have no numbers to order them by; {advice}.")
    for i in range(1, len(names)):
        if numbers[i - 1] == numbers[i]:
            raise UserError(f"{folder} has both {names[i - 1]} and {names[i]}; {advice}.")

    # In x90_frame2.png, another number stands before the count.
    columns = list(zip(*numbers, strict=True))
    for column in columns:
        is_a_count = sorted(column) == list(range(min(column), min(column) + len(column)))
        is_shuffled = list(column) != sorted(column) and not TIMECODE.search(names[0])
        if is_a_count and is_shuffled and len(names) > MAX_COUNT_BY_CHANCE:
            cause = f"the numbers in names such as {names[0]} give two orders for {folder}"
            raise UserError(f"{cause}; {advice}.")

    # The frames are sorted by the first number that changes. After it runs over, it has one leap.
    leading = next(column for column in columns if column[0] != column[-1])
    leap = max(after - before for before, after in pairwise(leading))
    other_steps = leading[-1] - leading[0] - leap
    has_both_ends = leading[0] <= 1 and HIGHEST.fullmatch(str(leading[-1]))
    if len(names) > 2 and has_both_ends and leap > 10 * (other_steps + 1):
        cause = f"the order of the frames in {folder} is unclear (is {names[0]} after {names[-1]}?)"
        raise UserError(f"{cause}; {advice}.")


def check_evenly_numbered(paths: list[str]) -> None:
    """A frame's time is its place in the folder. That is wrong after frames that are missing."""
    numbers = np.array([INTEGER.findall(os.path.basename(path)) for path in paths], dtype=float)
    changing = numbers[:, numbers[0] != numbers[-1]]
    if changing.shape[1] != 1:  # a single frame, or names such as minute_second_frame
        return

    counter = changing[:, 0]
    even, step = np.linspace(counter[0], counter[-1], len(counter), retstep=True)
    if np.abs(counter - even).max() > step:
        last_before_gap = paths[np.diff(counter).argmax()]
        cause = f"frames are missing after {last_before_gap}, so the times of the rest are unknown"
        raise UserError(f"{cause}; restore them, or give each clip a folder of its own.")


def read_image(path: str) -> np.ndarray:
    """uint8 (height, width, 3)"""
    try:
        with open(path, "rb") as file:
            content = file.read()
        size = plain_png_size(content)
        if size is not None:  # as in PHOENIX14T. kornia decodes these twice as fast as Pillow.
            return kornia_rs.io.decode_image_png_u8(content, size, "rgb")
        return decode_with_pillow(content)
    except Image.UnidentifiedImageError:
        raise UserError(f"{path} cannot be read as a picture.") from None
    except Exception as error:  # kornia raises nothing more specific
        raise UserError(f"{path} cannot be read as a picture ({first_line(error)}).") from None


def plain_png_size(content: bytes) -> tuple[int, int] | None:
    """The height and width, if this is an 8-bit RGB PNG, still and with no orientation tag."""
    if not content.startswith(b"\x89PNG") or b"eXIf" in content or b"\0\x08acTL" in content:
        return None
    width, height, bits, colour_type = struct.unpack(">IIBB", content[16:26])
    is_rgb = bits == 8 and colour_type == 2
    if not is_rgb or width * height > MAX_PIXELS:
        return None
    return height, width


def decode_with_pillow(content: bytes) -> np.ndarray:
    with Image.open(io.BytesIO(content), formats=IMAGE_FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError("it is over 8192 x 8192 pixels")
        if image.format != "MPO" and getattr(image, "is_animated", False):  # a phone's JPEG is one
            raise ValueError("it holds several; give each frame a file, or convert it to mp4")
        ImageOps.exif_transpose(image, in_place=True)

        if image.mode == "RGB":
            return np.array(image)
        if image.mode in ("F", "I"):
            raise ValueError("its 32-bit pixels have no known range; save it with 8 or 16 bits")
        if image.mode.startswith("I;16"):  # Pillow would clip 16-bit grey to white
            grey = (np.array(image) >> 8).astype(np.uint8)
            return np.stack([grey, grey, grey], axis=2)
        return np.array(image.convert("RGB"))
