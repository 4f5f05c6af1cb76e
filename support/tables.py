"""Tables as people save them: any common separator, a title above the header, empty rows, extra columns."""

import csv
import io
from pathlib import Path

from support.cli import UserError
from support.files import read_text

SEPARATORS = ",;\t|"
HEADER_WITHIN = 100  # lines


def column_names(cells: list[str]) -> list[str]:
    return ["_".join(cell.lower().split()) for cell in cells]


def find_header(lines: list[str], columns: tuple[str, ...]) -> tuple[int, str, list[str]] | None:
    """The first line that names all the columns: its index, its separator and its cells."""
    for index, line in enumerate(lines[:HEADER_WITHIN]):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
            names = column_names(cells)
            if set(columns) <= set(names):
                return index, separator, names
    return None


def read_table(path: Path, *columns: str) -> list[tuple[str, list[str]]]:
    """For each row, where it is ("train.csv row 7") and its cells under `columns`. Every cell stays text."""
    lines = io.StringIO(read_text(path)).readlines()
    if not (found := find_header(lines, columns)):
        raise UserError(f"{path} needs a header row with the columns {' and '.join(columns)}, saved as UTF-8.")
    start, separator, header = found
    if twice := [column for column in columns if header.count(column) > 1]:
        raise UserError(f"{path} has two columns called {twice[0]}; rename one.")
    width = max(index for index, name in enumerate(header) if name) + 1
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
    rows, line = [], start + 1
    try:
        for cells in reader:
            where, raw = f"{path.name} row {line + 1}", "".join(lines[line : start + 1 + reader.line_num])
            line = start + 1 + reader.line_num
            if not quoted_whole(raw, cells):
                raise UserError(f'{where}: a quote (") does not enclose its cell; quote the cell and double the quote.')
            cells = [cell.strip() for cell in cells] + [""] * width
            if any(cells[width:]):
                raise UserError(f"{where} has more cells than the header; put quotes around text with {separator!r}.")
            if any(cells) and column_names(cells[:width]) != header[:width]:
                rows.append((where, [cells[header.index(column)] for column in columns]))
    except csv.Error as error:
        raise UserError(
            f'{path.name} row {line + 1} cannot be read ({error}); look for an unclosed quote (").'
        ) from None
    return rows


def quoted_whole(raw: str, cells: list[str]) -> bool:
    """Whether each cell stands in the row as it is, or in quotes with its own quotes doubled.

    A stray quote fails this. The csv module would drop it, or swallow the rows after it, without a word.
    """
    if '"' not in raw:
        return True
    for cell in cells:
        raw = raw.lstrip(" ")
        written = '"' + cell.rstrip().replace('"', '""') if raw.startswith('"') else cell
        if not raw.startswith(written):
            return False
        rest = raw[len(written) :]
        if raw.startswith('"'):
            if not rest.lstrip().startswith('"'):
                return False
            rest = rest.lstrip()[1:].lstrip(" ")
        raw = rest[1:]  # past the separator
    return True
