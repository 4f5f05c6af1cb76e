"""What a tokenizer loses of the sentences. No model can write that, so it caps the scores."""

from support.console import say
from support.errors import UserError
from support.language import Tokenizer
from support.scoring.text import convention_for, normalise

MIN_BLEU = 98  # to lose more would cost as much as some of the paper's ablations do


def check_round_trip(sentences: list[str], tokenizer: Tokenizer, may_refuse: bool) -> float:
    """The BLEU-4 of the sentences, encoded and decoded, against themselves."""
    originals = [normalise(sentence) for sentence in sentences]
    encoded = tokenizer.inner(sentences).input_ids
    returned = [normalise(tokenizer.decode(ids)) for ids in encoded]

    convention = convention_for(originals)
    convention.bleu.effective_order = True  # or sentences of under four words would score 0
    pairs = list(zip(originals, returned, strict=True))
    changed = [(a, b) for a, b in pairs if convention.words(a) != convention.words(b)]
    if not changed:
        return 100.0
    bleu = convention.bleu.corpus_score(returned, [originals]).score
    if round(bleu, 6) == 100:  # only spaces differ that BLEU does not see
        return 100.0

    before, after = min(changed, key=lambda pair: len(pair[0]))
    example = f"{before[:80]!r} becomes {after[:80]!r}"
    loss = f"cannot write all of the training text ({example}), which caps BLEU-4 at {bleu:.2f}"
    if bleu < MIN_BLEU and may_refuse:
        raise UserError(f"the tokenizer {loss}; take another --lm, or respell the sentences.")
    say(f"The tokenizer {loss}.")
    return bleu
