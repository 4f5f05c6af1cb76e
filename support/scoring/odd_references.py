"""Signs that a file of references holds more than references. A real data set can show each."""

import math
from collections import Counter

from support.console import say
from support.scoring.mismatches import MIN_SENTENCES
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

    sentences = [text.split() for text in set(texts)]
    if len(sentences) >= MIN_SENTENCES and min(len(words) for words in sentences) > 1:
        mention_outer_words([words[0] for words in sentences], source, "starts")
        mention_outer_words([words[-1] for words in sentences], source, "ends")


def mention_outer_words(words: list[str], source: str, verb: str) -> None:
    """In real text, some first words repeat and others do not. So it is with last words."""
    if len(set(words)) == 1 and any(character.isalnum() for character in words[0]):
        say(f"Every sentence of {source} {verb} with {words[0]!r}; if that is a mark, remove it.")
    if len(set(words)) == len(words) and verb == "starts":
        say(f"No two sentences of {source} start alike; remove any id, such as {min(words)!r}.")
