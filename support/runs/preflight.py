"""Checking a run's clips against the limits before training, and not in the middle of it."""

from collections.abc import Callable
from dataclasses import dataclass

from model import MMSLT, Config
from support.console import say
from support.errors import UserError
from support.language import Tokenizer
from support.reading.clips import Clip
from support.reading.limits import MAX_FRAMES, check_length, check_sentences
from support.runs.training_data import TrainingData


@dataclass(frozen=True)
class Longest:
    """The most that one clip of a training step can have."""

    frames: int  # T
    tokens: int  # U


def check_clips(
    data: TrainingData,
    model: MMSLT,
    tokenizer: Tokenizer,
    frames_to_use: Callable[[Clip, Config], list[int]],
) -> Longest:
    """Refuse now what would stop either stage later. `frames_to_use` is that of data.py."""
    for clip in data.dev:  # stage 2 translates them whole
        check_length(clip, len(frames_to_use(clip, data.config)), model)

    lengths = [len(frames_to_use(clip, data.config)) for clip in data.train]
    too_long = sum(T > MAX_FRAMES for T in lengths)
    if too_long:
        say(f"Thinning {too_long} of {len(lengths)} training clips evenly to {MAX_FRAMES} frames.")

    positions = model.lm.config.max_position_embeddings
    sentences = check_sentences(data.train + data.dev, tokenizer, positions)
    check_tokens_are_known(sentences, tokenizer, model)
    tokens = max(len(ids) for ids in sentences)
    return Longest(frames=min(max(lengths), MAX_FRAMES), tokens=tokens)


def check_tokens_are_known(sentences: list[list[int]], tokenizer: Tokenizer, model: MMSLT) -> None:
    """A token that was added to the tokenizer alone has no row among the model's embeddings."""
    last = max(max(ids) for ids in sentences)
    if last >= model.lm.config.vocab_size:
        token = tokenizer.inner.convert_ids_to_tokens(last)
        cause = f"the tokenizer of {model.config.lm} has {token!r}, and its model has not"
        raise UserError(f"{cause}; call resize_token_embeddings, and save the model again.")
