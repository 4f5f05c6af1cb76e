"""The order of a folder's frames, by the numbers in their names."""

import os
import re
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np

from support.errors import UserError
from support.reading.frame_choice import INTEGER, frame_names

DECIMAL = re.compile(r"[0-9]+(?:\.[0-9]+)?")
DECIMAL_POINT = re.compile(r"[0-9]\.[0-9]")
NEGATIVE = re.compile(r"(?:^|[_= ])-[0-9]+")  # the _-3 of frame_-3.png
NUMBERED_WORD = re.compile(r"[A-Za-z][_-]?[0-9]+")  # the end of cam0, or of view_1
# A time, and then a count that starts again each second: 00_01_24.png, or 20260101120001-24.png.
TIMECODE = re.compile(r"((?<!\d)\d\d\D\d\d\D\d\d?|\d{8}\D?\d{6}\D\d+)\.\w+$")
# The last value before a counter, a month, an hour, a day, a minute or a clock starts again.
HIGHEST = re.compile(r"9+|12|23|28|29|30|31|59|255|65535|235959[0-9]*")
UNIX_TIME = re.compile(r"(?<![0-9])1[0-9]{9}")  # the seconds since 1970, perhaps before a fraction
MAX_COUNT_BY_CHANCE = 3  # so few numbers may be consecutive without being a count
TIMESTAMP_DIGITS = 10  # the seconds since 1970 have so many
MAX_LEAP = 4  # times the usual step from one frame to the next
MAX_CAMERAS = 4
MAX_PAUSE = 2  # seconds between two frames of a clip
SEPARATE = "give each clip a folder, or number one clip's frames 1, 2, 3"
RENUMBER = "keep one clip's frames, and number them 1, 2, 3"


def frame_files(folder: Path) -> list[str]:
    """The paths of a folder's frames, sorted by the numbers in their names: 1, 2, 10."""
    numbers = {name: integers_in(name) for name in frame_names(folder)}
    names = sorted(numbers, key=lambda name: (numbers[name], name))

    if len(names) > 1:
        # The first number of every name, then the second of every name, and so on.
        columns = list(zip(*[numbers[name] for name in names], strict=True))
        check_count_has_no_sign(folder, names)
        check_decimals_agree(folder, names)
        check_numbers_differ(folder, names, numbers)
        check_last_number_is_whole(folder, names)
        check_count_is_in_order(folder, names, columns)
        check_count_does_not_run_over(folder, names, columns)
        check_is_one_clip(folder, names, columns)
        check_is_one_camera(folder, names)
        check_has_no_pause(folder, names)
    return [os.path.join(folder, name) for name in names]


def integers_in(name: str) -> list[int]:
    return [int(digits) for digits in INTEGER.findall(name)]


def decimals_in(name: str) -> list[Decimal]:
    return [Decimal(digits) for digits in DECIMAL.findall(name)]


def check_count_has_no_sign(folder: Path, names: list[str]) -> None:
    """In frame-3.png the dash divides the name. In frame_-3.png it may be a minus."""
    if NEGATIVE.findall(names[0]) != NEGATIVE.findall(names[-1]):
        raise UserError(f"the numbers in {folder} may be negative ({names[0]}); {RENUMBER}.")


def check_decimals_agree(folder: Path, names: list[str]) -> None:
    """0.10 may be a tenth of a second, or frame 10 of second 0."""
    has_decimals = DECIMAL_POINT.search("/".join(names))
    if has_decimals:
        check_orders_agree(folder, names, sorted(names, key=decimals_in))


def check_last_number_is_whole(folder: Path, names: list[str]) -> None:
    """Some scripts write 0.04 and 0.1 seconds as 0_04 and 0_1, or leave the point out."""
    last_numbers = [INTEGER.findall(name)[-1] for name in names]
    if len({len(digits) for digits in last_numbers}) == 1:
        return
    # The digits after a point may start with a zero, and never end in one. A count has 10 and 20.
    has_leading_zero = any(re.match("0[0-9]", digits) for digits in last_numbers)
    has_trailing_zero = any(re.search("[0-9]0$", digits) for digits in last_numbers)
    follows_seconds = integers_in(names[0])[:-1] != integers_in(names[-1])[:-1]
    may_be_fraction = (has_leading_zero or follows_seconds) and not has_trailing_zero
    is_a_timestamp = len(last_numbers[0]) >= TIMESTAMP_DIGITS
    if not is_a_timestamp and not may_be_fraction:
        return

    def as_a_fraction(name: str) -> tuple[list[int], str]:
        return integers_in(name)[:-1], INTEGER.findall(name)[-1]  # as text, "1" is after "04"

    check_orders_agree(folder, names, sorted(names, key=as_a_fraction))


def check_orders_agree(folder: Path, names: list[str], other_order: list[str]) -> None:
    for one, other in zip(names, other_order, strict=True):
        if one != other:
            cause = f"the order of the frames in {folder} is unclear (is {one} before {other}?)"
            raise UserError(f"{cause}; number them 1, 2, 3.")


