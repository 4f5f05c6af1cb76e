"""Signs that a file of references holds more than references. A real data set can show each."""

import math
import statistics
from collections import Counter

from support.console import say
from support.scoring.mismatches import MIN_SENTENCES, words_of
from support.scoring.pairing import Sentences


def mention_odd_references(references: Sentences) -> None:
    texts = references.texts
    source = references.source
    if len(texts) < MIN_SENTENCES:
        return

    # Such as a spreadsheet's 0 for an empty cell, or its row of totals.
    wordless = [text for text in texts if not any(character.isalpha() for character in text)]
    if wordless:
        some = f"{len(wordless)} of the sentences of {source}"
        say(f"{some} have no letters, such as {wordless[0]!r}.")

    # Such as an n-best list, or the results of several models below each other.
    repeats = math.gcd(*Counter(texts).values())
    if repeats > 1 and not references.names:
        cause = f"Every sentence of {source} is there {repeats} times, or a multiple of that"
        say(f"{cause}; if those are several outputs for one clip, keep one.")

    mention_stray_line(texts[0], texts[1:], f"The first line of {source}")
    mention_stray_line(texts[-1], texts[:-1], f"The last line of {source}")

    sentences = [text.split() for text in set(texts)]
    if len(sentences) >= MIN_SENTENCES and min(len(words) for words in sentences) > 1:
        mention_outer_words([words[0] for words in sentences], source, "starts")
        mention_outer_words([words[-1] for words in sentences], source, "ends")


def mention_stray_line(line: str, others: list[str], place: str) -> None:
    """A header or a footer may have any words. But it is short, and its words are its own."""
    words = words_of(line)
    other_words = [words_of(text) for text in others]
    is_short = len(words) < statistics.median(len(each) for each in other_words) / 2
    if is_short and all(words.isdisjoint(each) for each in other_words):
        say(f"{place}, {line!r}, is unlike the others; if it is no sentence, remove it.")


def mention_outer_words(words: list[str], source: str, verb: str) -> None:
    """In real text, some first words repeat and others do not. So it is with last words."""
    if len(set(words)) == 1 and any(character.isalnum() for character in words[0]):
        say(f"Every sentence of {source} {verb} with {words[0]!r}; if that is a mark, remove it.")
    if len(set(words)) == len(words) and verb == "starts":
        say(f"No two sentences of {source} start alike; remove any id, such as {min(words)!r}.")
