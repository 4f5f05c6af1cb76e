"""What the structure of an mp4, a wmv or a GIF shows, and FFmpeg passes over in silence."""

import os
import struct
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO
from uuid import UUID

# A wmv file consists of objects, each of which starts with such an id.
FILE_PROPERTIES = UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le
DATA = UUID("75B22636-668E-11CF-A6D9-00AA0062CE6C").bytes_le

NORMAL_SPEED = 2**16  # as an mp4 stores the number 1.0


def boxes(file: BinaryIO, end: int) -> Iterator[tuple[bytes, int]]:
    """An mp4 is a row of boxes, which may hold others. Yield each one's name, and where it ends.

    At that moment the file is at the box's content.
    """
    while file.tell() + 8 <= end:
        start = file.tell()
        size = int.from_bytes(file.read(4))
        name = file.read(4)
        if size == 1:  # a mark that the size follows, in eight bytes
            size = int.from_bytes(file.read(8))
        box_end = min(start + size, end) if size >= 8 else end  # 0 is a mark for the last box
        yield name, box_end
        file.seek(box_end)


def mp4_changes_speed(path: Path) -> bool:
    """An editor may save slow motion as a list of edits, each of which has its own speed."""
    with path.open("rb") as file:
        for name, box_end in boxes(file, path.stat().st_size):
            if name == b"moov":  # the index, which thousands of fragments may follow
                speeds = set(edit_speeds(file, box_end, [b"trak", b"edts", b"elst"]))
                return bool(speeds - {NORMAL_SPEED, 0, 1})  # some programs write those for normal
    return False


def edit_speeds(file: BinaryIO, end: int, way: list[bytes]) -> Iterator[int]:
    """`way` has the names of the boxes that lead from here to a list of edits."""
    for name, box_end in boxes(file, end):
        if not name.isalnum():  # no box starts here
            return
        if name == way[0] and len(way) > 1:
            yield from edit_speeds(file, box_end, way[1:])
        elif name == way[0]:
            header = file.read(8)  # its version, some flags, and the number of edits
            edit_size = 20 if header.startswith(b"\1") else 12
            while file.tell() + edit_size <= box_end:
                yield int.from_bytes(file.read(edit_size)[-4:])  # after its length and its start


def mp4_is_whole(path: Path, has_pause: bool) -> bool:
    """A recorder's mp4 has many fragments, which are numbered."""
    numbers: list[int] = []
    with path.open("rb") as file:
        for name, _ in boxes(file, path.stat().st_size):
            if not name.isalnum():  # no box starts here. In other mp4s that may be a camera's data.
                return not numbers
            if name == b"moof":  # which starts with a box of 16 bytes, that ends with its number
                numbers.append(int.from_bytes(file.read(16)[12:]))

    # A recorder may pause, and some programs number in their own way. Both together are a loss.
    skips_a_number = any(after - before > 1 for before, after in pairwise(numbers))
    return not (has_pause and skips_a_number)


def wmv_is_whole(path: Path) -> bool:
    """Its header says how many packets follow. They have one size, and none starts with zeros."""
    size = path.stat().st_size
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(24)[16:], "little")
        file.seek(0)
        header = file.read(min(header_size, size))
        properties = header.partition(FILE_PROPERTIES)[2]
        if len(properties) < 80 or not file.read(50).startswith(DATA):
            return False

        # Each x is a byte that is passed over.
        packets, flags, packet_size = struct.unpack_from("<40x Q 24x I I", properties)
        is_streamed = flags & 1
        if is_streamed and packet_size:  # it declares no length
            packets = (size - file.tell()) // packet_size
        for _ in range(packets):
            packet = file.read(packet_size)
            if len(packet) < packet_size or not any(packet[:2]):
                return False
        return FILE_PROPERTIES not in file.read()  # as it is if a second file was joined on


def gif_is_whole(path: Path) -> bool:
    """A GIF is a row of blocks, each of which starts with a sign for its kind."""
    with path.open("rb") as file:
        file.seek(10)
        skip_colour_table(file, then_skip=2)
        while True:
            sign = file.read(1)
            if sign == b"\0":  # some programs end a block twice
                sign = file.read(1)

            if sign == b"!":  # an extension, such as a frame's delay
                file.seek(1, os.SEEK_CUR)
            elif sign == b",":  # a picture
                file.seek(8, os.SEEK_CUR)
                skip_colour_table(file, then_skip=1)
            else:
                return sign == b";"  # the end

            # The block's content is in pieces, each after a byte with its size.
            while size := int.from_bytes(file.read(1)):
                file.seek(size, os.SEEK_CUR)


def skip_colour_table(file: BinaryIO, then_skip: int) -> None:
    """The next byte says whether there is one, and of how many colours."""
    flags = int.from_bytes(file.read(1))
    colours = 2 << (flags & 7) if flags & 128 else 0
    file.seek(3 * colours + then_skip, os.SEEK_CUR)
