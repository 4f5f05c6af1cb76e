"""Tables as people save them: any common separator, a title above the header, empty rows, extra columns."""

import csv, io, re
from collections.abc import Collection, Sequence
from pathlib import Path
from support.cli import UserError
from support.files import read_text

SEPARATORS = ",;\t|"
HEADER_WITHIN = 100  # lines
Columns = dict[str, str]  # a role, such as "video", and the name of its column
Row = dict[str, str]  # a role and its cell. "where" is the file and the row's number.


def column_name(cell: str) -> str:
    return "_".join(cell.lower().replace("-", " ").split())


def find_header(lines: list[str], choices: Sequence[Columns], optional: Collection[str]) -> tuple | None:
    """The first line that has the columns of one of the choices: its index, separator and names, and that choice."""
    for index, line in enumerate(lines[:HEADER_WITHIN]):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
            names = list(map(column_name, cells))
            for columns in choices:
                if all(name in names or role in optional for role, name in columns.items()):
                    return index, separator, names, columns
    return None


def read_table(path: Path, choices: Sequence[Columns], optional: Collection[str] = ()) -> list[Row]:
    """Every cell stays text. A role in `optional` may have no column, and is then in no row."""
    lines = io.StringIO(read_text(path)).readlines()
    if not (found := find_header(lines, choices, optional)):
        wanted = " and ".join(name for role, name in choices[0].items() if role not in optional)
        first = next((line for line in lines if re.search(f"[{SEPARATORS}]", line)), "".join(lines[:1]))
        has = ", ".join(re.split(f"[{SEPARATORS}]", first.strip()[:300])) or "none"
        raise UserError(f"{path} needs the columns {wanted}, and has {has}; name them with --columns video=A,text=B.")
    start, separator, header, columns = found
    if twice := [name for name in columns.values() if header.count(name) > 1]:
        raise UserError(f"{path} has two columns called {twice[0]}; rename one.")
    at = {role: header.index(name) for role, name in columns.items() if name in header}
    timed = [name for name in header if re.match("(start|begin|end|stop)(_|time|$)", name)]
    if timed and {"start", "end"} <= columns.keys() and not {"start", "end"} <= at.keys():
        raise UserError(f"{path} has a column {timed[0]}; give --columns start=A,end=B, or start=,end= for no times.")
    width = 1 + max(index for index, name in enumerate(header) if name)
    # Only the strict reader refuses a stray quote. It would refuse a space after a quoted cell too.
    body = re.sub(f'(?m)((?:"[^"]*")+)(?: +(?=[{separator}]|$))?', r"\1", "".join(lines[start + 1 :]))
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True)
    rows, line, short, long = [], start + 2, "", ""
    try:
        for cells in reader:
            where, line, cells = f"{path.name} row {line}", start + 2 + reader.line_num, list(map(str.strip, cells))
            if not any(cells) or list(map(column_name, cells[:width])) == header[:width]:
                continue
            if any(cells[width:]):
                raise UserError(f"{where} has more cells than the header; put quotes around text with {separator!r}.")
            if len(cells) <= max(at.values()):
                raise UserError(f"{where} has fewer cells than the header; each row needs them all, on one line.")
            # Where rows leave cells out, a full row may be a short one with a comma in its sentence.
            short = short or (where if len(cells) < width else "")
            long = long or (where if separator in ",;" and any(cells[at.get("text", width) + 1 :]) else "")
            if short and long:
                cause = f"a {separator!r} may have cut the sentence in {long}, as {short} has too few cells"
                raise UserError(f"{cause}; fill each row, and put quotes around such text.")
            rows.append({role: cells[index] for role, index in at.items()} | {"where": where})
    except csv.Error:
        raise UserError(f'{path.name} row {line}: a quote (") is stray; double it, and quote its cell.') from None
    return rows
