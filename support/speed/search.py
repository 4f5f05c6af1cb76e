"""Sec. A's beam search.

It gives the tokens of transformers' `generate`, with early stopping and a length penalty of 1. It
is faster, because a clip's beams share the keys and values of M, and a finished clip leaves the
batch. In the shapes, B counts the clips that are still being searched, and K the beams of each.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, EncoderDecoderCache

from model import MMSLT
from support.language import Tokenizer


class SharedByBeams(nn.Module):
    """Cross-attention in which a clip's K beams are K queries to one copy of M."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.attention = attention

    def forward(
        self, hidden_states: Tensor, key_value_states: Tensor, **options: Any
    ) -> tuple[Tensor, None]:
        B, _, width = key_value_states.shape
        queries = hidden_states.reshape(B, -1, width)  # (B K, 1, C') -> (B, K, C')
        output, _ = self.attention(queries, key_value_states, **options)
        return output.view_as(hidden_states), None


def share_among_beams(decoder: nn.Module) -> None:
    """For mBART and its relatives. T5 is built differently, and has a copy of M for each beam."""
    for layer in list(decoder.modules()):
        attention = getattr(layer, "encoder_attn", None)
        if attention is not None:
            layer.encoder_attn = SharedByBeams(attention)


class Decoder:
    """`model.decode`, a token at a time. It keeps the keys and values of M, and of each beam."""

    def __init__(self, model: MMSLT, M: Tensor, mask: Tensor) -> None:
        self.model = model
        self.M = M
        # transformers adds a mask with four axes to the attention scores, as it is.
        penalties = M.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
        self.mask = penalties[:, None, None, :]
        self.shares_M = any(isinstance(layer, SharedByBeams) for layer in model.modules())
        self.token_cache = DynamicCache()
        self.M_cache = DynamicCache()

        self.options = cache_options(model, EncoderDecoderCache(self.token_cache, self.M_cache))

    def next_log_p(self, tokens: Tensor) -> Tensor:
        """The beams so far, (B, K, length) -> the next token's log p, (B, K, vocabulary)."""
        B, K, _ = tokens.shape
        known = self.token_cache.get_seq_length()
        new_tokens = tokens.flatten(0, 1)[:, known:]
        logits = self.model.decode(self.M, self.mask, new_tokens, **self.options)
        return logits[:, -1].float().log_softmax(dim=1).view(B, K, -1)

    def keep(self, clips: Tensor, beams: Tensor) -> None:
        """Go on with these of the B clips, and these of the B K beams."""
        self.token_cache.reorder_cache(beams)

        rows = clips if self.shares_M else beams
        if not self.shares_M or len(clips) < len(self.M):
            self.M = self.M[rows]
            self.mask = self.mask[rows]
            self.M_cache.reorder_cache(rows)


class PromptedDecoder:
    """The same for a fork's decoder-only model, which reads M as a prompt before the tokens.

    Its `decode` is given all the tokens so far, and how many positions the cache holds already.
    """

    def __init__(self, model: MMSLT, M: Tensor, mask: Tensor) -> None:
        self.model = model
        self.M = M
        self.mask = mask
        self.cache = DynamicCache()
        self.options = cache_options(model, self.cache)

    def next_log_p(self, tokens: Tensor) -> Tensor:
        B, K, _ = tokens.shape
        options = self.options | {"known": self.cache.get_seq_length()}
        logits = self.model.decode(self.M, self.mask, tokens.flatten(0, 1), **options)
        return logits[:, -1].float().log_softmax(dim=1).view(B, K, -1)

    def keep(self, clips: Tensor, beams: Tensor) -> None:
        self.cache.reorder_cache(beams)
        self.M = self.M[beams]
        self.mask = self.mask[beams]


def cache_options(model: MMSLT, cache: Cache) -> dict[str, Any]:
    parameters = inspect.signature(model.lm.forward).parameters
    name = "cache" if "cache" in parameters else "past_key_values"  # transformers has renamed it
    return {"use_cache": True, name: cache}


