"""Which translation belongs with which reference: by the clips' names, or else by their order."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath

from support.errors import UserError
from support.scoring import chrf
from support.scoring.not_words import SUFFIX
from support.scoring.text import UNSPACED
from support.splits import SPLIT_WORDS, split_named, without_split

CLEARLY_BETTER = 3  # points of chrF
ONE_ORDER = "put all three in one order, or give all the clips' names"


@dataclass(frozen=True)
class Sentences:
    texts: list[str]
    names: list[str] | None  # of the clips, if the file has them
    source: str  # for messages
    blank_lines: frozenset[int] = frozenset()  # those that were taken out of a file of references
    names_are_guessed: bool = False  # they are whatever stands before a tab, under no header
    names_come_from: str | None = None  # another file, whose lines are taken to be in this order
    translated_as: list[str] | None = None  # for references: the names in --hyp, in its order
    column: str | None = None  # that of the sentences, if the file is a table
    has_split_column: bool = False
    other_columns: tuple[list[str], ...] = ()  # the cells of each that has no role
    may_have_names: bool = False  # in one of those
    has_shuffled_column: bool = False  # one of those numbers the rows, out of order


def paired(hypotheses: Sentences, references: Sentences) -> list[str]:
    """A hypothesis for each reference: by name where both have names, and otherwise by line."""
    texts = hypotheses.texts
    if not hypotheses.names:
        texts = without_blank_lines(hypotheses, references)
    if len(texts) != len(references.texts):
        empty = hypotheses.texts.count("")
        ours = f"{hypotheses.source} has {len(hypotheses.texts) - empty} sentences"
        if empty:
            ours += f" and {empty} empty lines"
        theirs = f"{references.source} has {len(references.texts)}"
        if hypotheses.names and references.names:
            in_one_only = set(hypotheses.names) ^ set(references.names)
            if len(in_one_only) == abs(len(texts) - len(references.texts)):
                theirs += f"; only one of them lists {min(in_one_only)}"
        raise UserError(f"{ours}, and {theirs}.")

    if not hypotheses.names or not references.names:
        check_order_is_safe(hypotheses, references)
        check_sorting_does_not_help(replace(hypotheses, texts=texts), references)
        check_columns_agree(hypotheses, references)
        return texts
    if hypotheses.names == references.names:
        check_columns_agree(hypotheses, references)
        return texts

    for simplify in (without_split, bare_name):
        found = [simplify(name) for name in hypotheses.names]
        wanted = [simplify(name) for name in references.names]
        by_name = dict(zip(found, texts, strict=True))
        if sorted(by_name) == sorted(wanted):
            full_names = dict(zip(found, hypotheses.names, strict=True))
            for name, full_name in zip(wanted, references.names, strict=True):
                check_folders_agree(full_names[name], full_name)
            in_their_order = [by_name[name] for name in wanted]
            check_borrowed_names_fit(hypotheses, in_their_order, references)
            return in_their_order

    odd_name = min(set(found) ^ set(wanted), default="a repeated name")
    both = f"{hypotheses.source} and {references.names_come_from or references.source}"
    raise UserError(f"{both} do not list the same clips ({odd_name}).")


def check_columns_agree(hypotheses: Sentences, references: Sentences) -> None:
    """Rows are paired in their order only if no two columns hold the same cells in two orders."""
    names = references.names or []
    names_repeat = len(set(names)) < len(names)  # as for the parts of one video
    columns = [references.texts, names, hypotheses.names or []]
    for side in (hypotheses, references):
        if not side.may_have_names:
            continue
        for cells in side.other_columns:
            if cells == hypotheses.texts:
                continue
            columns.append(cells)
            if names_repeat:  # a column may count each video's parts anew
                columns.append([f"{name} {cell}" for name, cell in zip(names, cells, strict=False)])

    first_with: dict[tuple[str, ...], list[str]] = {}
    for cells in columns:
        tells_rows_apart = len(set(cells)) > len(cells) / 2
        may_be_ranks = all(cell.isdecimal() for cell in cells) and not names_repeat
        if not tells_rows_apart or may_be_ranks:
            continue
        first = first_with.setdefault(tuple(sorted(cells)), cells)
        for one, other in zip(first, cells, strict=True):
            if one != other:
                cause = f"two columns to score have the same cells in two orders ({one[:60]!r})"
                advice = "sort them alike, or pair two tables by that one with --columns name=ID"
                raise UserError(f"{cause}; {advice}.")


def check_borrowed_names_fit(found: Sentences, by_name: list[str], references: Sentences) -> None:
    """References without names may be in the order of --compare, and not in that of --hyp."""
    if references.names_come_from and is_clearly_better(found.texts, by_name, references.texts):
        cause = f"{references.names_come_from} and {found.source} list the clips in two orders"
        cause += f", and {references.source} seems to follow the second"
        raise UserError(f"{cause}; {ONE_ORDER}.")


def check_follows_references(other: Sentences, references: Sentences) -> None:
    """A --compare without names may be in the order of --hyp, and not in that of the references."""
    names = references.translated_as
    if other.names or not names or len(names) != len(other.texts):
        return
    as_hyp = paired(replace(other, names=names), references)
    if is_clearly_better(as_hyp, other.texts, references.texts):
        cause = f"{other.source} seems to follow the order of --hyp, not of {references.source}"
        raise UserError(f"{cause}; {ONE_ORDER}.")


def is_clearly_better(one: list[str], other: list[str], references: list[str]) -> bool:
    if one == other:
        return False
    return chrf.of_corpus(one, references) > chrf.of_corpus(other, references) + CLEARLY_BETTER


def check_folders_agree(one: str, other: str) -> None:
    """A name may leave out its first folders. But test/000 is not dev/000, nor is a/000 b/000."""
    one_split, one_folders = place_of(one)
    other_split, other_folders = place_of(other)
    splits_differ = one_split and other_split and one_split != other_split
    from_the_inside = zip(reversed(one_folders), reversed(other_folders), strict=False)
    if splits_differ or any(a != b for a, b in from_the_inside):
        advice = "if they are one clip, leave out the folders in one file"
        raise UserError(f"the files name the clips {one} and {other}; {advice}.")


def place_of(name: str) -> tuple[str | None, list[str]]:
    """The split that one of its folders is named after, if any, and the folders after that one."""
    split = None
    folders: list[str] = []
    for folder in PureWindowsPath(name).parent.parts:  # which takes both kinds of slash
        folders.append(folder)
        if re.fullmatch(SPLIT_WORDS, folder.lower()):
            split = split_named(folder, name)
            folders = []
    return split, folders


def check_order_is_safe(hypotheses: Sentences, references: Sentences) -> None:
    """Before pairing by line, refuse the signs that the lines may be in another order."""
    sides = (hypotheses, references)
    may_both_have_names = all(side.names or side.may_have_names for side in sides)
    lists_the_references = references.texts in hypotheses.other_columns  # which proves the order
    if may_both_have_names and hypotheses.source != references.source and not lists_the_references:
        nameless = references if hypotheses.names else hypotheses
        cause = f"{nameless.source} has no known column of clip names"
        by_name = "call that column video, or give its name as in --columns video=id"
        raise UserError(f"{cause}; {by_name}. To pair the rows in order, give --columns video=.")

    for side in sides:
        check_names_are_no_sentences(side)

    # A table of references may list numbered clips in any order, and the translations follow it.
    # But numbered translations have often been sorted, by their length or as text.
    unordered = []
    if is_shuffled(references.names) and all(name.isdecimal() for name in references.names or []):
        unordered.append(references)
    are_shuffled = hypotheses.has_shuffled_column
    if hypotheses.names:
        are_shuffled = is_shuffled(hypotheses.names)
    if are_shuffled and hypotheses.source != references.source:
        unordered.append(hypotheses)
    if unordered:
        advice = "sort them, as `sort -V` does, or give both files the clips' names"
        raise UserError(f"the lines of {unordered[0].source} are numbered out of order; {advice}.")


def check_sorting_does_not_help(hypotheses: Sentences, references: Sentences) -> None:
    """The file without names may be in the order of the names, while the one with them is not."""
    named, nameless = (hypotheses, references) if hypotheses.names else (references, hypotheses)
    if not named.names:
        return

    rows = list(zip(named.names, named.texts, strict=True))
    as_text = sorted(rows)
    by_number = sorted(rows, key=lambda row: with_numbers_padded(row[0]))
    for order in (as_text, by_number):
        texts = [text for _, text in order]
        if is_clearly_better(texts, named.texts, nameless.texts):
            cause = f"{named.source} would match {nameless.source} better if it were sorted by name"
            raise UserError(f"{cause}; put both in one order, or give both the clips' names.")


def with_numbers_padded(name: str) -> str:
    """So that a9 is sorted before a10."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), name)


