"""Translating quickly: a rearranged copy of the trained network, and Sec. A's beam search on it.

The search is token for token that of transformers' `generate` with early stopping and length penalty 1. It is faster
because a clip's beams share the encoder's keys and values, and a finished clip leaves the batch.
In the shapes, B counts the clips still searched, K the beams and H the attention heads.
"""

import copy
from itertools import chain, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from model import MMSLT

ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """F.linear. On an x86 CPU it goes to oneDNN, which is twice as fast for the few rows of a decoding step."""
    if ONEDNN and x.device.type == "cpu":
        return F.linear(x.to_mkldnn(), weight, bias).to_dense()
    return F.linear(x, weight, bias)


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


@torch.no_grad()
def for_inference(model: MMSLT) -> MMSLT:
    """A copy in eval mode with LoRA merged and BatchNorm folded. It shares the other weights, and changes none."""
    shared: dict[int, Any] = {id(x): x for x in chain(model.parameters(), model.buffers())}
    fast = copy.deepcopy(model, shared).eval()
    layer: Any
    for module in [*fast.psi_enc.modules(), *fast.psi_dec.modules()]:
        for name, layer in list(module.named_children()):
            if isinstance(layer, LoraLayer):
                base: Any = layer.get_base_layer()
                setattr(module, name, Linear(layer.get_delta_weight("default").add_(base.weight), base.bias))
            elif isinstance(layer, nn.Linear) and layer.bias is not None and not isinstance(module, LoraLayer):
                setattr(module, name, Linear(layer.weight, layer.bias))
    for module in list(fast.psi_vis.modules()) if fast.psi_vis else []:
        if isinstance(module, ResNet | BasicBlock | Bottleneck | nn.Sequential):  # these call their children in order
            for (name, layer), (next_name, norm) in pairwise(list(module.named_children())):
                if isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm):
                    setattr(module, name, fuse_conv_bn_eval(layer, norm))
                    setattr(module, next_name, nn.Identity())
    return fast


class Decoder:
    """ψ_dec, one token at a time, with the keys and values of the tokens so far."""

    def __init__(self, model: MMSLT, M: Tensor, mask: Tensor) -> None:
        self.net, self.output_layer = model.psi_dec, model.output_layer()
        self.heads = model.lm.config.decoder_attention_heads
        self.norm_first = model.lm.config.model_type != "bart"
        table = self.net.embed_positions  # learned, or M2M-100's sinusoids; both start at row 2
        self.positions = iter((table.weight if hasattr(table, "weight") else table.weights)[2:])
        self.mask = mask[:, None, None]
        self.encoded = [self.keys_values(layer.encoder_attn, M) for layer in self.net.layers]  # (2, B, H, T', C'/H)
        self.past: list[Tensor | None] = [None] * len(self.encoded)  # (2, B K, H, tokens, C'/H)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def keys_values(self, attention: Any, x: Tensor) -> Tensor:
        return torch.stack([self.split_heads(attention.k_proj(x)), self.split_heads(attention.v_proj(x))])

    def attend(self, attention: Any, x: Tensor, keys_values: Tensor, mask: Tensor | None = None) -> Tensor:
        x = F.scaled_dot_product_attention(self.split_heads(attention.q_proj(x)), keys_values[0], keys_values[1], mask)
        return attention.out_proj(x.transpose(1, 2).flatten(2))

    def self_attention(self, i: int, layer: Any, x: Tensor) -> Tensor:
        each = x.flatten(0, 1)[:, None]  # every beam has its own past
        new, past = self.keys_values(layer.self_attn, each), self.past[i]
        self.past[i] = new = new if past is None else torch.cat([past, new], dim=3)
        return self.attend(layer.self_attn, each, new).view_as(x)

    def cross_attention(self, i: int, layer: Any, x: Tensor) -> Tensor:
        return self.attend(layer.encoder_attn, x, self.encoded[i], self.mask)  # a clip's beams are its K queries

    def feed_forward(self, i: int, layer: Any, x: Tensor) -> Tensor:
        return layer.fc2(layer.activation_fn(layer.fc1(x)))

    def step(self, tokens: Tensor) -> Tensor:
        """The newest token of each beam, (B, K) -> the decoder's state, (B, K, C')."""
        x = self.net.embed_tokens(tokens) + next(self.positions)
        if hasattr(self.net, "layernorm_embedding"):
            x = self.net.layernorm_embedding(x)
        for i, layer in enumerate(self.net.layers):
            for block, norm in [
                (self.self_attention, layer.self_attn_layer_norm),
                (self.cross_attention, layer.encoder_attn_layer_norm),
                (self.feed_forward, layer.final_layer_norm),
            ]:
                x = x + block(i, layer, norm(x)) if self.norm_first else norm(x + block(i, layer, x))
        return self.net.layer_norm(x) if self.norm_first else x

    def keep(self, clips: list[int], beams: Tensor) -> None:
        """Go on with these clips, and these rows of the B K beams."""
        if len(clips) < len(self.mask):
            self.mask, self.encoded = self.mask[clips], [x[:, clips] for x in self.encoded]
        for i, past in enumerate(self.past):
            self.past[i] = None if past is None else past.index_select(1, beams)


def beam_search(
    model: MMSLT, M: Tensor, mask: Tensor, prefix: list[int], eos: int, beams: int, max_new_tokens: int
) -> list[list[int]]:
    """Each clip's best token ids, from the prefix to </s>. A sentence's score is its mean log-probability."""
    decoder = Decoder(model, M, mask)
    clips = list(range(len(M)))
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in clips]
    tokens = torch.tensor(prefix, device=M.device).expand(len(M), 1, -1)  # (B, K, length), with one beam at first
    scores = M.new_zeros(len(M), 1)  # (B, K)
    for forced in tokens.unbind(2)[:-1]:
        decoder.step(forced)

    for length in range(len(prefix), max_new_tokens):
        log_p = linear(decoder.step(tokens[..., -1]), *decoder.output_layer).log_softmax(-1)  # (B, K, vocabulary)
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
        if not clips:
            break
        decoder.keep(alive, parents.flatten())

    for b, clip in enumerate(clips):  # out of room, so </s> is forced
        finished[clip].append((scores[b, 0].item() / max_new_tokens, [*tokens[b, 0].tolist(), eos]))
    return [max(sentences)[1] for sentences in finished]
