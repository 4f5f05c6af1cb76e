"""Greedy decoding, a few tokens at a time. In between, replies that have ended leave the batch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicLayer, PreTrainedModel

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
        keep_rows(cache, torch.tensor(going, device=model.device))
        mask = F.pad(inputs["attention_mask"][going], (0, wanted), value=1)
        inputs = {"input_ids": out.sequences[going], "attention_mask": mask, cache_name: cache}
        rows = [rows[b] for b in going]

    return [replies[row] for row in range(count)]


def keep_rows(cache: Cache, rows: Tensor) -> None:
    """Go on with these replies of the batch, for one more stride."""
    for n, layer in enumerate(cache.layers):
        if type(layer) in (DynamicLayer, LayerWithRoom):
            cache.layers[n] = LayerWithRoom(layer, rows)
        else:  # such as one with a sliding window
            layer.batch_select_indices(rows)


class LayerWithRoom(DynamicLayer):
    """A layer's keys and values, with room for a stride. The plain one is copied for each token."""

    def __init__(self, layer: DynamicLayer, rows: Tensor) -> None:
        super().__init__()
        self.lazy_initialization(layer.keys, layer.values)
        self.all_keys = with_room(layer.keys, rows)
        self.all_values = with_room(layer.values, rows)
        self.show(layer.get_seq_length())

    def show(self, length: int) -> None:
        self.keys = self.all_keys[:, :, :length]
        self.values = self.all_values[:, :, :length]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        assert end <= self.all_keys.shape[2], "a stride has added more than its tokens"
        self.all_keys[:, :, start:end] = keys
        self.all_values[:, :, start:end] = values
        self.show(end)
        return self.keys, self.values


def with_room(states: Tensor, rows: Tensor) -> Tensor:
    """(batch, heads, length, width) -> (rows, heads, length + STRIDE, width), in one copy."""
    _, heads, length, width = states.shape
    larger = states.new_empty(len(rows), heads, length + STRIDE, width)
    torch.index_select(states, dim=0, index=rows, out=larger[:, :, :length])
    return larger
