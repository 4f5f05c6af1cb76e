"""Signs that two files write the same words in two ways. Such words do not count as matching."""

import functools
import unicodedata
from collections import Counter

from support.console import say
from support.scoring.text import UNSPACED, normalise

ONE_SIDED = 5  # one side has a character in over so many times as many words as the other
PUNCTUATION = set(".,;:?!")  # which a system may well get wrong in a few lines


def mention_spacing(hypotheses: list[str], references: list[str], source: str) -> None:
    """A tokenizer may leave "you .", "did n't" or "kü hl" on one side, and not on the other."""
    examples = []
    for hypothesis, reference in zip(hypotheses, references, strict=True):
        example = split_apart(hypothesis, reference) or split_apart(reference, hypothesis)
        if example:
            examples.append(example)
    if len(examples) > len(references) / 20:
        cause = f"Of {source} and the references, only one has spaces as in {examples[0]!r}"
        say(f"{cause}, which lowers ROUGE-L and often BLEU; write both alike.")


def split_apart(text: str, other: str) -> str | None:
    """Two or three words of `text` that `other` has as one word."""
    words = text.split()
    whole_words = set(other.split()) - set(words)
    for count in (2, 3):
        for i in range(len(words) - count + 1):
            joined = "".join(words[i : i + count])
            if joined in whole_words and not UNSPACED.search(joined):
                return " ".join(words[i : i + count])
    return None


def mention_spelling(hypotheses: list[str], references: list[str], source: str) -> None:
    """Words may miss each other only by what one side lacks: capitals, accents or curly quotes."""
    hypotheses = [normalise(text) for text in hypotheses]
    references = [normalise(text) for text in references]
    one_sided = one_sided_characters(hypotheses, references)

    examples = []  # at most one for each line
    for hypothesis, reference in zip(hypotheses, references, strict=True):
        for ours, theirs in near_misses(hypothesis, reference):
            if (characters_of(ours) ^ characters_of(theirs)) & one_sided:
                examples.append((ours, theirs))
                break
    if len(examples) > len(references) / 50:
        ours, theirs = examples[0]
        cause = f"In {len(examples)} of its lines, {source} has words such as {ours!r}"
        say(f"{cause} for the references' {theirs!r}. They count as wrong; write both alike.")


def one_sided_characters(hypotheses: list[str], references: list[str]) -> set[str]:
    ours = words_with_each_character(hypotheses)
    theirs = words_with_each_character(references)
    one_sided = set()
    for character in ours | theirs:
        fewer, more = sorted([ours[character], theirs[character]])
        is_by_chance = character in PUNCTUATION and more <= len(references) / 2
        if more > ONE_SIDED * fewer and not is_by_chance:
            one_sided.add(character)
    return one_sided


def words_with_each_character(texts: list[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for word, count in Counter(" ".join(texts).split()).items():
        for character in characters_of(word):
            counts[character] += count
    return counts


def characters_of(text: str) -> set[str]:
    """Every capital counts as A, and every small letter of ASCII as a."""
    characters = set()
    for character in set(text):
        if character.isupper():
            characters.add("A")
        elif "a" <= character <= "z":
            characters.add("a")
        else:
            characters.add(character)
    return characters


def near_misses(hypothesis: str, reference: str) -> list[tuple[str, str]]:
    """The pairs of words that have the same letters, and are not the same."""
    ours = set(hypothesis.split())
    theirs = set(reference.split())
    by_letters = {letters_of(word): word for word in sorted(theirs - ours)}
    pairs = []
    for word in sorted(ours - theirs):
        letters = letters_of(word)
        if letters and letters in by_letters:
            pairs.append((word, by_letters[letters]))
    return pairs


@functools.lru_cache(maxsize=2**16)
def letters_of(word: str) -> str:
    """Without case, accents or punctuation. NFD puts each accent in a character of its own."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFD", word.casefold())))
