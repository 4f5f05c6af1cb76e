"""Tables as people save them: any common separator, a title, empty rows and extra columns."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from support.errors import UserError
from support.files import read_text
from support.reading.table_header import (
    TableHeader,
    Wanted,
    check_header,
    check_no_row_is_above,
    column_name,
    find_header,
    missing_columns,
    refuse_other_formats,
)
from support.reading.times import UNSET, Column, column_of_times

# What spreadsheets, pandas, R and databases write in a cell that has no value.
NO_VALUE = re.compile(
    r"#N/A|#NV|#[¿¡A-ZÀ-ÞА-Я0-9/_]+[!?]"  # the last is any error, such as #REF!, #DIV/0! or #NOM?
    r"|N/A|n/a|NA|<NA>|nan|NaN|NULL|null|None|undefined|\[object Object\]|\\N"
)
COLUMN_WORD = re.compile(  # what headers are made of, and no clip's row
    r"(\w+_)?(id|name|video|clip|file|path|text|sentence|label|translation|output|source|split"
    r"|pred\w*|hyp\w*|ref\w*|gt|gold|target|(ground.?)?truth)s?"
)


class WrittenRow(NamedTuple):
    where: str  # the file, and the row's number in it
    cells: list[str]
    line: str  # its first


@dataclass(frozen=True)
class TableRow:
    where: str  # the file, and the row's number in it
    cells: dict[str, str]  # by role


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
        if is_another_header(as_names, header):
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
        if len(shortest.cells) < max(len(cells), header.width):
            raise UserError(f"{cause}, as {shortest.where} has too few cells; {advice}.")

        # Within a sentence a space follows it. Some people put one between all their cells.
        spaces_its_cells = spaced in heading or spaced + cells[text] in line
        runs_on = cells[text] and spaced.join(cells[text : text + 2]) in line
        if runs_on and not spaces_its_cells:
            raise UserError(f"{cause}, as a space follows it; {advice}.")


def is_another_header(names: list[str], header: TableHeader) -> bool:
    """As when `cat` has joined two tables. It has the first one's names, or only usual ones."""
    filled = set(names) - {""}
    has_role_names = all(header.names[i] in names for i in header.positions.values())
    if has_role_names and len(filled.intersection(header.names[: header.width])) > 1:
        return True
    return len(filled) > 1 and all(COLUMN_WORD.fullmatch(name) for name in filled)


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
    quote = None if quotes_are_text(body, header) else '"'

    # Only csv's strict reader refuses a stray quote, but it refuses spaces after a quoted cell too.
    # So those spaces are removed first.
    quoted_text = '((?:"[^"]*")+)'
    spaces_to_end = f"(?: +(?=[{header.separator}]|$))?"
    body = re.sub(quoted_text + spaces_to_end, r"\1", body, flags=re.MULTILINE)

    reader = csv.reader(
        io.StringIO(body),
        delimiter=header.separator,
        quotechar=quote,
        skipinitialspace=True,
        strict=True,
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


def quotes_are_text(body: str, header: TableHeader) -> bool:
    """A script may just join its cells with tabs. It then has quotes as no table's writer would."""
    if header.separator != "\t" or '"' not in body or '""' in body:
        return False
    rows = [line.split("\t") for line in body.split("\n") if line.strip()]
    is_a_row_a_line = header.width > 1 and all(len(cells) >= header.width for cells in rows)
    with_quotes = [cell.strip() for cells in rows for cell in cells if '"' in cell]
    return is_a_row_a_line and not all(re.fullmatch('"[^"]*"', cell) for cell in with_quotes)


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
