"""Files of sentences to score.

A file is a table, or has a sentence a line, perhaps after its clip's name and a tab or a bar.
"""

import io
import re
from dataclasses import fields, replace
from pathlib import Path

from support import options
from support.console import say
from support.errors import UserError
from support.files import read_text
from support.options import EvaluationOptions, TranslationOptions
from support.reading import annotations, table_header, tables
from support.scoring.columns import (
    TABLE_SUFFIXES,
    check_is_named_for,
    check_names_are_of_split,
    from_rows,
    is_table,
    read_column,
    typed_text_column,
    wanted_columns,
)
from support.scoring.mismatches import (
    check_period_can_be_added,
    check_periods_agree,
    mention_doubts,
)
from support.scoring.not_words import (
    LABEL,
    check_no_codes,
    check_no_word_is_unknown,
    check_no_wrapper,
    check_none_is_cut_short,
    check_only_words,
    codes_in,
    mention_extras,
)
from support.scoring.odd_references import mention_odd_references
from support.scoring.pairing import (
    Sentences,
    check_follows_references,
    check_no_clip_is_repeated,
    is_like_a_sentence,
    paired,
)
from support.scoring.text import with_period

GZIP_SIGNATURE = b"\x1f\x8b"
# Such as "clip_id,prediction", "# Model output", or pandas' "0".
WHOSE = r"(\w+_|(?i:model|system|ground|gold) )"
LIKE_A_HEADER = re.compile(rf"#* *({WHOSE}?{LABEL}\W+)+|,?0\n")
COLUMN_NAME = re.compile(r'(^|[,;])"?(?i:pred\w*|hyp\w*|ref|reference|text|sentence)"?([,;]\S|$)')
NAME_OF_REFERENCES = re.compile("(ref|reference|gold|gt|(ground)?truth|target|label)s?")
NAME_OF_TRANSLATIONS = re.compile("(pred|prediction|predicted|hypo?|hypothes[ei]|output)s?")
SEPARATOR = re.compile(r"[\t|]")  # between a name and its sentence


def read_files(args: EvaluationOptions) -> tuple[list[str], Sentences]:
    """The hypotheses of --hyp, in the order of the references, and the references of --ref."""
    mention_unused_flags(args)
    references = as_references(read_sentences("ref", args))
    check_no_word_is_unknown(references.texts, references.source)
    check_no_wrapper(references.texts, references.source)
    check_none_is_cut_short(references.texts, references.source)
    if args.period:
        check_period_can_be_added(references.texts, references.source)
    hypotheses = read_sentences("hyp", args)
    mention_swap(hypotheses, references)
    texts = in_order_of(references, hypotheses, "hyp", args)

    if hypotheses.names and not references.names:  # --compare can then be paired by them
        references = replace(references, names=hypotheses.names, names_come_from=hypotheses.source)
    check_names_are_of_split(references, args.split_name)
    check_no_clip_is_repeated(references)
    mention_odd_references(references)
    return texts, replace(references, translated_as=hypotheses.names)


def mention_unused_flags(args: EvaluationOptions) -> None:
    unused = []
    for field in fields(TranslationOptions):
        is_for_files = field.name in ("columns", "lang", "split")
        if not is_for_files and getattr(args, field.name) != field.default:
            unused.append(options.flag(field.name))
    if unused:
        say(f"With --hyp, no model runs and no file is written. Unused: {', '.join(unused)}.")


def mention_swap(hypotheses: Sentences, references: Sentences) -> None:
    """The scores are not symmetric. Only the names of the files or columns tell which is which."""
    ours, theirs = [side.column or Path(side.source).name for side in (hypotheses, references)]
    if likeness_to_references(ours) > likeness_to_references(theirs):
        say(f"The translations are {ours}, and the references {theirs}; are they swapped?")


def likeness_to_references(name: str) -> int:
    """1 for a name such as gold.txt, -1 for one such as predictions.txt, and otherwise 0."""
    words = re.findall("[a-z]+", name.lower())
    says_references = any(NAME_OF_REFERENCES.fullmatch(word) for word in words)
    says_translations = any(NAME_OF_TRANSLATIONS.fullmatch(word) for word in words)
    return int(says_references) - int(says_translations)


def read_other_system(references: Sentences, args: EvaluationOptions) -> list[str] | None:
    """The hypotheses of --compare, if that is given."""
    if not args.compare:
        return None
    other = read_sentences("compare", args)
    check_follows_references(other, references)
    return in_order_of(references, other, "compare", args)


