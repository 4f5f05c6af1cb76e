"""What programs write around a sentence. If both files had it, it would count as matching."""

import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path

from support.console import say
from support.errors import UserError
from support.reading.folders import CLIP_SUFFIXES

SUFFIX = "(?i:" + "|".join(re.escape(suffix) for suffix in CLIP_SUFFIXES) + r")\b"
LABEL = r"(?i:id|name|video|text|sentence|pred\w*|hyp\w*|ref\w*|translation|target|truth|output)"
LABEL_END = r" *(:(?!\d\d\b)|=|-?>)"  # a colon that is not that of 10:30, or = or ->

# Each kind, with its patterns, and for each an example.
PATTERNS = {
    "markup": [
        r"^<(?!unk>)[^>]*>",  # <seg id="1">
        r"<(?!unk>)/?\w+>",  # </s>
        r"\[[A-Z]+\]",  # [SEP]
        r"\b[a-z]{2}_[A-Z]{2}\b",  # de_DE
        r"^[-*•] ",  # an item of a list
    ],
    "padding": [
        r"(<unk> ?|! ?){3}$|^(<unk> ?|! ?){3}",  # token 0 of many tokenizers, again and again
    ],
    "pieces of words": [
        r"▁\S*",  # ▁Hel lo
        r"\S*@@ | ##\w+",  # Hel@@ lo, or Hel ##lo
        # W i n d y d a y, in Latin, Greek or Cyrillic. A poor model may write "a a a a".
        r"(?<!\S)((?P<letter>[A-Za-zÀ-ӿ]) (?!(?P=letter))){7}",
    ],
    "quotes or JSON": [
        r"""^[\[{](\s*["'{\[].*)?$""",  # {"id": 1, ...
        r"^[\]}],?$",  # },
        r"""^b?["'].*["'],?$""",  # "a whole line in quotes",
        r"^[“„‘«»`「].*[”“’»«`」]$",  # “the same, from a word processor”
        r'^"[^"]*":',  # "key": ...
        r"""^\(["'].*\)$""",  # ('a tuple',)
    ],
    "a label": [
        rf"^[\w-]+( [\w-]+)?{LABEL_END}",  # Ground Truth:
        rf"^(\S+ ){{2,4}}{LABEL}{LABEL_END}",  # Sample 1 prediction:
        r"^\w+ [-–—] ",  # Anna - the name of a speaker
        r"\S+ (-+>|=>|→) ",  # RAIN TOMORROW -> the sentence
        r"^\[[^]]*\]",  # [pred]
        r"^(?i:pred|prediction|hyp|hypothesis|ref|reference) ",  # the same, bare
    ],
    "an id": [
        rf"\S*{SUFFIX}",  # a.mp4
        r"^\S*(_|\w/\w|\d[.):,;、](?!\d)|\w-\w*\d|-->)\S*",  # a_1, dev/a, 1. or utt-1
        r"\(\S*\d\S*\)$",  # (a1), at the end
        r"^(0\d|#\d|\d{4})\S*",  # 01, or #1, or 1017
        r"^[A-Za-z]+\d+(?= \D*$)",  # clip1
        r"^(?a:[\w-]+),(?=[^\s\d])",  # the first cell of a CSV row
        r"(?a:(?<!\d)[,;][\w-]+|[,;][A-Za-z][\w-]*)$",  # the last
        r"(?<!\S)\S*(_[A-Za-z\d-]+|[A-Za-z]-?\d+)$",  # a_1, or clip1, at the end
    ],
    "a further column": [
        r"\S*(\t|\|(?=.))\S*",  # anything after a tab or a bar
        r"(^| )-?\d+\.\d+$",  # a score
        r"\S* {3,}\S*",  # the spaces that pad a column to its width
        r"^[,;:.?](?!\.)\S*",  # an empty first cell, or what is left of a number
        r"\S*[,;|]$",  # an empty cell, or the end of a row in Markdown
    ],
}
MAX_LOOKED_AT = 999  # characters of a line
MIN_TO_SHARE = 3  # different sentences. Two may start or end alike by chance.

# No language has these, so one line in twenty is enough.
CODES = [
    r"[\x00\x1b]",  # the zeros of UTF-16, and a terminal's colours
    r"""\\(n|'|"|u[0-9a-f]{4}|x[0-9a-f]{2})""",  # Python's \n, \' and \u4eca
    r"_x000[AD]_|\^M$",  # a carriage return, as Excel and a terminal show it
    r"(?<!\. )[.。] \.$",  # a " ." after the sentence's own period
    r"(?<!\.)[.?!]\.$",  # the same without the space
    r"\w''\w",  # the didn''t of SQL
    r'(?<!\S)""\w[^"]*""',  # the ""quotes"" of a table's cell
    r"\bdtype: \w+$",  # the footer under a column that pandas prints
    r"&(apos|#x?[0-9a-f]+);",  # the &apos; of Moses
    r"<\|\w+\|>|<[a-z]+_\w+>|</?think>",  # a chat model's <|im_end|>, or T5's <extra_id_0>
    r"<pad>|</?s>|@@ | ##\w|▁|Ġ[a-z]+Ġ|\b[a-z]{2}_[A-Z]{2}\b",  # a tokenizer's marks
    r"\b[a-z]{3}_[A-Z][a-z]{3}\b|__[a-z]{2,3}__",  # NLLB's deu_Latn, and M2M-100's __de__
    r"%[C-E][0-9A-F]%[89AB][0-9A-F]",  # the %C3%A4 of a web address
    r"""^\[["'].*["']\]$""",  # ['a list']
    r"""^b["'].*["']$""",  # b'bytes'
    r"\ufffd|^\?{4}|[A-Za-z]\?[a-z]",  # what an encoding has put for characters that it lacks
    r"[A-Za-z]√[^\s\d]",  # S√ºden, as Excel on a Mac reads "Süden"
]
CODE = re.compile("|".join(CODES))
UNKNOWN_WORD = re.compile(r"(?i)<unk>|\[unk\]|⁇")  # what a tokenizer writes for one that it lacks
OLD_ENCODINGS = ("cp1252", "latin-1", "cp850")  # in Mac Roman, "l’école" would pass for UTF-8


