"""The pixels of a picture's file."""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress

import av
import kornia_rs
import numpy as np
from PIL import ExifTags, Image, ImageOps

from support.errors import UserError, first_line

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")
IMAGE_FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "TIFF"]
MAX_PIXELS = 8192 * 8192
HDR_TAG = re.compile(rb"\0\x04cICP.[\x10\x12]", re.DOTALL)  # the chunk, with PQ's number or HLG's
NARROW_RANGE = b"CS=ITU601"  # FFmpeg's comment in a JPEG whose black is 16. Only FFmpeg heeds it.
DARK = 64  # of 255. A camera's 14 bits or fewer, stored in 16, stay below this.


def read_images(paths: list[str], are_whole_clip: bool) -> Iterator[np.ndarray]:
    """One clip's frames. Those that are fine alone, and make no clip together, are refused."""
    first_size = None
    is_dark = True
    for number, path in enumerate(paths, start=1):
        frame = read_image(path)
        first_size = first_size or frame.shape[:2]
        ratios = [a / b for a, b in zip(frame.shape[:2], first_size, strict=True)]
        if max(ratios) > 2 or min(ratios) < 1 / 2:  # crops around a signer vary less
            cause = f"{path} has a very different size from the frames before it"
            raise UserError(f"{cause}; save whole frames (for a GIF, with -coalesce).")

        is_dark = is_dark and frame.max() < DARK
        if is_dark and are_whole_clip and number == len(paths):
            cause = f"the frames in {os.path.dirname(path)} are all nearly black"
            raise UserError(f"{cause}; if they use only some of their 16 bits, save them with 8.")
        yield frame


def read_image(path: str) -> np.ndarray:
    """uint8 (height, width, 3)"""
    try:
        with open(path, "rb") as file:
            content = file.read()
        if content.startswith(b"\x89PNG") and HDR_TAG.search(content, endpos=4096):
            raise ValueError("it has HDR colours; give the video itself, which is converted")
        size = plain_png_size(content)
        if size is not None:  # as in PHOENIX14T. kornia decodes these twice as fast as Pillow.
            return kornia_rs.io.decode_image_png_u8(content, size, "rgb")
        return decode_any(content)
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


def decode_any(content: bytes) -> np.ndarray:
    with Image.open(io.BytesIO(content), formats=IMAGE_FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError("it is over 8192 x 8192 pixels")
        if image.format != "MPO" and getattr(image, "is_animated", False):  # a phone's JPEG is one
            raise ValueError("it holds several; give each frame a file, or convert it to mp4")
        if image.format in ("JPEG", "MPO") and image.mode != "CMYK":  # which only Pillow reads
            if NARROW_RANGE in content[:1024]:
                return decoded_by_ffmpeg(content).reformat(format="rgb24", threads=1).to_ndarray()
            pixels = checked_jpeg(content)
            is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            if pixels is not None and is_upright and image.mode == "RGB":
                return pixels
        ImageOps.exif_transpose(image, in_place=True)

        if image.mode == "RGB":
            return np.array(image)
        if image.mode in ("F", "I"):
            raise ValueError("its 32-bit pixels have no known range; save it with 8 or 16 bits")
        if image.mode.startswith("I;16"):  # Pillow would clip 16-bit grey to white
            grey = (np.array(image) >> 8).astype(np.uint8)
            return np.stack([grey, grey, grey], axis=2)
        return np.array(image.convert("RGB"))


def checked_jpeg(content: bytes) -> np.ndarray | None:
    """Pillow hides damage in a JPEG. kornia gives the same pixels, and fails at any flaw.

    Returns None if the flaw is harmless, as the padding that many webcams write is.
    """
    with suppress(Exception):  # kornia raises nothing more specific
        return kornia_rs.io.decode_image_jpegturbo(content, "rgb")

    decoded_by_ffmpeg(content)
    return None


def decoded_by_ffmpeg(jpeg: bytes) -> av.VideoFrame:
    """It fails only if a part is lost."""
    decoder = av.CodecContext.create("mjpeg", "r")
    decoder.options = {"err_detect": "explode"}
    try:
        return decoder.decode(av.Packet(jpeg))[0]
    except av.FFmpegError:
        raise ValueError("it is truncated or damaged") from None
