"""Signs that a file of references holds more than references. A real data set can show each."""

import math
import re
import statistics
from collections import Counter
from itertools import groupby, pairwise

from support.console import say
from support.scoring.mismatches import MIN_SENTENCES, SENTENCE_ENDS, words_of
from support.scoring.not_words import LABEL, MIN_TO_SHARE, mention_extras
from support.scoring.pairing import Sentences, place_of

MAX_RANKS = 64
FEWER = 5  # times. Labels differ so much less than the words beside them.
LONG_SENTENCE = 200  # words
NUMBER = re.compile(r"[0-9]{1,9}")
TITLE = re.compile(
    r"(?i)\b(ground.?truths?|gt|ref(erence)?s?|gold|(test|dev|validation) (set|split))\b"
)
MAX_IN_TITLE = 10  # words, below the first line


def mention_odd_references(references: Sentences) -> None:
    texts = references.texts
    source = references.source
    mention_extras(texts, source)
    mention_shared_words(texts, source)
    mention_counted_lines(texts, source)
    mention_odd_names(references)
    if len(texts) == 1:
        say(f"{source} has only one sentence; if it holds several, give each a line of its own.")
    most_words = max(len(text.split()) for text in texts)
    if most_words > LONG_SENTENCE:
        say(f"A sentence of {source} has {most_words} words; give each clip a line of its own.")

    odd_lines = [text for i, text in enumerate(texts) if is_unlike_a_sentence(text, i == 0)]
    if odd_lines:
        say(f"{len(odd_lines)} of the lines of {source} may be no sentences, as {odd_lines[0]!r}.")

    if len(texts) > MIN_TO_SHARE:
        words = [words_of(text) for text in texts]
        mention_stray_line(texts[0], words[1:], f"The first line of {source}")
        mention_stray_line(texts[-1], words[:-1], f"The last line of {source}")
    if len(texts) < MIN_SENTENCES:
        return

    if not references.names:  # with which a repeated clip is refused
        mention_repeats(texts, source)

    first_words = [text.split()[0] for text in set(texts) if " " in text]
    if len(set(first_words)) == len(set(texts)) >= MIN_SENTENCES:  # in real text, some repeat
        advice = f"remove any id, such as {min(first_words)!r}"
        say(f"No two sentences of {source} start alike; {advice}.")


def is_unlike_a_sentence(text: str, is_first: bool) -> bool:
    """Such as a spreadsheet's 0 for an empty cell, or a title or ==> a.txt <== in joined files."""
    if re.fullmatch(LABEL, text) or text.startswith(("==", "#", "---", "Err:")):
        return True
    may_be_title = is_first or len(text.split()) <= MAX_IN_TITLE
    if may_be_title and TITLE.search(text) and not text.endswith(SENTENCE_ENDS):
        return True
    return not any(character.isalpha() for character in text)


def mention_odd_names(references: Sentences) -> None:
    """The clips' names can show a row that is no clip, or two splits that were joined."""
    names = references.names or []
    source = references.names_come_from or references.source
    unnumbered = [name for name in names if not NUMBER.search(name)]
    if 0 < len(unnumbered) <= len(names) / 10:  # such as Total, or Note
        cause = (
            f"Nearly all the names in {source} have a number, and {unnumbered[0][:60]!r} has not"
        )
        say(f"{cause}; if that row is no clip, remove it.")

    places = [place_of(name) for name in names]
    splits = sorted({split for split, _ in places if split})
    if len(splits) > 1:
        say(f"{source} names clips in {' and '.join(splits)} folders; they are scored as one set.")


def mention_counted_lines(texts: list[str], source: str) -> None:
    """Such as Sample 1, Sample 2: lines that differ only in a number, which rises evenly."""
    numbers_of: dict[str, list[int]] = {}
    for text in texts:
        match = NUMBER.search(text)
        if match:
            numbers_of.setdefault(NUMBER.sub("#", text), []).append(int(match[0]))

    for line, numbers in numbers_of.items():
        steps = {after - before for before, after in pairwise(numbers)}
        if len(numbers) >= MIN_TO_SHARE and len(steps) == 1 and min(steps) > 0:
            cause = f"{len(numbers)} lines of {source} count up, as {line[:60]!r}"
            say(f"{cause}; if they are labels, remove them from both sides.")
            return


def mention_repeats(texts: list[str], source: str) -> None:
    advice = "if those are several outputs for one clip, keep one"

    # Such as an n-best list, or the results of several models below each other.
    repeats = math.gcd(*Counter(texts).values())
    if repeats > 1:
        say(f"Every sentence of {source} is there {repeats} times, or a multiple; {advice}.")
        return
    if len(set(texts)) <= len(texts) / 2:
        say(f"Only {len(set(texts))} of the {len(texts)} sentences of {source} differ; {advice}.")
        return

    count = count_padding(texts)
    if count:
        cause = f"{source} has {count} of its first sentences again"
        say(f"{cause}, where a sampler for several GPUs would repeat them; {advice}.")
        return

    # Such as a last batch that was filled up with its last clip.
    *earlier_runs, last_run = [len(list(run)) for _, run in groupby(texts)]
    if last_run > max(earlier_runs):
        say(f"{source} ends with the same sentence {last_run} times; {advice}.")
        return

    # Such as the start of a file, which a restarted script has written again.
    first_place: dict[tuple[str, ...], int] = {}
    for i in range(len(texts) - 2):
        three = tuple(texts[i : i + 3])
        if three in first_place and len(set(three)) == 3:
            earlier = first_place[three] + 1
            say(f"From sentence {i + 1}, {source} repeats those from {earlier}; {advice}.")
            return
        first_place[three] = i


def count_padding(texts: list[str]) -> int:
    """A sampler deals the clips to the ranks in turn, and fills the last round with the first."""
    if texts.count(texts[0]) != 2:
        return 0
    for parts in range(1, MAX_RANKS + 1):  # the ranks' files, if the lines were joined from those
        length, rest = divmod(len(texts), parts)
        if rest or length < 2:
            continue
        as_dealt = [texts[part * length + i] for i in range(length) for part in range(parts)]
        ranks = parts if parts > 1 else min(MAX_RANKS, len(texts) // 2)
        for count in range(1, ranks):
            if as_dealt[-count:] == as_dealt[:count]:
                return count
    return 0


def mention_stray_line(line: str, other_words: list[set[str]], place: str) -> None:
    """A header or a footer may have any words. But it is short, and its words are its own."""
    if line.endswith(SENTENCE_ENDS):
        return
    words = words_of(line)
    is_short = len(words) < statistics.median(len(each) for each in other_words) / 2
    if is_short and all(words.isdisjoint(each) for each in other_words):
        say(f"{place}, {line!r}, is unlike the others; if it is no sentence, remove it.")


def mention_shared_words(texts: list[str], source: str) -> None:
    """Such as the startseq and endseq of a tutorial, or one of a few signers' names."""
    sentences = [text.split() for text in set(texts)]
    if len(sentences) < MIN_TO_SHARE:
        return
    for verb, place, inward in (("starts", 0, 1), ("ends", -1, -2)):
        found = sorted({words[place] for words in sentences})
        beside = {words[inward] for words in sentences if len(words) > 1}
        are_few = len(found) <= max(1, len(beside) / FEWER)
        if are_few and any(character.isalnum() for character in found[0]):
            which = " or ".join(repr(word) for word in found[:5])
            say(f"Every sentence of {source} {verb} with {which}; if that is a mark, remove it.")
