"""Tables as people save them: any common separator, a title, empty rows and extra columns."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from support.errors import UserError
from support.files import read_text
from support.reading.times import LENGTH, OTHER_UNIT, UNSET, Column, column_of_times

# What spreadsheets, pandas, R and databases write in a cell that has no value.
NO_VALUE = re.compile(
    r"#N/A|#NV|#[¿¡A-ZÀ-ÞА-Я0-9/_]+[!?]"  # the last is any error, such as #REF!, #DIV/0! or #NOM?
    r"|N/A|n/a|NA|<NA>|nan|NaN|NULL|null|None|undefined|\\N"
)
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


class WrittenRow(NamedTuple):
    where: str  # the file, and the row's number in it
    cells: list[str]
    line: str  # its first


@dataclass(frozen=True)
class TableRow:
    where: str  # the file, and the row's number in it
    cells: dict[str, str]  # by role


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


def read_table(path: Path, wanted: Wanted) -> list[TableRow]:
    """Every cell stays text. What is ambiguous is refused, by its row."""
    lines = io.StringIO(read_text(path)).readlines()
    header = find_header(path, lines, wanted)
    if header is None:
        advice = "make a CSV table of it, with the columns video and text, and start and end if any"
        refuse_other_formats(path, lines, advice)
        raise missing_columns(path, lines, wanted)
    check_header(path, header)
    check_no_row_is_above(path, lines, header)
    check_no_times_are_unread(path, lines, header)

    positions = header.positions
    width = header.width
    rows = []
    written_rows = []

    for written in split_rows(path, lines, header):
        where, cells, _ = written
        as_names = [column_name(cell) for cell in cells[:width]]
        repeats_header = as_names == header.names[:width]
        is_empty_sentence = positions == {"text": 0} and cells == [""]  # which is written ""
        if repeats_header or not (any(cells) or is_empty_sentence):
            continue
        has_role_names = all(header.names[i] in as_names for i in positions.values())
        if has_role_names and len(set(as_names) & set(header.names[:width]) - {""}) > 1:
            raise UserError(f"{where} is a second header, with other columns; make them alike.")
        if any(cells[width:]):
            advice = f"put quotes around text with {header.separator!r}"
            raise UserError(f"{where} has more cells than the header; {advice}.")
        if len(cells) <= max(positions.values()):
            advice = "each row needs them all, on one line"
            raise UserError(f"{where} has fewer cells than the header; {advice}.")

        written_rows.append(written)
        rows.append(TableRow(where, {role: cells[index] for role, index in positions.items()}))

    check_no_sentence_is_cut(written_rows, header, lines[header.line])
    return rows


def check_no_sentence_is_cut(rows: list[WrittenRow], header: TableHeader, heading: str) -> None:
    """If an empty column follows the sentences, it takes in what follows an unquoted comma."""
    separator = header.separator
    text = header.positions.get("text")
    if text is None or separator not in ",;" or not rows:
        return

    advice = "fill each row, and put quotes around such text"
    shortest = min(rows, key=lambda row: len(row.cells))
    spaced = f"{separator} "
    for where, cells, line in rows:
        if not any(cells[text + 1 :]):
            continue
        cause = f"a {separator!r} may have cut the sentence in {where}"
        if len(cells) > len(shortest.cells):
            raise UserError(f"{cause}, as {shortest.where} has fewer cells; {advice}.")

        # Within a sentence a space follows it. Some people put one between all their cells.
        spaces_its_cells = spaced in heading or spaced + cells[text] in line
        runs_on = cells[text] and spaced.join(cells[text : text + 2]) in line
        if runs_on and not spaces_its_cells:
            raise UserError(f"{cause}, as a space follows it; {advice}.")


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
    separator = header.separator
    rows_are_spaced = any(is_spaced(line, separator) for line in lines[header.line :])
    for number, line in enumerate(lines[: header.line], start=1):
        cells = next(csv.reader([line[:MAX_HEADER_LENGTH]], delimiter=separator), [])
        filled = [cell for cell in cells if cell.strip()]
        has_every_role = len(cells) > max(header.positions.values())
        is_prose = line.startswith("#") or (is_spaced(line, separator) and not rows_are_spaced)
        if has_every_role and len(filled) >= min(2, header.width) and not is_prose:
            cause = f"{path.name} row {number} looks like data, and stands above the header"
            raise UserError(f"{cause}; put the header first.")


def is_spaced(line: str, separator: str) -> bool:
    """Whether a space follows every separator, as in "My clips, 2026"."""
    return line.count(separator) == line.count(f"{separator} ") > 0


def check_no_times_are_unread(path: Path, lines: list[str], header: TableHeader) -> None:
    """To pass over a column of times would make each clip a whole video."""
    times = {"start", "end"}
    are_turned_off = not times <= header.columns.keys()
    if are_turned_off:
        return

    without_times = {role: name for role, name in header.columns.items() if role not in times}
    unread = unread_columns(path, lines, replace(header, columns=without_times))
    if times <= header.positions.keys():
        own_cells = [cell for role in times for cell in unread.get(header.positions[role], [])]
        if not all(UNSET.fullmatch(cell) for cell in own_cells):  # it has times, and they are read
            return

    column = column_of_times({i: Column(header.names[i], cells) for i, cells in unread.items()})
    if column is not None:
        advice = "give --columns start=A,end=B, or start=,end= for no times"
        raise UserError(f"{path} has a column {column.name}; {advice}.")


def unread_columns(path: Path, lines: list[str], header: TableHeader) -> dict[int, list[str]]:
    """The cells of each column that has no role, by its index."""
    rows = []
    for _, cells, _ in split_rows(path, lines, header):
        if any(cells):
            left_out = header.width - len(cells)
            rows.append(cells + [""] * left_out)
    read = header.positions.values()
    return {i: [cells[i] for cells in rows] for i in range(header.width) if i not in read}


def split_rows(path: Path, lines: list[str], header: TableHeader) -> Iterator[WrittenRow]:
    """Each row below the header. A row may span lines."""
    body = "".join(lines[header.line + 1 :])

    # Only csv's strict reader refuses a stray quote, but it refuses spaces after a quoted cell too.
    # So those spaces are removed first.
    quoted_text = '((?:"[^"]*")+)'
    spaces_to_end = f"(?: +(?=[{header.separator}]|$))?"
    body = re.sub(quoted_text + spaces_to_end, r"\1", body, flags=re.MULTILINE)

    reader = csv.reader(
        io.StringIO(body), delimiter=header.separator, skipinitialspace=True, strict=True
    )
    first_number = header.line + 2  # people count from 1
    number = first_number
    try:
        for cells in reader:
            where = f"{path.name} row {number}"
            cells = [cell.strip() for cell in cells]
            check_holds_no_rows(cells, header, where)
            if not is_markdown_rule(header.separator.join(cells)):
                yield WrittenRow(where, cells, lines[number - 1])
            number = first_number + reader.line_num
    except csv.Error:
        advice = "double it, and quote its cell"
        raise UserError(f'{path.name} row {number}: a quote (") is stray; {advice}.') from None


def check_holds_no_rows(cells: list[str], header: TableHeader, where: str) -> None:
    """One sentence may open a quotation that a later one closes. To csv, all that is one cell."""
    separator = header.separator
    if not any("\n" in cell and separator in cell for cell in cells):
        return
    # A sentence of several lines may have commas. But a space follows them, and each line seldom
    # has just as many as a row.
    bare_separator = rf"\n.*{re.escape(separator)}[^\s\d]"
    starts_a_cell = any(re.search(bare_separator, cell) for cell in cells)
    lines = [line for line in separator.join(cells).split("\n") if line.strip()]
    are_like_rows = all(line.count(separator) == header.width - 1 for line in lines)
    if starts_a_cell or are_like_rows:
        advice = "keep each sentence on one line, double its quotes, and quote its cell"
        raise UserError(f'{where}: a quote (") runs on over the next rows; {advice}.')


def is_markdown_rule(line: str) -> bool:
    """Such as |:---|---:|, under the header."""
    return "|" in line and "---" in line and not line.strip("|-: ")
