"""From a decoded frame of a video to the picture that a player shows."""

import struct
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import av
import av.filter
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc

HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ and HLG, in which many phones record
FIRST_FIELD = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}  # top or bottom, by FFmpeg's AVFieldOrder


class Display(NamedTuple):
    """What a file says of how to show a frame, apart from its colours."""

    pixel_aspect: av.AVRational | None  # a pixel's width over its height
    margins: bytes | None  # the container's: how many pixels to cut from each side
    matrix: bytes | None  # which turns or mirrors the frame


def deinterlaced(frames: Iterator[av.VideoFrame], field_order: int) -> Iterator[av.VideoFrame]:
    """In television, a frame's odd and even rows are from two moments. Show only the first."""
    for frame in frames:
        if frame.interlaced_frame:
            yield from through_deinterlacer(frame, frames, "deint=interlaced")
        elif field_order in FIRST_FIELD:  # with some codecs, only the container says so
            yield from through_deinterlacer(frame, frames, f"parity={FIRST_FIELD[field_order]}")
        else:
            yield frame


def through_deinterlacer(
    first: av.VideoFrame, rest: Iterator[av.VideoFrame], option: str
) -> Iterator[av.VideoFrame]:
    """FFmpeg's filter gives a frame for each, one frame late. None tells it of the end."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(
        width=first.width, height=first.height, format=first.format, time_base=first.time_base
    )
    bwdif = graph.add("bwdif", f"mode=send_frame:{option}")
    graph.link_nodes(source, bwdif, graph.add("buffersink")).configure()

    for frame in chain([first], rest, [None]):
        graph.vpush(frame)
        while True:
            try:
                yield graph.vpull()
            except (av.BlockingIOError, av.EOFError):  # it has no more, for now or for good
                break


def as_shown(frame: av.VideoFrame, display: Display) -> np.ndarray:
    """uint8 (height, width, 3), with square pixels and the colours of an ordinary screen."""
    stretch = float(display.pixel_aspect or 1)  # television's pixels are not square
    width = round(frame.width * stretch)
    is_hdr = frame.color_trc in HDR
    rgb = frame.reformat(
        width=width,
        format="rgb24",
        dst_color_trc=ColorTrc.BT709 if is_hdr else None,
        dst_color_primaries=ColorPrimaries.BT709 if is_hdr else None,
        threads=1,  # PyAV keeps its threads, and a forked worker would wait for them for ever
    )

    pixels = rgb.to_ndarray()
    if display.margins:
        top, bottom, left, right = struct.unpack("<4I", display.margins)
        if top + bottom < frame.height and left + right < frame.width:
            pixels = pixels[top : frame.height - bottom]
            pixels = pixels[:, int(left * stretch) : width - int(right * stretch)]
    if display.matrix:
        pixels = turned(pixels, np.frombuffer(display.matrix, np.int32))
    return np.ascontiguousarray(pixels)


def turned(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Turned and mirrored as a display matrix says."""
    # The pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = matrix[:5]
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
    return pixels
