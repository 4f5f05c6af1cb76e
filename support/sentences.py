"""Files of sentences to score: a sentence a line, each perhaps after its clip's name and a tab or a bar."""

import io
import re
from pathlib import Path
from typing import NamedTuple

from support.cli import UserError
from support.datasets import clip_name, without_split
from support.files import read_text
from support.tables import find_header, read_table

# The name and sentence columns of the annotation tables that can stand in for such a file.
TABLES = [("name", "translation"), ("sentence_name", "sentence"), ("video", "text")]


class Sentences(NamedTuple):
    texts: list[str]
    names: list[str] | None
    source: str
    blank: frozenset[int] = frozenset()  # the empty lines that were taken out of a file of references


def read_sentences(path: Path) -> Sentences:
    lines = [line.removesuffix("\n") for line in io.StringIO(read_text(path))]
    for columns in TABLES:
        if find_header(lines, columns):
            rows = [cells for _, cells in read_table(path, *columns)]
            return Sentences([text for _, text in rows], [clip_name(name) for name, _ in rows], str(path))
    filled = [line for line in lines if line.strip()]
    split = [re.split(r"[\t|]", line, maxsplit=1) for line in filled if re.search(r"\S.*[\t|]", line)]
    only_stray_tabs = not any(text.strip() for _, text in split) and any(" " in start for start, _ in split)
    if len(split) <= len(filled) / 2 or only_stray_tabs:
        return Sentences([line.strip() for line in lines], None, str(path))
    # An editor may have stripped the tab from a line whose translation is empty.
    rows = [[*re.split(r"\t" if "\t" in line else r"\|", line, maxsplit=1), ""] for line in filled]
    return Sentences([row[1].strip() for row in rows], [row[0].strip() for row in rows], str(path))


def read_hypotheses_and_references(hyp: Path, ref: Path) -> tuple[list[str], Sentences]:
    texts, names, source, _ = read_sentences(ref)
    blank = frozenset(i for i, text in enumerate(texts) if not text)
    if names and blank:
        raise UserError(f"{ref} has no sentence for {names[min(blank)]}.")
    if len(blank) == len(texts):
        raise UserError(f"{ref} holds no sentences.")
    references = Sentences([text for text in texts if text], names, source, blank)
    return paired_with(references, hyp), references


def paired_with(references: Sentences, path: Path) -> list[str]:
    """A file's sentences, one for each reference: by name where both have names, and otherwise by line."""
    texts, names, *_ = read_sentences(path)
    count = len(references.texts)
    if not names:  # An empty line is an empty translation, unless the references have none there or have ended.
        total = count + len(references.blank)
        if wrong := [i for i in sorted(references.blank) if i < len(texts) and texts[i]]:
            raise UserError(f"line {wrong[0] + 1} of {references.source} is empty, and that of {path} is not.")
        texts = [text for i, text in enumerate(texts) if i not in references.blank and (text or i < total)]
    if len(texts) != count:
        raise UserError(f"{path} has {len(texts)} sentences, and {references.source} has {count}.")
    if not (names and references.names):
        return texts
    ours, theirs = ([without_split(name) for name in each] for each in (names, references.names))
    if ours == theirs:
        return texts
    if sorted(ours) != sorted(theirs) or len(set(ours)) < count:
        odd = min(set(theirs) ^ set(ours), default="a repeated name")
        raise UserError(f"{path} and {references.source} do not list the same clips ({odd}).")
    by_name = dict(zip(ours, texts, strict=True))
    return [by_name[name] for name in theirs]