def check_is_one_clip(folder: Path, names: list[str], columns: list[tuple[int, ...]]) -> None:
    """Refuse names such as take1_0.png, take1_1.png, take2_0.png, unless they are times."""
    changing = [i for i, column in enumerate(columns) if len(set(column)) > 1]
    if len(changing) < 2:
        return
    count_index = changing[-1]
    prefixes = list(zip(*columns[:count_index], strict=True))
    if len(set(prefixes)) == len(names):  # the earlier numbers are a count of their own
        return

    if len(changing) == 2 and UNIX_TIME.fullmatch(str(columns[changing[0]][0])):
        return  # a second and a count, which check_has_no_pause looks at
    is_timecode = TIMECODE.search(names[0]) and clock_runs_on(names)
    if not is_timecode and not fraction_runs_on(names, count_index):
        cause = f"{folder} seems to hold the frames of several clips ({names[0]}, {names[-1]})"
        raise UserError(f"{cause}; {SEPARATE}.")


def check_is_one_camera(folder: Path, names: list[str]) -> None:
    """In 500_cam0.png, 503_cam1.png, 540_cam0.png, a few words take turns after the count."""
    words = [tuple(NUMBERED_WORD.findall(name)) for name in names]
    turns = sum(before != after for before, after in pairwise(words))
    if len(set(words)) <= MAX_CAMERAS and turns > max(MAX_CAMERAS, len(names) / 2):
        cause = f"{folder} seems to hold the frames of several cameras ({names[0]}, {names[1]})"
        raise UserError(f"{cause}; {SEPARATE}.")


def check_has_no_pause(folder: Path, names: list[str]) -> None:
    """A webcam's script may name frames by the time, and be run twice into one folder."""
    if not UNIX_TIME.search(names[0]):
        return
    matches = [UNIX_TIME.search(name) for name in names]
    steps = np.diff([int(match[0]) for match in matches if match])
    if len(steps) > 1 and np.median(np.abs(steps)) <= 1 and steps.max() > MAX_PAUSE:
        cause = f"{folder} has a pause of {steps.max()} seconds after {names[steps.argmax()]}"
        raise UserError(f"{cause}; {SEPARATE}.")


def clock_runs_on(names: list[str]) -> bool:
    """Whether the time in these timecodes never leaps. Only its minutes and seconds are read."""
    times = []
    for name in names:
        digits = "".join(INTEGER.findall(name)[:-1])
        times.append(60 * int(digits[-4:-2] or 0) + int(digits[-2:]))
    return all((after - before) % 3600 <= MAX_PAUSE for before, after in pairwise(times))


def fraction_runs_on(names: list[str], index: int) -> bool:
    """Whether the number at this index is a fraction of a second: 7_920, 7_960, 8_000, 8_040."""
    digits = max(len(INTEGER.findall(name)[index]) for name in names)
    # Tenths of a second rise by ones, as the count of a short clip does. Only a point tells.
    if digits == 1 and not DECIMAL_POINT.search(names[0]):
        return False

    within_seconds = []  # the steps from one frame to the next
    across_seconds = []
    for before, after in pairwise(integers_in(name) for name in names):
        step = (after[index] - before[index]) / 10**digits
        if before[:index] == after[:index]:
            within_seconds.append(step)
            continue
        # The last digit of the seconds rises by one, from 59 to 00 too.
        seconds = (after[index - 1] - before[index - 1]) % 10
        across_seconds.append((seconds or 10) + step)
    return max(across_seconds) <= MAX_LEAP * median(within_seconds)


def check_numbers_differ(folder: Path, names: list[str], numbers: dict[str, list[int]]) -> None:
    if not numbers[names[0]]:
        raise UserError(f"the pictures in {folder} have no numbers to order them by; {RENUMBER}.")
    for one, other in pairwise(names):
        if numbers[one] == numbers[other]:
            raise UserError(f"{folder} has both {one} and {other}; {RENUMBER}.")


def check_count_is_in_order(folder: Path, names: list[str], columns: list[tuple[int, ...]]) -> None:
    """In x90_frame2.png, another number stands before the count."""
    if len(names) <= MAX_COUNT_BY_CHANCE or TIMECODE.search(names[0]):
        return
    for column in columns:
        count = list(range(min(column), min(column) + len(column)))
        if sorted(column) == count and list(column) != count:
            cause = f"the numbers in names such as {names[0]} give two orders for {folder}"
            raise UserError(f"{cause}; {RENUMBER}.")


def check_count_does_not_run_over(
    folder: Path, names: list[str], columns: list[tuple[int, ...]]
) -> None:
    """Sorted, 9998, 9999, 0001, 0002 has one great leap, in the first number that changes."""
    leading = next(column for column in columns if column[0] != column[-1])
    leap, before, after = max((b - a, a, b) for a, b in pairwise(leading))
    other_steps = leading[-1] - leading[0] - leap
    has_both_ends = leading[0] <= 1 and HIGHEST.fullmatch(str(leading[-1]))
    is_great = leap > other_steps + 10  # clearly more than all the other steps together
    # A clock without leading zeros loses a digit: after 1:25:59 comes 1:26:0.
    has_lost_a_digit = len(str(before)) < len(str(after)) and before >= 100
    if len(names) > 2 and is_great and (has_both_ends or has_lost_a_digit):
        cause = f"the order of the frames in {folder} is unclear (is {names[0]} after {names[-1]}?)"
        raise UserError(f"{cause}; {RENUMBER}.")
