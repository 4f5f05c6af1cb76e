"""Times in a table, and the signs that a column holds some."""

import re
from itertools import pairwise
from typing import NamedTuple

# In a column's name:
TIME_WORD = re.compile(
    "start|begin|onset|offset|seek|time_?code|(first|last)_?frame|(?<![a-z])(end|stop|from)"
)
LENGTH = re.compile("duration|length|(?<![a-z])(dur|len)(?![a-z])")
OTHER_UNIT = re.compile("frame|milli|(?<![a-z])ms")  # for times that are not seconds
COUNTER = re.compile(r"(\w*_)?(id|index|idx|number|no|n|#)?")  # that of row numbers
NO_TIME = re.compile(  # what tables of clips, and of results, often have
    "frames|fps|rate|width|height|size|signer|speaker|label|class|take|year|count|words"
    "|(?<![a-z])age|score|bleu|rouge|chrf|loss|prob|epoch|seed"
)

# In a cell:
UNSET = re.compile(r"(-1(\.0*)?)?")  # an empty cell, or -1
NUMBER = re.compile(r"[0-9:]{0,20}[.,]?[0-9]{1,20}")
# Such as 0:12.5, or pandas' 0 days 00:00:12.
CLOCK = re.compile(r"(0 days )?[0-9]+(:[0-9]{2}){1,3}([.,][0-9]+)?")
WITH_UNIT = re.compile(r"([0-9]{1,2}h)?([0-9]{1,3}m)?[0-9.,]{1,20} ?(s|secs?)")  # 1m12.5s
EXACT_RANGE = re.compile(r"[0-9]+[:.,][0-9:.,]+ *(-+>?|–) *[0-9][0-9:.,]*")  # 2.5-4
WORD = re.compile(r"(?<![0-9])[^\W\d][\w./-]*|x[0-9]+")  # np.float64, take_2, or part of 480x640
TIME = re.compile(r"[0-9]{1,20}(?::[0-9]{2}){0,3}(?:\.[0-9]*)?")
DATE = re.compile(r".*[./ ](19|20)[0-9]{2}")  # 1.5.2020, or 1 May 2020
NAMED_TIME = re.compile(r"""(?i)(start|begin)\w*["']? *[:=] *["']?[0-9]""")  # {"start": 2.5}


class Column(NamedTuple):
    name: str
    cells: list[str]


def column_of_times(columns: dict[int, Column]) -> Column | None:
    """The first that seems to hold times, of those columns that have no role, by their indices."""
    for i, column in columns.items():
        if holds_times(column):
            return column
        if i + 1 in columns and rises_to(column, columns[i + 1]):
            return column

    # Under any other names, two columns of numbers may be starts, and ends or lengths.
    unknown = [i for i, column in columns.items() if holds_unknown_numbers(column)]
    for i, j in pairwise(unknown):
        goes_with_it = j == i + 1 or LENGTH.search(columns[j].name)
        may_be_lengths = goes_with_it and not LENGTH.search(columns[i].name)
        if may_be_lengths or rises_to(columns[i], columns[j]):
            return columns[i]
    return None


def holds_times(column: Column) -> bool:
    """By its own name or cells."""
    filled = [cell for cell in column.cells if cell]
    if TIME_WORD.search(column.name) and any(re.match(r"\.?\d", cell) for cell in filled):
        return True
    is_length = LENGTH.search(column.name)
    if not is_length and any(CLOCK.fullmatch(cell) or WITH_UNIT.fullmatch(cell) for cell in filled):
        return True

    if any(EXACT_RANGE.fullmatch(cell) or NAMED_TIME.search(cell) for cell in filled):
        return True

    # A range may be written in any way, and has two numbers. So has an id such as 1-2. They count
    # only if most cells are such, and each rises.
    ranges = []
    for cell in filled:
        without_words = WORD.sub(" ", cell)
        numbers = TIME.findall(without_words)
        if len(numbers) > 2:  # they may have decimal commas
            numbers = TIME.findall(without_words.replace(",", "."))
        if len(numbers) == 2 and not DATE.fullmatch(cell):
            ranges.append((numbers[0], numbers[1]))
    return len(ranges) > len(filled) / 2 and are_starts_and_ends(ranges)


def rises_to(column: Column, later: Column) -> bool:
    """Whether the later column has a larger number in each row."""
    if COUNTER.fullmatch(column.name):
        return False
    rows = zip(column.cells, later.cells, strict=True)
    timed = [row for row in rows if not all(UNSET.fullmatch(cell) for cell in row)]
    pairs = [(a, b) for a, b in timed if NUMBER.fullmatch(a) and NUMBER.fullmatch(b)]
    return bool(pairs) and len(pairs) >= len(timed) / 2 and are_starts_and_ends(pairs)


def holds_unknown_numbers(column: Column) -> bool:
    """Mostly numbers, under a name that does not rule out times."""
    if COUNTER.fullmatch(column.name) or NO_TIME.search(column.name):
        return False
    filled = [cell for cell in column.cells if not UNSET.fullmatch(cell)]
    numbers = [cell for cell in filled if NUMBER.fullmatch(cell)]
    return bool(numbers) and len(numbers) >= len(filled) / 2


def are_starts_and_ends(pairs: list[tuple[str, str]]) -> bool:
    if len(pairs) > 1 and len({end for _, end in pairs}) == 1:  # such as a height or a frame rate
        return False
    return all(seconds_in(start) < seconds_in(end) for start, end in pairs)


def seconds_in(time: str) -> float:
    """Of seconds or of hh:mm:ss.fff, with a point or a comma."""
    seconds = 0.0
    for part in time.replace(",", ".").split(":"):
        seconds = 60 * seconds + float(part or 0)
    return seconds
