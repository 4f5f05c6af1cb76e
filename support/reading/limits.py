"""The limits on clips and sentences."""

from collections.abc import Sequence

from model import MMSLT
from support.errors import UserError
from support.language import Tokenizer
from support.reading.clips import Clip, Entry

MAX_FRAMES = 500  # of a clip in training. The longest in PHOENIX14T has 475.
MAX_UNKNOWN = 0.05  # the share of <unk> in the training sentences


def check_length(clip: Clip, frames: int, model: MMSLT) -> None:
    """Refuse a clip too long to translate: each of its ⌈T/4⌉ + 1 steps needs a position."""
    limit = 4 * (model.lm.config.max_position_embeddings - 1)
    if frames > limit:
        cause = f"{clip.path} has {frames} frames, and the limit is {limit}"
        raise UserError(f"{cause}; cut it into sentences.")


def check_sentences(entries: Sequence[Entry], tokenizer: Tokenizer, limit: int) -> int:
    """Refuse what the language model cannot learn to write. Returns the longest one's tokens."""
    sentences = tokenizer.inner([entry.text for entry in entries]).input_ids

    unknown_shares = []
    for ids in sentences:
        words = max(1, len(ids) - 2)  # without the marks at its start and end
        unknown_shares.append(ids.count(tokenizer.inner.unk_token_id) / words)
    share = sum(unknown_shares) / len(unknown_shares)
    if share > MAX_UNKNOWN:
        worst = unknown_shares.index(max(unknown_shares))
        before = entries[worst].text[:80]
        after = tokenizer.inner.decode(sentences[worst])[:80]
        cause = f"the tokenizer does not know {share:.0%} of the text"
        raise UserError(f"{cause} ({before!r} becomes {after!r}); take another --lm.")

    for entry, ids in zip(entries, sentences, strict=True):
        if len(ids) > limit:
            raise entry.error(f"the sentence has {len(ids)} tokens, and the limit is {limit}.")
    return max(len(ids) for ids in sentences)
