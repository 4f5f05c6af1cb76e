"""Files of sentences to score: a table, or a sentence a line, each perhaps after its clip's name and a tab or a bar."""

import re, unicodedata
from pathlib import Path
from typing import NamedTuple
from support import tables, video
from support.cli import UserError
from support.datasets import FORMATS, DataOptions, clip_name, column_choices, split_named, without_split
from support.files import read_text

EXTENSION = "(?i:" + "|".join(map(re.escape, video.VIDEOS)) + r")\b"
LABEL = r"(?i:id|name|video|text|sentence|pred\w*|hyp\w*|ref\w*|translation|target|truth|output)"
NOT_WORDS = {key: x.replace("LABEL", LABEL).replace("EXTENSION", EXTENSION) for key, x in FORMATS["not_words"].items()}


class Sentences(NamedTuple):
    texts: list[str]
    names: list[str] | None
    source: str
    blank: frozenset[int] = frozenset()  # the empty lines that were taken out of a file of references


def read_sentences(path: Path, args: DataOptions, split: str | None = None) -> Sentences:
    """`split` picks from a table that holds several."""
    lines, choices = re.findall(r".*\n|.+", read_text(path)), column_choices(args)
    header, is_table = tables.find_header(lines, *choices), path.suffix.lower() in (".csv", ".tsv")
    is_header = "columns" in args.typed or re.fullmatch(rf"((\w+_)?{LABEL}\W+)+", "".join(lines[:1])[:99])
    # A sentence may list "video, text". It has a space after each comma, which a header has not.
    if (header and (is_table or not re.search("[,;] ", lines[header[0]]))) or (is_table and is_header):
        rows = tables.read_table(path, *choices)
        rows = [row for row in rows if not split or split_named(row.get("split", split), row["where"]) == split]
        return Sentences([row["text"] for row in rows], [clip_name(row) for row in rows], str(path))
    filled, names = [line for line in lines if line.strip()], None
    parts = [re.split(r"[\t|]", line, maxsplit=1) for line in filled if re.search(r"\S.*[\t|]", line)]
    only_stray_tabs = not any(text.strip() for _, text in parts) and any(" " in start for start, _ in parts)
    if len(parts) > len(filled) / 2 and not only_stray_tabs:
        # An editor may have stripped the tab from a line whose translation is empty.
        parts = [[*re.split(r"\t" if "\t" in line else r"\|", line, maxsplit=1), ""] for line in filled]
        names, lines = [part[0].strip() for part in parts], [part[1] for part in parts]
    texts = [line.strip() for line in lines]
    check_only_words([unicodedata.normalize("NFKC", text[:999]) for text in texts if text], path)
    return Sentences(texts, names, str(path))


def check_only_words(texts: list[str], path: Path) -> None:
    numbers = [text.split()[0] for n, text in enumerate(texts) if text.split()[0] in (str(n), str(n + 1))]
    for kind, pattern in NOT_WORDS.items():
        found = [match[0] for text in texts if (match := re.search(pattern, text))] + numbers * (kind == "an id")
        if len(found) > 2 * len(texts) / 3:
            advice = "leave only the sentences, or put them in a table with the columns video and text"
            raise UserError(f"most lines of {path} hold {kind}, such as {found[0][:60]!r}; {advice}.")


def as_references(sentences: Sentences) -> Sentences:
    texts, names, source, _ = sentences
    blank = frozenset(i for i, text in enumerate(texts) if not text)
    if names and blank:
        raise UserError(f"{source} has no sentence for {names[min(blank)]}.")
    if len(blank) == len(texts):
        raise UserError(f"{source} holds no sentences.")
    return Sentences([text for text in texts if text], names, source, blank)


def paired(hypotheses: Sentences, references: Sentences) -> list[str]:
    """A hypothesis for each reference: by name where both have names, and otherwise by line."""
    (texts, names, path, _), count = hypotheses, len(references.texts)
    if not names:  # An empty line is an empty translation, unless the references have none there or have ended.
        total = count + len(references.blank)
        if wrong := [i for i in sorted(references.blank) if i < len(texts) and texts[i]]:
            raise UserError(f"line {wrong[0] + 1} of {references.source} is empty, and that of {path} is not.")
        texts = [text for i, text in enumerate(texts) if i not in references.blank and (text or i < total)]
    if len(texts) != count:
        raise UserError(f"{path} has {len(texts)} sentences, and {references.source} has {count}.")
    if not (names and references.names) or names == references.names:
        return texts
    for key in (without_split, lambda name: re.sub(rf".*[/\\]|{EXTENSION}", "", name)):  # a/b.mp4 may be called b
        by_name, wanted = dict(zip(map(key, names), texts, strict=True)), list(map(key, references.names))
        if sorted(by_name) == sorted(wanted):
            return [by_name[name] for name in wanted]
    odd = min(by_name.keys() ^ set(wanted), default="a repeated name")
    raise UserError(f"{path} and {references.source} do not list the same clips ({odd}).")
