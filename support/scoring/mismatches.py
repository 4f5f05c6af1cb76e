"""Signs that two files of sentences do not belong together, though each is fine on its own."""

import math
import random
import re
import statistics
from collections import Counter

import numpy as np

from support.console import say
from support.errors import UserError
from support.scoring.spelling import mention_spacing, mention_spelling
from support.scoring.text import UNSPACED, normalise

MIN_SENTENCES = 20  # fewer show nothing by their shares
MIN_SORTED = 8  # different sentences. So many are in order by chance once in 40,000 times.
MIN_IN_LARGE_SCRIPT = 10  # lines. Of Chinese's many characters, one may be in fewer by chance.
MIN_CUT = 4  # different sentences
MIN_FILLED = 3  # lines with one text, each beside another sentence
SAMPLE = 200  # the last sentences, for the slower checks. A line lost anywhere shifts those.
SHUFFLES = 200  # so lines in a random order go unnoticed once in 201 times
SENTENCE_ENDS = (".", "!", "?")  # which a title or a header lacks
PROGRAMS_SIGN = re.compile(r"[][{}<>|\\/_=#%*@:0]")  # the 0 stands for any digit
GLUED = re.compile(r"[a-zß-ÿ]{2,20}[.!?][A-ZÀ-Þ]\w*")  # rain.Tomorrow
MAX_RARE = 2  # lines, that a rare word is in
MAX_PAIRS = 50_000  # of lines to compare, beyond those that are within two of each other
# For the share of words that two sentences have in common:
MIN_GAIN = 0.1  # on each line, by a shift
MIN_TOTAL_GAIN = 1.5  # beyond that, over a stretch of lines
MIN_GAIN_ELSEWHERE = 0.3  # on a line, by any other reference


def check_periods_agree(one: list[str], other: list[str], source: str) -> None:
    """SignJoey writes " ." after each sentence, and PHOENIX14T's annotations have no period."""
    for texts, opposite in ((one, other), (other, one)):
        has_them = sum(text.endswith(" .") for text in texts) > len(texts) / 2
        lacks_them = sum(text.endswith(".") for text in opposite) < len(opposite) / 20
        if has_them and lacks_them:
            cause = f'of {source} and the references, only one ends its sentences with " ."'
            raise UserError(f"{cause}; add --period, or remove those.")


def check_period_can_be_added(texts: list[str], source: str) -> None:
    """With --period, "rain." would become "rain. .", while "rain ." stays as it is."""
    attached = [text for text in texts if text.endswith((".", "。")) and not text.endswith(" .")]
    if len(attached) > len(texts) / 2:
        cause = f"the sentences of {source} end in a period, and --period would add a second"
        raise UserError(f"{cause}; leave out the flag, or remove those periods.")


def mention_doubts(hypotheses: list[str], references: list[str], source: str) -> None:
    """A system's faults can look like these, and its score is then right. So none is refused."""
    empty = hypotheses.count("")
    if empty:
        say(f"{source} has no translation for {empty} of the {len(hypotheses)} references.")
    mention_spacing(hypotheses, references, source)
    mention_spelling(hypotheses, references, source)
    mention_sorted(hypotheses, references, source)
    mention_echo(hypotheses, references, source)
    mention_programs_line(hypotheses, references, source)
    mention_glued_lines(hypotheses, references, source)
    mention_stuck_lines(hypotheses, references, source)
    mention_filler(hypotheses, references, source)
    mention_filler(references, hypotheses, "the references")

    ours = [words_of(text) for text in hypotheses]
    theirs = [words_of(text) for text in references]
    mention_shift(ours, theirs, source)
    mention_chance(ours[-SAMPLE:], theirs[-SAMPLE:], source)
    if len(references) < MIN_SENTENCES:
        return

    mention_one_width(hypotheses, source)
    mention_one_width(references, "the references")
    mention_word_limit(hypotheses, references, source)
    mention_word_limit(references, hypotheses, "the references")

    our_pieces = lines_with_each_piece(hypotheses)
    their_pieces = lines_with_each_piece(references)
    mention_foreign_piece(our_pieces, their_pieces, len(hypotheses), source, "the references")
    mention_foreign_piece(their_pieces, our_pieces, len(references), "the references", source)
    mention_copied_line(hypotheses, references, theirs, source)
    mention_misplaced(ours[-SAMPLE:], theirs[-SAMPLE:], source)


def mention_sorted(hypotheses: list[str], references: list[str], source: str) -> None:
    """If each file was sorted on its own, the lines are alike, and yet not each other's."""
    if len(set(hypotheses)) < MIN_SORTED or hypotheses == references:
        return
    lower = [text.lower() for text in hypotheses]
    letters = [re.sub(r"\W", "", text) for text in lower]  # as `sort` compares them in many locales
    if any(texts == sorted(texts) for texts in (hypotheses, lower, letters)):
        say(f"The sentences of {source} are in alphabetical order; check the order of its lines.")


