"""The limits on clips and sentences."""

from collections.abc import Sequence

from model import MMSLT
from support.errors import UserError
from support.language import Tokenizer
from support.reading.clips import Clip, Entry

MAX_FRAMES = 500  # of a clip in training. The longest in PHOENIX14T has 475.


def check_length(clip: Clip, frames: int, model: MMSLT) -> None:
    """Refuse a clip too long to translate: each of its ⌈T/4⌉ + 1 steps needs a position."""
    limit = 4 * (model.lm.config.max_position_embeddings - 1)
    if frames > limit:
        cause = f"{clip.path} has {frames} frames, and the limit is {limit}"
        raise UserError(f"{cause}; cut it into sentences.")


def check_sentences(entries: Sequence[Entry], tokenizer: Tokenizer, limit: int) -> list[list[int]]:
    """Refuse a sentence too long for the language model. Returns each one's token ids."""
    sentences = tokenizer.inner([entry.text for entry in entries]).input_ids
    for entry, ids in zip(entries, sentences, strict=True):
        if len(ids) > limit:
            raise entry.error(f"the sentence has {len(ids)} tokens, and the limit is {limit}.")
    return sentences