def is_shuffled(names: list[str] | None) -> bool:
    """Whether the names differ only in a number, which counts the lines but does not rise."""
    around = set()
    numbers = []
    for name in names or []:
        match = re.fullmatch(r"(.*?)([0-9]{1,9})([^0-9]*)", re.sub(SUFFIX, "", name[-200:]))
        if match is None:
            return False
        around.add((match[1], match[3]))
        numbers.append(int(match[2]))
    counts_lines = len(around) == 1 and max(numbers) - min(numbers) <= len(numbers)
    return counts_lines and numbers != sorted(numbers)


def check_no_clip_is_repeated(references: Sentences) -> None:
    """A sampler for several GPUs repeats clips to fill its last batch. Those would count twice."""
    if not references.names:
        return
    rows = Counter(zip(references.names, references.texts, strict=True))
    for (name, _), count in rows.items():
        if count > 1:
            raise UserError(f"the clip {name} is listed {count} times; keep one line for each.")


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
    odd_lines = hypotheses.texts[::2]
    is_double_spaced = all(odd_lines) and not any(hypotheses.texts[1::2])
    if is_double_spaced and len(odd_lines) == len(references.texts):
        return odd_lines

    reference_lines = len(references.texts) + len(references.blank_lines)
    texts = []
    for i, text in enumerate(hypotheses.texts):
        if i in references.blank_lines:
            if text:
                cause = f"line {i + 1} of {references.source} is empty"
                raise UserError(f"{cause}, and its translation, {text[:60]!r}, is not.")
        elif text or i < reference_lines:
            texts.append(text)
    return texts


def bare_name(name: str) -> str:
    """Without folders or a video's suffix, because a/b.mp4 may be called b."""
    name = unicodedata.normalize("NFC", name)  # a Mac may write é as two characters
    return re.sub(rf".*[/\\]|{SUFFIX}", "", name.rstrip("/\\"))
