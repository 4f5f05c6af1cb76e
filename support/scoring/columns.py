"""A table to score: its column of sentences, and what its other columns say of the rows."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from support.errors import UserError
from support.options import EvaluationOptions
from support.reading import annotations, table_header, tables
from support.reading.table_header import TableHeader, Wanted
from support.scoring.pairing import Sentences, is_like_a_sentence, is_shuffled, place_of
from support.splits import SPLIT_WORDS, split_named, splits_in

TABLE_SUFFIXES = (".csv", ".tsv")
MAX_SPLITS = len(SPLIT_WORDS.split("|"))  # values of a column that divides a data set
NAME_OF_GLOSSES = re.compile("gloss|orth|annotation")  # as a column has it
NAME_OF_IDS = re.compile(r"(^|[\W_])(id|idx|index|key|name|file|filename|path|clip|sample)$|^$")


def wanted_columns(column: str | None, args: EvaluationOptions) -> Wanted:
    """`column` is that of the sentences, if a flag names it."""
    wanted = annotations.wanted_columns(args)
    given = annotations.parse_columns(args.columns or "")
    choices = list(wanted.choices)
    if "name" in given:  # there is no video to open, so that is enough
        choices += [
            {role: choice[role] for role in choice if role != "video"} for choice in choices
        ]
    if given.keys() == {"video"} or given.keys() == {"name"}:  # it may be for the other file only
        choices += annotations.KNOWN_COLUMNS

    if column:  # that is enough to find the header by, so the clips need no names
        text = table_header.column_name(column)
        choices.sort(key=lambda choice: choice.get("text") != text)  # first any layout that has it
        choices.append({"split": given.get("split") or "split"})
        choices = [choice | {"text": text} for choice in choices]
    return Wanted(choices, wanted.optional)


def is_table(path: Path, lines: list[str], wanted: Wanted, args: EvaluationOptions) -> bool:
    header = table_header.find_header(path, lines, wanted)
    if path.suffix.lower() not in TABLE_SUFFIXES:
        # A sentence may list "video, text". It has a space after the comma, and a header has not.
        return header is not None and not re.search("[,;] ", lines[header.line])

    columns_are_given = args.columns is not None and "columns" not in args.inherited
    return header is not None or columns_are_given


def read_column(
    path: Path, lines: list[str], wanted: Wanted, args: EvaluationOptions, flag: str
) -> Sentences:
    rows = annotations.read_rows(path, wanted)
    rows = rows_of_split(rows, args.split_name, path)

    header = table_header.find_header(path, lines, wanted)
    assert header is not None  # or the rows would have been refused
    unread = tables.unread_columns(path, lines, header)
    has_other_columns = len(unread) > 0

    may_hide_splits = has_other_columns and "split" not in header.positions
    if args.split and flag == "ref" and may_hide_splits and len(splits_in(path.name)) != 1:
        advice = "name it with --columns split=COLUMN, or leave out --split"
        raise UserError(f"{path} has no column split to take the {args.split} rows by; {advice}.")

    if "split" not in header.positions:
        check_is_named_for(args.split_name, path)
        check_no_column_holds_splits(path, header, unread)
    if header.positions.keys().isdisjoint({"video", "name", "split"}):  # each split may count anew
        check_no_row_is_repeated(path, header, unread)

    if not getattr(args, f"{flag}_column") and not typed_text_column(args):
        check_no_rival_column(path, header, unread, flag)

    # Any column may number the rows, whatever it is called.
    counters = [cells for cells in unread.values() if len(set(cells)) == len(cells)]
    is_by_order = annotations.parse_columns(args.columns or "").get("video") == ""
    return replace(
        from_rows(rows, path),
        column=header.columns["text"],
        has_split_column="split" in header.positions,
        other_columns=tuple(unread.values()),
        may_have_names=has_other_columns and not is_by_order,
        has_shuffled_column=not is_by_order and any(is_shuffled(cells) for cells in counters),
    )


def typed_text_column(args: EvaluationOptions) -> str | None:
    """That of --columns, unless that comes from a checkpoint."""
    if "columns" in args.inherited:
        return None
    return annotations.parse_columns(args.columns or "").get("text")


def check_is_named_for(split: str | None, path: Path) -> None:
    """--split cannot take the test rows from dev.csv."""
    named = splits_in(path.name)
    if split and named and split not in named:
        raise UserError(f"{path} is named for the {min(named)} split, and --split is {split}.")


def check_no_column_holds_splits(
    path: Path, header: TableHeader, unread: dict[int, list[str]]
) -> None:
    """It may have any name. In a file such as test.csv, it tells of an earlier division."""
    if re.fullmatch(SPLIT_WORDS, path.stem.lower()):
        return
    for i, cells in unread.items():
        values = sorted({cell.lower() for cell in cells})
        are_few_words = len(values) <= MAX_SPLITS and not any(" " in value for value in values)
        if are_few_words and any(splits_in(value) != splits_in(values[0]) for value in values):
            advice = f"keep one, or choose it with --columns split={header.names[i]} and --split"
            raise UserError(f"{path} holds {' and '.join(values)}; {advice}.")


def check_names_are_of_split(references: Sentences, split: str | None) -> None:
    """--split takes rows only by a column. Names such as dev/000 show that it has not."""
    if not split or references.has_split_column or split in splits_in(Path(references.source).name):
        return
    names = references.names or []
    all_name_one = all(splits_in(name) for name in names)  # as test_001 does, and by no chance
    for name in names:
        folder_split, _ = place_of(name)
        if folder_split not in (None, split) or (all_name_one and split not in splits_in(name)):
            cause = f"--split is {split}, and the files hold {name}"
            raise UserError(f"{cause}; leave only that split's lines, or leave out the flag.")


def check_no_row_is_repeated(path: Path, header: TableHeader, unread: dict[int, list[str]]) -> None:
    """Two clips may have the same sentences, but not the same id too."""
    distinct_rows = len(set(zip(*unread.values(), strict=True)))
    for i, cells in unread.items():
        # A column of ids tells most rows apart, and as many as all these columns do together.
        holds_ids = NAME_OF_IDS.search(header.names[i]) and len(set(cells)) == distinct_rows
        if holds_ids and len(cells) / 2 < distinct_rows < len(cells):
            [(cell, count)] = Counter(cells).most_common(1)
            cause = f"{path} lists the {header.names[i] or 'row'} {cell} {count} times"
            raise UserError(f"{cause}; keep one row for each.")


def check_no_rival_column(
    path: Path, header: TableHeader, unread: dict[int, list[str]], flag: str
) -> None:
    """In a table of results, the column `text` may be either side."""
    for i, cells in unread.items():
        name = header.names[i]
        filled = [cell for cell in cells if cell]  # a script may have stopped half way
        has_sentences = sum(is_like_a_sentence(cell) for cell in filled) > len(filled) / 2
        is_harmless = flag == "ref" and NAME_OF_GLOSSES.search(name)
        if has_sentences and not is_harmless:
            cause = f"{path} has sentences in both {header.columns['text']} and {name}"
            raise UserError(f"{cause}; name the right column with --{flag}-column.")


def from_rows(rows: list[annotations.Row], path: Path) -> Sentences:
    names = [row.clip_name for row in rows]
    texts = [row.text.strip() for row in rows]
    return Sentences(texts, names if any(names) else None, str(path))


def rows_of_split(
    rows: list[annotations.Row], split: str | None, path: Path
) -> list[annotations.Row]:
    """A table with a column of splits is scored one split at a time."""
    present = sorted({row.split.lower() for row in rows if row.split})
    if split is None and len(present) > 1:
        raise UserError(f"{path} holds {' and '.join(present)}; choose one with --split.")
    if split is None or not present:
        return rows

    chosen = [row for row in rows if split_named(row.split or "", row.where) == split]
    if not chosen:
        raise UserError(f"{path} has no {split} rows, only {' and '.join(present)}.")
    return chosen
