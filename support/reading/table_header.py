"""Finding a table's header: its line, its separator, and which column has which role."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from support.errors import UserError
from support.reading.times import LENGTH, OTHER_UNIT

SEPARATORS = ",;\t|"
HEADER_WITHIN = 100  # lines
MAX_HEADER_LENGTH = 100_000
# What people have in the place of a table, and how each shows in a file's first lines.
OTHER_FORMATS = {
    "subtitles (SRT or WebVTT)": re.compile(r"^[\d:.,]+ *--> *\d", re.MULTILINE),
    "JSON": re.compile(r'\A\s*(\[\s*)?\{\s*"'),
    "XML, as ELAN's files are": re.compile(r"\A\s*<(\?xml|ANNOTATION_DOCUMENT)"),
}

Columns = dict[str, str]  # each role, such as "video", with the name of its column


@dataclass(frozen=True)
class Wanted:
    """The columns that a reader can use."""

    choices: Sequence[Columns]  # in the order to try them
    optional: frozenset[str] = frozenset()  # the roles that may have no column

    def required(self, columns: Columns) -> list[str]:
        return [name for role, name in columns.items() if role not in self.optional]


@dataclass(frozen=True)
class TableHeader:
    line: int  # counted from 0
    separator: str
    names: list[str]
    columns: Columns  # the choice that it fits

    @property
    def positions(self) -> dict[str, int]:
        """The index of each role's column."""
        present = {role: name for role, name in self.columns.items() if name in self.names}
        return {role: self.names.index(name) for role, name in present.items()}

    @property
    def width(self) -> int:
        """The number of columns, without any unnamed ones at the end."""
        return 1 + max(index for index, name in enumerate(self.names) if name)


def column_name(cell: str) -> str:
    """Letter case, spaces and dashes make no difference: "Raw Text" and "raw-text" are raw_text."""
    words = cell.lower().replace("-", " ").split()
    return "_".join(words)


def find_header(path: Path, lines: list[str], wanted: Wanted) -> TableHeader | None:
    """The first line that, with one of the separators, has the columns of one of the choices."""
    separators = SEPARATORS
    if path.suffix.lower() == ".tsv":  # a header of one column fits any, so the order counts
        separators = "\t" + SEPARATORS.replace("\t", "")
    for index, line in enumerate(lines[:HEADER_WITHIN]):
        start = line[:MAX_HEADER_LENGTH]
        for separator in separators:
            cells = next(csv.reader([start], delimiter=separator, skipinitialspace=True), [])
            names = [column_name(cell) for cell in cells]
            for columns in wanted.choices:
                if all(name in names for name in wanted.required(columns)):
                    return TableHeader(index, separator, names, columns)
    return None


def refuse_other_formats(path: Path, lines: list[str], advice: str) -> None:
    start = "".join(lines[:HEADER_WITHIN])[:MAX_HEADER_LENGTH]
    for name, pattern in OTHER_FORMATS.items():
        if pattern.search(start):
            raise UserError(f"{path} holds {name}; {advice}.")


def missing_columns(path: Path, lines: list[str], wanted: Wanted) -> UserError:
    """The error for a table without a header that fits. It shows the likeliest header."""
    any_separator = re.compile(f"[{SEPARATORS}]")
    candidates = [line for line in lines if any_separator.search(line)] or lines or [""]
    found = ", ".join(any_separator.split(candidates[0].strip()[:300])) or "none"

    fewest = min(wanted.choices, key=lambda columns: len(wanted.required(columns)))
    if fewest.keys() - wanted.optional == {"text"}:  # a flag such as --hyp-column has named it
        return UserError(f"{path} has no column {fewest['text']}; it has {found}.")

    needed = " and ".join(wanted.required(fewest))
    advice = "name them with --columns video=A,text=B"
    return UserError(f"{path} needs the columns {needed}, and has {found}; {advice}.")


def check_header(path: Path, header: TableHeader) -> None:
    for name in header.columns.values():
        if header.names.count(name) > 1:
            raise UserError(f"{path} has two columns called {name}; rename one.")
    for role in header.positions.keys() & {"start", "end"}:
        if OTHER_UNIT.search(header.columns[role]):
            cause = f"times must be seconds, and the column {header.columns[role]} of {path} is not"
            raise UserError(f"{cause}; convert it, and rename it.")
        if LENGTH.search(header.columns[role]):
            cause = f"the column {header.columns[role]} of {path} holds lengths, and not times"
            raise UserError(f"{cause}; add each to its start, in a column called end.")


def check_no_row_is_above(path: Path, lines: list[str], header: TableHeader) -> None:
    """A title may stand there. But `sort` and `shuf` move the header down among the rows."""
    if header.line == 0:
        return
    separator = header.separator
    below = [line for line in lines[header.line + 1 :] if line.strip()]
    rows_may_be_spaced = not below or any(is_spaced(line, separator) for line in below)
    for number, line in enumerate(lines[: header.line], start=1):
        cells = next(csv.reader([line[:MAX_HEADER_LENGTH]], delimiter=separator), [])
        filled = [cell for cell in cells if cell.strip()]
        has_every_role = len(cells) > max(header.positions.values())
        is_prose = line.startswith("#") or (is_spaced(line, separator) and not rows_may_be_spaced)
        if has_every_role and len(filled) >= min(2, header.width) and not is_prose:
            cause = f"{path.name} row {number} looks like data, and stands above the header"
            raise UserError(f"{cause}; put the header first.")


def is_spaced(line: str, separator: str) -> bool:
    """Whether a space follows every separator, as in "My clips, 2026"."""
    return line.count(separator) == line.count(f"{separator} ") > 0