def mention_one_width(texts: list[str], source: str) -> None:
    """Long sentences are rare. If the longest are the most common, a column has cut them off."""
    lengths = Counter(len(text) for text in set(texts))
    width = max(lengths)
    # One that is cut after a space is shorter by that, so two lengths are counted together.
    longest = lengths[width] + lengths[width - 1]
    shorter = [lengths[n] + lengths[n - 1] for n in range(width - 1)]
    # Sentences from a template are alike in length too. But cut ones end in all sorts of pieces.
    endings = {text.rpartition(" ")[2] for text in texts if len(text) >= width - 1}
    end_anywhere = len(endings) > math.sqrt(longest)
    if end_anywhere and longest >= MIN_CUT and longest > 2 * max(shorter, default=0):
        cause = f"{longest} sentences of {source} have about {width} characters, and none has more"
        say(f"{cause}; check that they were not cut off.")


def mention_word_limit(texts: list[str], partners: list[str], source: str) -> None:
    """The longest sentences are the most common, and the other side goes on after them."""
    lengths = [len(split_words(text)) for text in texts]
    limit = max(lengths)
    at_limit = [other for length, other in zip(lengths, partners, strict=True) if length == limit]
    go_on = sum(len(split_words(other)) > limit for other in at_limit)
    if statistics.mode(lengths) == limit and go_on >= max(MIN_CUT, len(at_limit) / 2):
        cause = f"{len(at_limit)} sentences of {source} have {limit} words, and none has more"
        say(f"{cause}; check that they were not cut off.")


def mention_echo(hypotheses: list[str], references: list[str], source: str) -> None:
    """A script may print both sentences on one line."""
    pairs = zip(hypotheses, references, strict=True)
    echoes = sum(other in text and len(text) > 1.3 * len(other) for text, other in pairs)
    if echoes > len(references) / 2:
        say(f"Most lines of {source} hold their whole reference and more; is that meant?")


def mention_programs_line(hypotheses: list[str], references: list[str], source: str) -> None:
    """A model writes the signs of its references. An error, a label or a log's line has others."""
    known = signs_in(" ".join(references))
    odd = [text for text in hypotheses if signs_in(text) - known]
    if odd:
        cause = f"{len(odd)} of the lines of {source} have digits or signs that no reference has"
        say(f"{cause}, such as {odd[0][:60]!r}; that is scored as a translation.")


def signs_in(text: str) -> set[str]:
    plain = re.sub(r"\d", "0", normalise(text).replace("<unk>", ""))
    return set(PROGRAMS_SIGN.findall(plain))


def mention_glued_lines(hypotheses: list[str], references: list[str], source: str) -> None:
    """`cat` joins two lines if a file lacks its last line break. Both files then have one fewer."""
    for text, other in zip(hypotheses, references, strict=True):
        seam = GLUED.search(other)
        if seam and GLUED.search(text):
            cause = f"A line of {source} and its reference may each be two lines without a break"
            say(f"{cause}, at {seam[0]!r}.")
            return


def mention_stuck_lines(hypotheses: list[str], references: list[str], source: str) -> None:
    """A script may write one translation for a whole batch, or the last again after an error."""
    stuck = 0
    for i in range(1, len(hypotheses)):
        is_repeated = hypotheses[i] and hypotheses[i] == hypotheses[i - 1]
        if is_repeated and references[i] != references[i - 1]:
            stuck += 1
    if stuck >= max(MIN_FILLED, len(hypotheses) / 20):
        cause = f"{stuck} lines of {source} repeat the line before, and their references do not"
        say(f"{cause}; check that each clip got its own translation.")


def mention_filler(texts: list[str], partners: list[str], source: str) -> None:
    """Such as TODO or ERROR: it is in many lines, and has no word of any of their partners."""
    partners_of: dict[str, list[str]] = {}
    for text, other in zip(texts, partners, strict=True):
        partners_of.setdefault(text, []).append(other)
    for text, others in partners_of.items():
        is_repeated = text and len(set(others)) >= MIN_FILLED and not text.endswith(SENTENCE_ENDS)
        if is_repeated and words_of(text).isdisjoint(words_of(" ".join(others))):
            cause = f"{len(others)} lines of {source} are {text[:60]!r}"
            say(f"{cause}; if that marks a missing sentence, it is scored as a wrong one.")
            return


