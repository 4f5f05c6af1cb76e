"""Translating quickly: a rearranged copy of the trained network, and Sec. A's beam search on it.

The search is token for token that of transformers' `generate` with early stopping and length penalty 1. It is faster
because a clip's beams share the encoder's keys and values, and a finished clip leaves the batch.
In the shapes, B counts the clips still searched, and K the beams.
"""

import copy, itertools
from typing import Any
import torch
import torch.nn.functional as F
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from transformers import DynamicCache, EncoderDecoderCache, GenerationConfig
from transformers.modeling_outputs import BaseModelOutput
from model import MMSLT, LoRA

ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


class Linear(nn.Module):
    """On an x86 CPU it goes to oneDNN, which is twice as fast for the few rows of a decoding step."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), bias if bias is None else bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to_mkldnn() if ONEDNN and x.is_cpu else x, self.weight, self.bias).to_dense()


def replace_linears(module: nn.Module) -> None:
    """Put the Linear above in the place of every linear layer, with any LoRA merged: W + (α/r) B A."""
    for name, layer in list(module.named_children()):
        if isinstance(layer, LoRA):
            W, A, B = layer.base_layer, layer.lora_A.default.weight, layer.lora_B.default.weight
            setattr(module, name, Linear(W.weight.addmm(B, A, alpha=layer.scale), W.bias))
        elif type(layer) is nn.Linear:
            setattr(module, name, Linear(layer.weight, layer.bias))
        else:
            replace_linears(layer)


@torch.no_grad()
def for_inference(model: MMSLT) -> MMSLT:
    """A copy in eval mode with LoRA merged and BatchNorm folded. It shares the other weights, and changes none."""
    shared: dict[int, Any] = {id(x): x for x in itertools.chain(model.parameters(), model.buffers())}
    fast = copy.deepcopy(model, shared).eval()
    replace_linears(fast.lm)
    for layer in getattr(fast.psi_dec, "layers", []):
        layer.encoder_attn = SharedByBeams(layer.encoder_attn)
    for module in list(fast.psi_vis.modules()) if fast.psi_vis else []:
        if type(module) in (ResNet, BasicBlock, Bottleneck, nn.Sequential):  # these call their children in order
            for (name, layer), (next_name, norm) in itertools.pairwise(list(module.named_children())):
                if type(layer) is nn.Conv2d and (type(norm) is nn.BatchNorm2d or type(norm) is nn.SyncBatchNorm):
                    setattr(module, name, fuse_conv_bn_eval(layer, norm))
                    setattr(module, next_name, nn.Identity())
    return fast


class SharedByBeams(nn.Module):
    """Cross-attention in which a clip's K beams are K queries to one copy of its keys and values."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, hidden_states: Tensor, key_value_states: Tensor, **options: Any) -> tuple[Tensor, None]:
        queries = hidden_states.reshape(len(key_value_states), -1, hidden_states.shape[2])  # (B K, 1, C') -> (B, K, C')
        return self.attention(queries, key_value_states, **options)[0].view_as(hidden_states), None


def beam_search(model: MMSLT, M: Tensor, mask: Tensor, prefix: list[int], eos: int, beams: int, most: int) -> list:
    """Each clip's best token ids, from the prefix to </s>, with at `most` so many new. Scores are mean log p."""
    if not hasattr(model.psi_dec, "layers"):  # a decoder of another build, such as T5's, is left to transformers
        vocab, ends = model.vocab, dict.fromkeys(["eos_token_id", "pad_token_id", "forced_eos_token_id"], eos)
        search = {"num_beams": beams, "early_stopping": True, "renormalize_logits": True, **ends}
        model.lm.generation_config = GenerationConfig(max_new_tokens=most, decoder_start_token_id=prefix[0], **search)
        only = {} if vocab is None else {"prefix_allowed_tokens_fn": lambda *_: vocab}
        found = model.lm.generate(encoder_outputs=BaseModelOutput(M), attention_mask=mask, **only).tolist()
        return [row[: row.index(eos) + 1] for row in found]
    clips, output_layer = list(range(len(M))), Linear(*model.output_layer())
    own, encoded, mask = DynamicCache(), DynamicCache(), mask[:, None, None]  # keys and values of the tokens, and of M
    cache = EncoderDecoderCache(own, encoded)
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in clips]
    tokens = torch.tensor(prefix, device=M.device).expand(len(M), 1, -1)  # (B, K, length), with one beam at first
    scores = M.new_zeros(len(M), 1)  # (B, K)
    for length in range(len(prefix), most):
        new = tokens.flatten(0, 1)[:, own.get_seq_length() :]
        out = model.psi_dec(new, None, M, mask, cache)  # by position, as transformers has renamed the last
        states = out.last_hidden_state[:, -1].view(*scores.shape, -1)  # (B, K, C')
        log_p = output_layer(states).log_softmax(-1)  # (B, K, vocabulary)
        # Take the best 2K continuations: at most K of them end here, so K are left to go on.
        log_p, words = log_p.topk(min(2 * beams, log_p.shape[2]))
        scores, best = (scores[..., None] + log_p).flatten(1).topk(min(2 * beams, log_p[0].numel()))
        rows = torch.arange(len(clips), device=M.device)[:, None]
        parents = best // words.shape[2] + rows * words.shape[1]  # (B, 2K), indices of the B K beams
        words = words.flatten(1)[rows, best]
        words = words if model.vocab is None else model.vocab[words]
        tokens = torch.cat([tokens.flatten(0, 1)[parents], words[..., None]], dim=2)
        for b, k in (words[:, :beams] == eos).nonzero().tolist():
            finished[clips[b]].append((scores[b, k].item() / length, tokens[b, k].tolist()))
        scores, best = scores.masked_fill(words == eos, -torch.inf).topk(min(beams, scores.shape[1]))
        tokens, parents = tokens[rows, best], parents[rows, best]
        alive = [b for b, clip in enumerate(clips) if len(finished[clip]) < beams]  # early stopping
        if len(alive) < len(clips):
            clips, tokens, scores, parents = [clips[b] for b in alive], tokens[alive], scores[alive], parents[alive]
            M, mask = M[alive], mask[alive]
            encoded.batch_select_indices(torch.tensor(alive, dtype=torch.long))
        if not clips:
            break
        own.reorder_cache(parents.flatten())
    for b, clip in enumerate(clips):  # out of room, so </s> is forced
        finished[clip].append((scores[b, 0].item() / most, [*tokens[b, 0].tolist(), eos]))
    return [max(sentences)[1] for sentences in finished]
