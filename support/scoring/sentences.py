"""Files of sentences to score, and how those of two files are paired.

A file is a table, or has a sentence a line, perhaps after its clip's name and a tab or a bar.
"""

import io
import re
from dataclasses import dataclass, replace
from pathlib import Path

from support.errors import UserError
from support.files import read_text
from support.options import DataOptions, EvaluationOptions
from support.reading import annotations, tables
from support.scoring.not_words import LABEL, SUFFIX, check_only_words
from support.scoring.text import UNSPACED
from support.splits import split_named, without_split

GZIP_SIGNATURE = b"\x1f\x8b"
LIKE_A_HEADER = re.compile(rf"((\w+_)?{LABEL}\W+)+")  # such as "clip_id,prediction"
SEPARATOR = re.compile(r"[\t|]")  # between a name and its sentence


@dataclass(frozen=True)
class Sentences:
    texts: list[str]
    names: list[str] | None  # of the clips, if the file has them
    source: str  # for messages
    blank_lines: frozenset[int] = frozenset()  # those that were taken out of a file of references
    names_are_guessed: bool = False  # they are whatever stands before a tab, under no header
    column: str | None = None  # that of the sentences, if the file is a table
    has_other_columns: bool = False  # which were not read


def read_files(args: EvaluationOptions) -> tuple[list[str], Sentences]:
    """The hypotheses of --hyp, in the order of the references, and the references of --ref."""
    found = read_sentences(Path(str(args.ref)), args, args.ref_column, args.split_name)
    references = as_references(found)
    hypotheses = read_hypotheses(Path(str(args.hyp)), args.hyp_column, "hyp", references, args)
    return hypotheses, references


def read_other_system(references: Sentences, args: EvaluationOptions) -> list[str] | None:
    """The hypotheses of --compare, if that is given."""
    if not args.compare:
        return None
    return read_hypotheses(Path(args.compare), args.compare_column, "compare", references, args)


def read_hypotheses(
    path: Path, column: str | None, flag: str, references: Sentences, args: EvaluationOptions
) -> list[str]:
    hypotheses = read_sentences(path, args, column)
    texts = paired(hypotheses, references)

    # A table of results often has the references too, and those would score 100.
    is_same_file = bool(args.ref) and path.samefile(str(args.ref))
    is_same_column = is_same_file and hypotheses.column and hypotheses.column == references.column
    seems_a_copy = column is None and hypotheses.has_other_columns and texts == references.texts
    if is_same_column or seems_a_copy:
        cause = f"the column {hypotheses.column} of {path} holds the references themselves"
        raise UserError(f"{cause}; name that of the translations with --{flag}-column.")
    return texts


def read_sentences(
    path: Path, args: DataOptions, column: str | None, split: str | None = None
) -> Sentences:
    """`column` is that of a table's sentences. `split` picks the rows of one that has several."""
    if is_label_file(path):
        return from_rows(annotations.read_labels(path), path)

    lines = io.StringIO(read_text(path)).readlines()
    tables.refuse_other_formats(path, lines, "leave only the sentences, one on each line")
    if column or is_table(path, lines, args):
        return read_column(path, lines, args, column, split)

    names = None
    filled = [line for line in lines if line.strip()]
    if has_names(filled):
        pairs = [name_and_text(line) for line in filled]
        names = [name.strip() for name, _ in pairs]
        lines = [text for _, text in pairs]

    texts = [line.strip() for line in lines]
    check_only_words(texts, path)
    return Sentences(texts, names, str(path), names_are_guessed=names is not None)


