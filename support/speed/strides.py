"""Greedy decoding, a few tokens at a time. In between, replies that have ended leave the batch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

STRIDE = 4  # tokens
# These kinds of MLLM can go on from their cache of keys and values, without the pictures. Others
# keep more for each reply, which could not be trimmed with the batch, so they get a single stride.
FAMILIES = ("llava", "idefics3", "smolvlm")


class Reply(NamedTuple):
    tokens: list[int]  # those after the prompt, perhaps with padding at the end
    is_cut: bool  # whether it had not ended by max_new_tokens


def generate_in_strides(
    generate: Callable[..., Any],
    inputs: Mapping[str, Any],
    max_new_tokens: int,
    model: PreTrainedModel,
) -> list[Reply]:
    """The reply to each row of `inputs`. `generate` is the model's, set to decode greedily."""
    can_go_on = any(family in model.config.model_type for family in FAMILIES)
    stride = STRIDE if can_go_on else max_new_tokens
    eos = torch.tensor(model.generation_config.eos_token_id or -1)  # one token, several or none
    count, prompt_length = inputs["input_ids"].shape

    replies: dict[int, Reply] = {}
    rows = list(range(count))  # of the first batch, those that are still in it
    for done in range(0, max_new_tokens, stride):
        wanted = min(stride, max_new_tokens - done)
        out = generate(**inputs, max_new_tokens=wanted, return_dict_in_generate=True)

        new_tokens = out.sequences[:, prompt_length:].cpu()
        has_ended = torch.isin(new_tokens, eos).any(dim=1).tolist()
        for b, row in enumerate(rows):
            replies[row] = Reply(new_tokens[b].tolist(), is_cut=not has_ended[b])

        going = [b for b in range(len(rows)) if not has_ended[b]]
        if not going or done + wanted == max_new_tokens:
            break

        cache_name = "cache" if "cache" in out else "past_key_values"  # transformers renamed it
        cache = out[cache_name]
        if len(going) < len(rows):
            cache.batch_select_indices(torch.tensor(going, device=model.device))
        mask = F.pad(inputs["attention_mask"][going], (0, wanted), value=1)
        inputs = {"input_ids": out.sequences[going], "attention_mask": mask, cache_name: cache}
        rows = [rows[b] for b in going]

    return [replies[row] for row in range(count)]