def in_order_of(
    references: Sentences, found: Sentences, flag: str, args: EvaluationOptions
) -> list[str]:
    """The hypothesis for each reference, among those that were found in the file of this flag."""
    texts = paired(found, references)
    check_no_placeholder(texts, found.source, "leave it empty, if there is no translation")
    check_none_is_cut_short(texts, found.source)

    # A table of results often has the references too, and those would score 100.
    is_same_file = bool(args.ref) and Path(found.source).samefile(str(args.ref))
    is_same_column = is_same_file and found.column and found.column == references.column
    is_unasked = found.other_columns and not getattr(args, f"{flag}_column")
    copies = sum(text == other for text, other in zip(texts, references.texts, strict=True))
    if is_same_column or (is_unasked and copies > len(texts) / 2):
        cause = f"the column {found.column} of {found.source} seems to hold the references"
        raise UserError(f"{cause}; name that of the translations with --{flag}-column.")

    if copies == len(texts):
        say(f"The sentences of {found.source} are the same as the references.")

    # A table may hold anything, but what only one side has would lower the score.
    check_no_codes(texts, found.source, expected=len(codes_in(references.texts)))
    check_no_codes(references.texts, references.source, expected=len(codes_in(texts)))
    mention_extras(texts, found.source)

    if args.period:
        check_period_can_be_added(texts, found.source)
        mention_doubts(with_period(texts), with_period(references.texts), found.source)
    else:
        check_periods_agree(texts, references.texts, found.source)
        mention_doubts(texts, references.texts, found.source)
    return texts


def read_sentences(flag: str, args: EvaluationOptions) -> Sentences:
    """Those in the file of --hyp, --ref or --compare."""
    path = Path(getattr(args, flag))
    column = getattr(args, f"{flag}_column")
    if is_label_file(path):
        if (column or typed_text_column(args) or "text") != "text":
            raise UserError(f"{path} is a label file, and only its field text can be scored.")
        check_is_named_for(args.split_name, path)
        return from_rows(annotations.read_labels(path), path)

    lines = io.StringIO(read_text(path)).readlines()
    table_header.refuse_other_formats(path, lines, "leave only the sentences, one on each line")
    wanted = wanted_columns(column, args)
    if column or is_table(path, lines, wanted, args):
        return read_column(path, lines, wanted, args, flag)

    if flag == "ref":
        check_is_named_for(args.split_name, path)
    for line in lines:
        if line.startswith("# "):
            raise UserError(f"{path} has a comment, {line.strip()[:60]!r}; remove it.")
    first_line = lines[0][:99] if lines else ""
    names_a_column = path.suffix.lower() in TABLE_SUFFIXES and COLUMN_NAME.search(first_line)
    if names_a_column or LIKE_A_HEADER.fullmatch(first_line):
        cause = f"{path} starts with a header, {first_line.strip()!r}"
        raise UserError(f"{cause}; name the column of its sentences with --{flag}-column.")
    return read_lines(path, lines)


def read_lines(path: Path, lines: list[str]) -> Sentences:
    names = None
    filled = [line for line in lines if line.strip()]
    if has_names(filled):
        check_no_separator_is_missing(path, filled)
        pairs = [name_and_text(line) for line in filled]
        names = [name.strip() for name, _ in pairs]
        lines = [text for _, text in pairs]

    texts = [line.strip() for line in lines]
    check_only_words(texts, path)
    for name, text in zip(names or [], texts, strict=False):
        if "\t" in text:  # `cat` glues two lines together if a file lacks its last line break
            advice = "give each clip a line, with one tab"
            raise UserError(f"the line of {name} in {path} has a second tab; {advice}.")

    # A program that writes tables puts quotes around cells with a comma, and doubles any within.
    quoted = [text for text in texts if text.startswith('"') and text.endswith('"')]
    with_comma = [text for text in texts if "," in text]
    follows_commas = len(with_comma) > 1 and set(with_comma) <= set(quoted)
    for text in quoted:
        if follows_commas or path.suffix.lower() in TABLE_SUFFIXES or '""' in text:
            advice = "give it a header and a flag such as --hyp-column, or write plain text"
            raise UserError(f"{path} has a table's quotes around {text[:60]}; {advice}.")
    return Sentences(texts, names, str(path), names_are_guessed=names is not None)


def is_label_file(path: Path) -> bool:
    """Those of GFSLT-VLP and Uni-Sign are the only ones here that are gzipped."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(2) == GZIP_SIGNATURE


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


def check_no_separator_is_missing(path: Path, lines: list[str]) -> None:
    """A line without one is taken for a name. So it must be like the names of the other lines."""
    names = [name_and_text(line)[0] for line in lines if SEPARATOR.search(line)]
    most_words = max(len(name.split()) for name in names)
    may_be_like_sentences = any(is_like_a_sentence(name) for name in names)
    for line in lines:
        if SEPARATOR.search(line):
            continue
        is_sentence = is_like_a_sentence(line) and not may_be_like_sentences
        if is_sentence or len(line.split()) > most_words:
            cause = f"most lines of {path} have a name and a tab, and {line.strip()[:60]!r} has not"
            raise UserError(f"{cause}; give them to every line, or to none.")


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
    check_no_placeholder(texts, sentences.source, "fill it in, or remove that clip from both sides")
    if not texts:
        raise UserError(f"{sentences.source} holds no sentences.")
    return replace(sentences, texts=texts, blank_lines=blank_lines)


def check_no_placeholder(texts: list[str], source: str, advice: str) -> None:
    placeholders = [text for text in texts if tables.NO_VALUE.fullmatch(text)]
    if placeholders:
        raise UserError(f"{source} has {min(placeholders)} in the place of a sentence; {advice}.")