def code_in(line: str) -> str | None:
    """One of the CODES, or else the line itself if it is garbled, as "SÃ¼den" is."""
    match = CODE.search(line)
    if match:
        return match[0]
    for encoding in OLD_ENCODINGS:
        with suppress(UnicodeError):
            if line.encode(encoding).decode("utf-8") != line:
                return line
    return None


def codes_in(texts: list[str]) -> list[str]:
    """An example from each line that has one."""
    codes = [code_in(text[:MAX_LOOKED_AT]) for text in texts]
    return [code for code in codes if code]


def check_no_codes(texts: list[str], source: str | Path, expected: int = 0) -> None:
    """`expected` lines may have some, up to half of all, and one in twenty besides."""
    filled = [text for text in texts if text]
    codes = codes_in(filled)
    if len(codes) > min(expected, len(filled) / 2) + len(filled) / 20:
        advice = "write only the sentences' own characters, as plain UTF-8 text"
        raise UserError(f"{source} holds codes such as {codes[0][:60]!r}; {advice}.")


def extras_in(texts: list[str]) -> dict[str, list[str]]:
    """For each kind of the PATTERNS, an example from each line that holds it."""
    lines = [unicodedata.normalize("NFKC", text[:MAX_LOOKED_AT]) for text in texts if text]
    extras = {}
    for kind, patterns in PATTERNS.items():
        pattern = re.compile("|".join(patterns))
        matches = [pattern.search(line) for line in lines]
        extras[kind] = [match[0][:60] for match in matches if match]
    extras["an id"] += line_numbers(lines)
    return extras


def check_only_words(texts: list[str], path: Path) -> None:
    """Refuse a file in which over two thirds of the lines hold one of these kinds."""
    filled = [text for text in texts if text]
    for kind, examples in extras_in(filled).items():
        if len(examples) > 2 * len(filled) / 3:
            raise UserError(
                f"most lines of {path} hold {kind}, such as {examples[0]!r}; leave only the "
                "sentences, or name their column in a table with --hyp-column or --ref-column."
            )
    check_no_codes(texts, path)


def mention_extras(texts: list[str], source: str) -> None:
    """On fewer lines, or in a table, they may belong to the sentences."""
    codes = codes_in(texts)
    if codes:
        cause = f"{len(codes)} of the sentences of {source} have a code such as {codes[0][:60]!r}"
        say(f"{cause}; that is scored as words.")
        return
    for kind, examples in extras_in(texts).items():
        if len(examples) > max(1, len(texts) / 20):
            cause = f"{len(examples)} sentences of {source} seem to hold {kind}"
            say(f"{cause}, such as {examples[0]!r}; that is scored as words.")
            return


def line_numbers(lines: list[str]) -> list[str]:
    """The first or last words that are their own lines' numbers, counted from 0 or from 1."""
    numbers = []
    for index, line in enumerate(lines):
        words = line.split()
        own = {words[0], words[-1]} & {str(index), str(index + 1)}
        if own:
            numbers.append(min(own))
    return numbers


def check_no_word_is_unknown(references: list[str], source: str) -> None:
    """A model may write <unk>. In a reference it would match that, whatever word it stands for."""
    for text in references:
        match = UNKNOWN_WORD.search(text)
        if match:
            cause = f"{source} has {match[0]} in the place of a word, in {text[:60]!r}"
            raise UserError(f"{cause}; give the annotation's own sentences, not decoded tokens.")


def check_none_is_cut_short(texts: list[str], source: str) -> None:
    """pandas prints long sentences up to one width, and then three dots."""
    width = max(len(text) for text in texts)
    cut = {text for text in texts if len(text) == width and text.endswith(("...", "…"))}
    if len(cut) > 1:
        cause = f"the sentences of {source} are cut off at {width} characters"
        raise UserError(f"{cause}, as {min(cut)[-60:]!r} is; save them whole.")


def check_no_wrapper(references: list[str], source: str) -> None:
    """A mark such as <sos> or Markdown's ** is known by being at one end of every sentence."""
    for shared in shared_ends(references):
        if re.search(r"[][<>{}()|\\*=#~`]", shared):
            cause = f"every sentence of {source} starts or ends with {shared.strip()!r}"
            raise UserError(f"{cause}; remove that from both sides, as it would count as matching.")


def shared_ends(texts: list[str]) -> list[str]:
    """What they all start with, and what they all end with."""
    distinct = list(set(texts))
    if len(distinct) < MIN_TO_SHARE:
        return []
    start = os.path.commonprefix(distinct)  # which compares any texts, by character
    end = os.path.commonprefix([text[::-1] for text in distinct])[::-1]
    return [start, end]