def is_label_file(path: Path) -> bool:
    """Those of GFSLT-VLP and Uni-Sign are the only ones here that are gzipped."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(2) == GZIP_SIGNATURE


def read_column(
    path: Path, lines: list[str], args: DataOptions, column: str | None, split: str | None
) -> Sentences:
    wanted = annotations.wanted_columns(args)
    if column:  # which is enough to find the header, so the clips need no names
        choices = [choice | {"text": tables.column_name(column)} for choice in wanted.choices]
        nameless = [{"text": tables.column_name(column), "split": "split"}]
        wanted = tables.Wanted(choices + nameless, wanted.optional)

    rows = [row for row in annotations.read_rows(path, wanted) if is_in_split(row, split)]
    header = tables.find_header(lines, wanted)
    assert header is not None  # or the rows would have been refused
    return replace(
        from_rows(rows, path),
        column=header.columns["text"],
        has_other_columns=header.width > len(set(header.positions.values())),
    )


def from_rows(rows: list[annotations.Row], path: Path) -> Sentences:
    names = [row.clip_name for row in rows]
    return Sentences([row.text for row in rows], names if any(names) else None, str(path))


def is_table(path: Path, lines: list[str], args: DataOptions) -> bool:
    header = tables.find_header(lines, annotations.wanted_columns(args))
    if path.suffix.lower() not in (".csv", ".tsv"):
        # A sentence may list "video, text". It has a space after the comma, and a header has not.
        return header is not None and not re.search("[,;] ", lines[header.line])

    # A header with unknown columns is no sentence either. Reading it as a table will refuse it.
    columns_are_given = args.columns is not None and "columns" not in args.inherited
    first_line = lines[0][:99] if lines else ""
    return header is not None or columns_are_given or bool(LIKE_A_HEADER.fullmatch(first_line))


def is_in_split(row: annotations.Row, split: str | None) -> bool:
    if split is None or row.split is None:
        return True
    return split_named(row.split, row.where) == split


def has_names(lines: list[str]) -> bool:
    """Whether most lines have a tab or a bar after some text."""
    separated = [line for line in lines if SEPARATOR.search(line.lstrip())]
    if len(separated) <= len(lines) / 2:
        return False

    # If nothing follows any of them, they may be stray tabs after sentences.
    pairs = [SEPARATOR.split(line, maxsplit=1) for line in separated]
    anything_follows = any(after.strip() for _, after in pairs)
    looks_like_sentences = any(" " in before for before, _ in pairs)
    return anything_follows or not looks_like_sentences


def name_and_text(line: str) -> tuple[str, str]:
    """A line without a separator is a name: an editor may strip the tab before an empty text."""
    separator = "\t" if "\t" in line else "|"
    name, _, text = line.partition(separator)
    return name, text


def as_references(sentences: Sentences) -> Sentences:
    """Without their empty lines. A named clip must have a sentence."""
    blank_lines = frozenset(i for i, text in enumerate(sentences.texts) if not text)
    if sentences.names and blank_lines:
        name = sentences.names[min(blank_lines)]
        raise UserError(f"{sentences.source} has no sentence for {name}.")

    texts = [text for text in sentences.texts if text]
    if not texts:
        raise UserError(f"{sentences.source} holds no sentences.")
    return replace(sentences, texts=texts, blank_lines=blank_lines)


def paired(hypotheses: Sentences, references: Sentences) -> list[str]:
    """A hypothesis for each reference: by name where both have names, and otherwise by line."""
    texts = hypotheses.texts
    if not hypotheses.names:
        texts = without_blank_lines(hypotheses, references)
    if len(texts) != len(references.texts):
        ours = f"{hypotheses.source} has {len(texts)} sentences"
        raise UserError(f"{ours}, and {references.source} has {len(references.texts)}.")

    if not hypotheses.names or not references.names:
        check_names_are_no_sentences(hypotheses)
        check_names_are_no_sentences(references)
        return texts
    if hypotheses.names == references.names:
        return texts

    for simplify in (without_split, bare_name):
        found = [simplify(name) for name in hypotheses.names]
        wanted = [simplify(name) for name in references.names]
        by_name = dict(zip(found, texts, strict=True))
        if sorted(by_name) == sorted(wanted):
            return [by_name[name] for name in wanted]

    odd_name = min(set(found) ^ set(wanted), default="a repeated name")
    both = f"{hypotheses.source} and {references.source}"
    raise UserError(f"{both} do not list the same clips ({odd_name}).")


def check_names_are_no_sentences(sentences: Sentences) -> None:
    """With no names in the other file to confirm them, they may be sentences before glosses."""
    if not sentences.names or not sentences.names_are_guessed:
        return
    if sum(is_like_a_sentence(name) for name in sentences.names) > len(sentences.names) / 2:
        example = sentences.texts[0][:60]
        cause = f"{sentences.source} has a second column after its sentences, such as {example!r}"
        raise UserError(f"{cause}; remove it, or give the file a header with video and text.")


def is_like_a_sentence(cell: str) -> bool:
    """It has several words. A clip's name has a folder, a suffix or an underscore, or few words."""
    if re.search(rf"[/\\_]|{SUFFIX}", cell):
        return False
    words = [word for word in cell.split() if not word.isdecimal()]
    return len(words) >= 2 or len(UNSPACED.findall(cell)) >= 4


def without_blank_lines(hypotheses: Sentences, references: Sentences) -> list[str]:
    """An empty line is an empty translation, unless the references have none there."""
    reference_lines = len(references.texts) + len(references.blank_lines)
    texts = []
    for i, text in enumerate(hypotheses.texts):
        if i in references.blank_lines:
            if text:
                cause = f"line {i + 1} of {references.source} is empty"
                raise UserError(f"{cause}, and that of {hypotheses.source} is not.")
        elif text or i < reference_lines:
            texts.append(text)
    return texts


def bare_name(name: str) -> str:
    """Without folders or a video's suffix, because a/b.mp4 may be called b."""
    return re.sub(rf".*[/\\]|{SUFFIX}", "", name)
