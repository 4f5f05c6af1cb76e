"""How a sentence is split for scoring. docs/scores.md gives the convention."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from sacrebleu.metrics import BLEU, BLEUScore

from support.errors import UserError

MAX_WORDS = 5000  # in a sentence
# The scripts without spaces between words.
UNSPACED = re.compile(
    "["
    "\u0e00-\u109f"  # Thai, Lao, Tibetan and Burmese
    "\u1780-\u17ff"  # Khmer
    "\u3040-\u30ff"  # Japanese kana
    "\u3400-\u9fff\U00020000-\U000323af"  # Chinese characters
    "]"
)
# Characters of no width: spaces, joiners such as Persian's, and marks for the writing's direction.
INVISIBLE = re.compile("[\u200b-\u200f\ufeff]")


def normalise(sentence: str) -> str:
    """What mBART's tokenizer does to a sentence, such as to turn ，？！ into ASCII.

    No translation can have what the tokenizer takes out, so a reference needs the same.
    """
    sentence = INVISIBLE.sub(" ", unicodedata.normalize("NFKC", sentence))
    return " ".join(sentence.split())


@dataclass(frozen=True)
class Convention:
    by_character: bool
    bleu: BLEU  # sacreBLEU's metric, with its tokenizer

    def words(self, sentence: str) -> list[str]:
        """The units that ROUGE-L counts."""
        words = normalise(sentence).split()
        return list("".join(words)) if self.by_character else words

    def count_ngrams(self, hypothesis: str, reference: str) -> BLEUScore:
        return self.bleu.corpus_score([normalise(hypothesis)], [[normalise(reference)]])

    def check_lengths(self, *corpora: Sequence[str]) -> None:
        for corpus in corpora:
            for number, sentence in enumerate(corpus, start=1):
                if len(self.words(sentence)) > MAX_WORDS:
                    cause = f"sentence {number} has over {MAX_WORDS} words"
                    raise UserError(f"{cause}; put one sentence on each line.")

    @property
    def signature(self) -> str:
        return str(self.bleu.get_signature())

    def describe(self, period: bool, beta: float) -> str:
        text = '" ." appended' if period else "text as annotated"
        unit = "characters" if self.by_character else "words"
        return f"{text}, NFKC, by {unit}; ROUGE-L is the mean F-measure with beta {beta}"


def convention_for(references: Sequence[str], tokenize: str | None = None) -> Convention:
    """By character, if over a third of the references' text is in a script without spaces."""
    text = normalise(" ".join(references)).replace(" ", "")
    by_character = len(UNSPACED.findall(text)) > len(text) / 3

    default = "char" if by_character else "13a"
    try:
        # A signature says how many references a sentence has, which sacreBLEU learns from these.
        bleu = BLEU(tokenize=tokenize or default, references=[[""]])
    except KeyError:
        raise UserError(f"--tokenize takes {', '.join(BLEU.TOKENIZERS)}.") from None
    except (ImportError, RuntimeError) as error:
        reason = " ".join(str(error).split())  # sacreBLEU's, which names the package to install
        raise UserError(f"--tokenize {tokenize} cannot be used: {reason}") from None
    except OSError:
        cause = f"--tokenize {tokenize} needs a model, which sacreBLEU could not download"
        raise UserError(f"{cause}; run this once with a network.") from None
    return Convention(by_character, bleu)


def with_period(sentences: list[str]) -> list[str]:
    """SignJoey's convention. A system that writes " ." itself is left as it is, omissions too."""
    ending_so = sum(sentence.endswith(" .") for sentence in sentences)
    if ending_so > len(sentences) / 2:
        return sentences

    changed = []
    for sentence in sentences:
        needs_one = sentence != "" and not sentence.endswith(" .")
        changed.append(f"{sentence} ." if needs_one else sentence)
    return changed
