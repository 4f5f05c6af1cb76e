"""Files of sentences to score, and how those of two files are paired.

A file is a table, or has a sentence a line, perhaps after its clip's name and a tab or a bar.
"""

import io
import re
from dataclasses import dataclass
from pathlib import Path

from support.errors import UserError
from support.files import read_text
from support.options import DataOptions
from support.reading import annotations, tables
from support.reading.annotations import split_named, without_split
from support.scoring.not_words import LABEL, SUFFIX, check_only_words

LIKE_A_HEADER = re.compile(rf"((\w+_)?{LABEL}\W+)+")  # such as "clip_id,prediction"
SEPARATOR = re.compile(r"[\t|]")  # between a name and its sentence


@dataclass(frozen=True)
class Sentences:
    texts: list[str]
    names: list[str] | None  # of the clips, if the file has them
    source: str  # for messages
    blank_lines: frozenset[int] = frozenset()  # those that were taken out of a file of references


def read_files(
    hyp: str, ref: str, split: str | None, args: DataOptions
) -> tuple[list[str], Sentences]:
    """The hypotheses, in the order of the references, and the references."""
    references = as_references(read_sentences(Path(ref), args, split))
    hypotheses = paired(read_sentences(Path(hyp), args), references)
    return hypotheses, references


def read_other_system(
    path: str | None, references: Sentences, args: DataOptions
) -> list[str] | None:
    """The hypotheses of --compare, if that is given."""
    if not path:
        return None
    return paired(read_sentences(Path(path), args), references)


def read_sentences(path: Path, args: DataOptions, split: str | None = None) -> Sentences:
    """`split` picks the rows of a table that has several."""
    lines = io.StringIO(read_text(path)).readlines()
    if is_table(path, lines, args):
        rows = annotations.read_rows(path, annotations.wanted_columns(args))
        rows = [row for row in rows if is_in_split(row, split)]
        return Sentences([row.text for row in rows], [row.clip_name for row in rows], str(path))

    names = None
    filled = [line for line in lines if line.strip()]
    if has_names(filled):
        pairs = [name_and_text(line) for line in filled]
        names = [name.strip() for name, _ in pairs]
        lines = [text for _, text in pairs]

    texts = [line.strip() for line in lines]
    check_only_words(texts, path)
    return Sentences(texts, names, str(path))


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
    return Sentences(texts, sentences.names, sentences.source, blank_lines)


def paired(hypotheses: Sentences, references: Sentences) -> list[str]:
    """A hypothesis for each reference: by name where both have names, and otherwise by line."""
    texts = hypotheses.texts
    if not hypotheses.names:
        texts = without_blank_lines(hypotheses, references)
    if len(texts) != len(references.texts):
        ours = f"{hypotheses.source} has {len(texts)} sentences"
        raise UserError(f"{ours}, and {references.source} has {len(references.texts)}.")

    if not hypotheses.names or not references.names or hypotheses.names == references.names:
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