class Beams(NamedTuple):
    """Some sentences in the making for each clip, the best first."""

    tokens: Tensor  # (B, K, length)
    scores: Tensor  # (B, K), the sum of the tokens' log p
    parents: Tensor  # (B, K), which of the B K beams of the step before each continues


class Sentence(NamedTuple):
    score: float  # the mean of its tokens' log p
    tokens: list[int]


def beam_search(
    model: MMSLT, tokenizer: Tokenizer, M: Tensor, mask: Tensor, width: int, max_new_tokens: int
) -> list[list[int]]:
    """Each clip's best token ids, from the tokenizer's prefix to </s>. `width` is the largest K."""
    kind = Decoder if model.lm.config.is_encoder_decoder else PromptedDecoder
    decoder = kind(model, M, mask)
    finished: list[list[Sentence]] = [[] for _ in M]
    clips = list(range(len(M)))  # those that are still being searched

    # Each clip starts with one beam.
    tokens = torch.tensor(tokenizer.prefix, device=M.device).expand(len(M), 1, -1)
    scores = torch.zeros(len(M), 1, device=M.device)

    for length in range(len(tokenizer.prefix), max_new_tokens):
        # Take the best 2K continuations. At most K of them end here, so K are left to go on.
        log_p = decoder.next_log_p(tokens)
        candidates = best_continuations(tokens, scores, log_p, 2 * width, tokenizer.vocab)
        has_ended = candidates.tokens[:, :, -1] == tokenizer.eos

        # One that ends counts only if it is among the best K.
        for b, k in has_ended[:, :width].nonzero().tolist():
            score = candidates.scores[b, k].item() / length
            finished[clips[b]].append(Sentence(score, candidates.tokens[b, k].tolist()))
        beams = best_unfinished(candidates, has_ended, width)

        # Early stopping: a clip is done once it has K sentences.
        going = [b for b, clip in enumerate(clips) if len(finished[clip]) < width]
        clips = [clips[b] for b in going]
        if not clips:
            break
        rows = torch.tensor(going, device=M.device)
        tokens = beams.tokens[rows]
        scores = beams.scores[rows]
        decoder.keep(rows, beams.parents[rows].flatten())

    # The clips that are left have run out of room, so their best beams are made to end.
    for b, clip in enumerate(clips):
        score = scores[b, 0].item() / max_new_tokens
        finished[clip].append(Sentence(score, [*tokens[b, 0].tolist(), tokenizer.eos]))

    return [max(sentences).tokens for sentences in finished]


def best_continuations(
    tokens: Tensor, scores: Tensor, log_p: Tensor, count: int, vocab: Tensor | None
) -> Beams:
    """For each clip, the `count` best ways to add a token to any of its beams."""
    B, K, vocabulary = log_p.shape

    # No beam can have more than `count` of them, so that many of each are enough to look at.
    per_beam = min(count, vocabulary)
    top_log_p, top_words = log_p.topk(per_beam, dim=2)
    all_scores = (scores.unsqueeze(2) + top_log_p).flatten(1)  # (B, K per_beam)
    best_scores, best = all_scores.topk(min(count, K * per_beam), dim=1)

    words = top_words.flatten(1).gather(1, best)
    if vocab is not None:  # --small-vocab: from the index of a logit to the id of its token
        words = vocab[words]

    first_beam_of_clip = K * torch.arange(B, device=tokens.device).unsqueeze(1)
    parents = first_beam_of_clip + best // per_beam
    earlier_tokens = tokens.flatten(0, 1)[parents]
    return Beams(torch.cat([earlier_tokens, words.unsqueeze(2)], dim=2), best_scores, parents)


def best_unfinished(candidates: Beams, has_ended: Tensor, count: int) -> Beams:
    scores = candidates.scores.masked_fill(has_ended, -torch.inf)
    best_scores, best = scores.topk(min(count, scores.shape[1]), dim=1)
    tokens = candidates.tokens.take_along_dim(best.unsqueeze(2), dim=1)
    return Beams(tokens, best_scores, candidates.parents.gather(1, best))