def mention_shift(ours: list[set[str]], theirs: list[set[str]], source: str) -> None:
    """A lost line puts a stretch out of step. So do parts that are joined in the wrong order."""
    farthest = min(max(2, MAX_PAIRS // (2 * len(ours))), len(ours))
    for shift in sorted(range(-farthest, farthest + 1), key=abs):
        needed = MIN_TOTAL_GAIN * (1 if abs(shift) <= 2 else 2)  # as there are many more to try
        first = 0  # of a stretch of lines that gain by the shift. It starts anew when that is lost.
        total = 0.0
        for i in range(max(0, -shift), min(len(ours), len(ours) - shift)):
            if total <= 0:
                first = i
                total = 0.0
            total += overlap(ours[i], theirs[i + shift]) - overlap(ours[i], theirs[i]) - MIN_GAIN
            if total > needed:
                cause = f"From about sentence {first + 1}, {source} matches other references"
                say(f"{cause} better than its own; check the order of its lines.")
                return


def mention_misplaced(ours: list[set[str]], theirs: list[set[str]], source: str) -> None:
    """Several GPUs may gather their lines in turn, so that only some keep their places."""
    overlaps = np.array([[overlap(one, other) for other in theirs] for one in ours])
    misplaced = 0
    for i, j in enumerate(overlaps.argmax(axis=1)):
        # Translation i and reference j suit each other best, and far better than their partners.
        is_mutual = overlaps[:, j].argmax() == i
        if is_mutual and overlaps[i, j] > max(overlaps[i, i], overlaps[j, j]) + MIN_GAIN_ELSEWHERE:
            misplaced += 1
    if misplaced > len(ours) / 10:
        cause = f"Many sentences of {source} match another reference far better than their own"
        say(f"{cause}; check the order of its lines.")


def split_words(text: str) -> list[str]:
    """Each character of a script without spaces counts as one."""
    return UNSPACED.sub(r" \g<0> ", normalise(text).lower()).split()


def words_of(text: str) -> set[str]:
    return set(split_words(text))


def overlap(one: set[str], other: set[str]) -> float:
    """From 0 to 1."""
    return 2 * len(one & other) / max(1, len(one) + len(other))


def mention_foreign_piece(
    pieces: Counter[str], known: Counter[str], lines: int, source: str, other: str
) -> None:
    """A character in many lines of one side, or a word in most, that the other side never has."""
    for piece, count in pieces.most_common():
        share = count / lines
        is_frequent = share > (0.1 if len(piece) == 1 else 0.7)
        if UNSPACED.fullmatch(piece) and count < MIN_IN_LARGE_SCRIPT:
            continue
        if is_frequent and piece not in known:
            say(f"{share:.0%} of the lines of {source} have {piece!r}, and none of {other}.")
            return


def mention_copied_line(
    hypotheses: list[str], references: list[str], their_words: list[set[str]], source: str
) -> None:
    """A title or a log's line is in both files. No model gets such rare words exactly right."""
    pairs = zip(hypotheses, references, strict=True)
    copied = Counter(text for text, other in pairs if text == other)
    if len(copied) > len(references) / 2:  # this model does
        return
    distinct = dict(zip(references, their_words, strict=True))
    lines_with = Counter(word for words in distinct.values() for word in words)
    have_periods = sum(text.endswith(SENTENCE_ENDS) for text in distinct) > len(distinct) / 2
    for text in sorted(copied):
        ends_like_them = have_periods and text.endswith(SENTENCE_ENDS) and not text.endswith("...")
        words = words_of(text)
        rare = [word for word in words if lines_with[word] <= MAX_RARE]
        is_lone_word = len(words) < 2 and copied[text] < MIN_FILLED  # such as "yes"
        if not is_lone_word and not ends_like_them and len(rare) > len(words) / 2:
            say(f"{source} and the references share the line {text!r}; is it a sentence?")
            return


def mention_chance(ours: list[set[str]], theirs: list[set[str]], source: str) -> None:
    """Lines that are out of order agree with their references as well as with any others."""
    as_given = sum(map(overlap, ours, theirs))

    generator = random.Random(0)
    for _ in range(SHUFFLES):
        shuffled = generator.sample(ours, len(ours))
        if shuffled != ours and sum(map(overlap, shuffled, theirs)) >= as_given:
            cause = f"{source} matches its references no better than others"
            say(f"{cause}; check the order of its lines.")
            return


def lines_with_each_piece(texts: list[str]) -> Counter[str]:
    """For each character and each word, how many of the lines have it."""
    counts: Counter[str] = Counter()
    for text in texts:
        line = UNSPACED.sub(r" \g<0> ", normalise(text).replace("<unk>", " "))
        words = line.replace("...", "…").split()  # as at the end of a line that was cut short
        counts.update(sorted({*words, *"".join(words)}))
    return counts
