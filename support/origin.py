"""How a checkpoint knows its language model, whose own weights it does not hold."""

import zlib
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

# The settings that change what a model computes, and not the shapes of its tensors.
SETTINGS = (
    *("scale_embedding", "activation_function"),
    *("encoder_attention_heads", "decoder_attention_heads"),
    *("feed_forward_proj", "relative_attention_max_distance", "layer_norm_epsilon"),  # T5's
)


@dataclass(frozen=True)
class Origin:
    """A language model as it was loaded."""

    checksum: int  # of all of it. It is the same with and without --lm-bf16.
    fingerprint: int  # of a few exact values. Checkpoints before format 3 have only this.
    names: frozenset[str]  # of its tensors

    @classmethod
    def of(cls, lm: PreTrainedModel) -> "Origin":
        return cls(checksum(lm), fingerprint(lm), frozenset(lm.state_dict()))


def checksum(lm: PreTrainedModel) -> int:
    """Every value counts, in 16 bits. The tensors' names do not, as a library may change those."""
    parts = set()
    for tensor in set(lm.state_dict(keep_vars=True).values()):  # a tied weight only once
        row_sums = []
        for rows in torch.atleast_2d(tensor.detach()).split(1024):  # so few stay in the cache
            bits = rows.bfloat16().view(torch.int16)  # whole numbers add up alike on any machine
            row_sums.append(bits.sum(dim=-1, dtype=torch.int32))
        parts.add(torch.cat(row_sums).numpy().tobytes())

    settings = [getattr(lm.config, name, None) for name in SETTINGS]
    return zlib.crc32(b"".join(sorted(parts)) + repr(settings).encode())


def fingerprint(lm: PreTrainedModel) -> int:
    """A checksum of a few values from each matrix."""
    matrices = [weight.detach() for weight in lm.parameters() if weight.dim() == 2]
    samples = set()
    for matrix in matrices:
        samples.add(matrix[-1, :16].float().numpy().tobytes())
    return zlib.crc32(b"".join(sorted(samples)))
