"""The networks of MMSLT: Eqs. (1), (3) and (4). This file imports no sibling, so it can be copied out alone.

    lm = AutoModelForSeq2SeqLM.from_pretrained(Config.lm)
    out = MMSLT(Config(), lm)(frames, lengths)

Start reading at `MMSLT.encode`. The letters in the shape comments are the paper's, but for S, N and U (its T̄):

    B   clips in a batch           S   side of a frame (224)     C   width of a visual feature (512)
    T   frames in one clip         U   tokens in a sentence      C̄   width of a description feature (768)
    N   frames in a batch, ΣT      T'  ⌈T/4⌉ + 1                 C'  width of the language model (1024)

The clips of a batch lie end to end, (N, ...), until the adapter is done, so no statistic sees padding.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple
import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj", "q", "k", "v", "o")  # of an attention, in mBART and in T5


@dataclass
class Config:
    """The paper's network. An annotated field is also a flag of both stages, and is stored in their checkpoints."""

    lm: Annotated[str, "language model: a Hugging Face ID or a folder"] = "facebook/mbart-large-50-many-to-many-mmt"
    backbone: Annotated[str, "ψ_vis: one of torchvision's ResNets, or timm/NAME for any of timm's models"] = "resnet18"
    imagenet: Annotated[bool, "start ψ_vis from its pre-trained weights"] = True
    image_size: Annotated[int, "S, the side of the crop that ψ_vis sees", ">= 32"] = 224
    descriptions: Annotated[bool, "use descriptions (Table 3)"] = True
    mapper: Annotated[bool, "put ψ_dm's prediction D̂ in the place of the true D (Table 3)"] = True
    video: Annotated[bool, "use the video, which ψ_dm needs too (Table 4)"] = True
    lora: Annotated[Literal["both", "encoder", "decoder", "none"], "where LoRA goes (Table C.3)"] = "both"
    temporal: Annotated[Literal["joint", "separate"], "one convolution for V ⊕ D̂, or one each (Table C.4)"] = "joint"
    description_width: int = 768  # C̄, which the description encoder decides
    frame_rate: float | None = None  # of the training clips, and so of whatever the network is shown
    aspect: float | None = None  # likewise their width over their height


def mlp(width_in: int, width_hidden: int, width_out: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width_in, width_hidden), nn.ReLU(), nn.Linear(width_hidden, width_out))


def average(x: Tensor, mask: Tensor) -> Tensor:
    """Average pooling over the real steps of each sequence, the tilde of M̃ and L̃: (B, steps, C') -> (B, C')."""
    return (x.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def create_backbone(config: Config) -> tuple[Any, int]:
    """An image model without its classifier, and its width C. timm's tag tv_in1k has torchvision's IMAGENET1K_V1."""
    name, S = config.backbone.removeprefix("timm/"), config.image_size
    options: dict[str, Any] = {}
    if name == config.backbone:
        name, options = f"{name}.tv_in1k", {"zero_init_last": False}
    if timm.get_pretrained_cfg_value(name, "fixed_input_size"):  # a ViT fits its position embeddings to S
        options = {"img_size": S}
    backbone = timm.create_model(name, pretrained=config.imagenet, num_classes=0, **options)
    width = backbone.eval()(torch.zeros(1, 3, S, S)).shape[1]
    return backbone.train().to(memory_format=torch.channels_last), width


def keep_convolutions(context: Any, operator: Any, *args: Any, **options: Any) -> bool:
    """Keep a convolution's output, unless its input is RGB (large and cheap) or it has a bias (ReLU may overwrite)."""
    return operator is torch.ops.aten.convolution.default and args[0].shape[1] > 3 and args[2] is None


class VisualEncoder(nn.Module):
    """ψ_vis: an image model, in the paper ResNet18, applied to each frame."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.backbone, self.width = create_backbone(config)
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(self.backbone.pretrained_cfg[name]).view(3, 1, 1), False)
        self.plan: Callable[[int], list[str]] = lambda N: ["all"]  # one chunk, unless support/memory.py plans more

    def features(self, frames: Tensor, update_statistics: bool = True) -> Tensor:
        """uint8 (N, 3, S, S) -> (N, C). To leave its running statistics as they are, BatchNorm is given copies."""
        copies = {} if update_statistics else {name: x.clone() for name, x in self.backbone.named_buffers()}
        pixels = (frames.contiguous(memory_format=torch.channels_last) - self.mean) / self.std
        return torch.func.functional_call(self.backbone, copies, pixels)

    def forward(self, frames: Tensor) -> Tensor:
        """`features`, in n chunks if need be, because the activations of 16 clips take 37 GB in float32.

        Chunk i is every n-th frame from i, so its BatchNorm sees all the clips. The plan says which activations
        each chunk keeps: "all", "convolutions" or "none". The backward pass computes the others again.
        """
        V, n = torch.empty(len(frames), self.width, device=frames.device), len(plan := self.plan(len(frames)))
        lean = partial(create_selective_checkpoint_contexts, keep_convolutions)
        for i, keeps in enumerate(plan):
            torch.clear_autocast_cache()  # so each chunk casts the weights itself, as it will if it is computed again
            if keeps == "all":
                V[i::n] = self.features(frames[i::n], update_statistics=i == n - 1)  # once a step
            else:
                context = lean if keeps == "convolutions" else noop_context_fn
                V[i::n] = checkpoint(self.features, frames[i::n], False, use_reentrant=False, context_fn=context)
        return V


def take(x: Tensor, lengths: list[int], steps: Sequence[Sequence[int]]) -> Tensor:
    """These steps of each clip in x, (ΣT, width), in one gather. A step outside its clip repeats the nearest edge."""
    starts = np.cumsum([0, *lengths[:-1]])
    rows = [start + np.clip(t, 0, T - 1) for start, T, t in zip(starts, lengths, steps, strict=True)]
    return x.index_select(0, torch.from_numpy(np.concatenate(rows)).to(x.device, non_blocking=True))


class TemporalBlock(nn.Module):
    """Conv1d, BatchNorm, ReLU and max-pooling (Sec. A), on clips that lie end to end."""

    def __init__(self, width_in: int, width_out: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(width_in, width_out, kernel_size=5)
        self.norm = nn.BatchNorm1d(width_out)

    def forward(self, x: Tensor, lengths: list[int]) -> tuple[Tensor, list[int]]:
        """Each clip goes from (t, width) to ((t - 4) / 2, C'). t is even, so no pair is pooled across two clips."""
        x = take(self.conv(x.T).T, lengths, [range(t - 4) for t in lengths])  # without the windows that span two clips
        return F.max_pool1d(self.norm(x).relu().T, 2).T, [(t - 4) // 2 for t in lengths]


class ModalityAdapter(nn.Module):
    """ψ_ma: convolutions over time, then an MLP. Table E.2's 13.90M parameters take two blocks; Sec. A names one."""

    def __init__(self, widths: list[int], width_out: int, joint: bool) -> None:
        super().__init__()
        self.widths = [sum(widths)] if joint else widths  # the paper has one branch, for V ⊕ D̂
        blocks = ([TemporalBlock(width, width_out), TemporalBlock(width_out, width_out)] for width in self.widths)
        self.branches: Any = nn.ModuleList(map(nn.ModuleList, blocks))
        self.mlp = mlp(len(self.widths) * width_out, width_out, width_out)

    def forward(self, x: Tensor, lengths: list[int]) -> Tensor:
        """(N, C + C̄) -> (B, T', C'), padded to the longest clip"""
        # Copies of its edges bring a clip to 4⌈T/4⌉ + 16 steps, of which the two blocks leave T', for any T ≥ 1.
        steps = [range(-8, 4 * math.ceil(T / 4) + 8) for T in lengths]
        x, lengths, outputs = take(x, lengths, steps), [len(each) for each in steps], []
        for (first, second), part in zip(self.branches, x.split(self.widths, dim=1), strict=True):
            y, T_prime = second(*first(part, lengths))  # (ΣT', C'), and each clip's T'
            padded = take(y, T_prime, [range(max(T_prime))] * len(T_prime))  # a short clip repeats its last step
            outputs.append(padded.unflatten(0, (len(T_prime), -1)))  # (B, T', C')
        return self.mlp(torch.cat(outputs, dim=2))


class LoRA(nn.Module):
    """A frozen layer W, adapted: W x + (α/r) B A x. B starts at zero. A and B have the names that peft gives them."""

    def __init__(self, W: nn.Linear, r: int = 16, alpha: float = 32, dropout: float = 0.1) -> None:
        super().__init__()
        self.base_layer, self.scale, self.dropout = W, alpha / r, dropout
        self.lora_A: Any = nn.ModuleDict({"default": nn.Linear(W.in_features, r, bias=False)})
        self.lora_B: Any = nn.ModuleDict({"default": nn.Linear(r, W.out_features, bias=False)})
        nn.init.zeros_(*self.lora_B.parameters())

    def forward(self, x: Tensor) -> Tensor:
        """(..., width in) -> (..., width out). Dropout applies to A's input alone."""
        rows, A, B = x.flatten(0, -2), self.lora_A.default, self.lora_B.default
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):  # to cast A and B costs more than it saves
            update = B(A(F.dropout(rows.float(), self.dropout, self.training)))
        return self.base_layer(rows).add_(update, alpha=self.scale).unflatten(0, x.shape[:-1])


@torch.no_grad()
def psi_te(psi_enc: nn.Module, sentences: Sequence[Sequence[int]]) -> Tensor:
    """ψ_te, which is ψ_enc without LoRA or dropout: token ids -> L̃, (sentences, C')."""
    weights, L_tilde = list(psi_enc.parameters()), []
    encoder = copy.deepcopy(psi_enc, memo={id(weight): weight for weight in weights}).eval()  # it shares the weights
    for layer in (layer for layer in encoder.modules() if isinstance(layer, LoRA)):
        layer.scale = 0
    for i in range(0, len(sentences), 64):
        ids = pad_sequence([torch.tensor(ids) for ids in sentences[i : i + 64]], True, -1).to(weights[0].device)
        L_tilde.append(average(encoder(ids.clamp(min=0), attention_mask=ids >= 0).last_hidden_state, ids >= 0))
    return torch.cat(L_tilde)


def attention_bias(allowed: Tensor, like: Tensor) -> Tensor:
    """(B, queries, keys) -> (B, 1, queries, keys), 0 or -∞. transformers would wait for the GPU to inspect a mask."""
    return like.new_zeros(allowed.shape).masked_fill(~allowed, -math.inf)[:, None]


class Output(NamedTuple):
    D_hat: Tensor | None  # (N, C̄), Eq. (1)
    SE: Tensor  # (B, T', C'), Eq. (3)
    M: Tensor  # (B, T', C'), Eq. (4)
    mask: Tensor  # (B, T'), False on padding
    logits: Tensor | None  # (B, U, vocabulary), for Eq. (7)


class MMSLT(nn.Module):
    """Fig. 4b. `lm` is a pre-trained encoder-decoder, which becomes ψ_enc and ψ_dec."""

    vocab: Tensor | None  # the token ids that ψ_dec may write, sorted; None for all

    def __init__(self, config: Config, lm: Any) -> None:
        super().__init__()
        self.config = config
        C_bar, C_prime = config.description_width, lm.config.d_model
        self.psi_vis = VisualEncoder(config) if config.video else None
        C = self.psi_vis.width if self.psi_vis else 0
        self.psi_dm = mlp(C, C_prime, C_bar) if config.descriptions and config.mapper else None
        widths = ([C] if config.video else []) + ([C_bar] if config.descriptions else [])
        self.psi_ma = ModalityAdapter(widths, C_prime, joint=config.temporal == "joint")

        self.lm = lm.requires_grad_(False)
        from_hub = {id(x) for x in lm.state_dict(keep_vars=True).values()}
        for name, side in {"encoder": self.psi_enc, "decoder": self.psi_dec}.items():
            for module in list(side.modules()) if config.lora in ("both", name) else []:
                for projection in filter(partial(hasattr, module), PROJECTIONS):
                    setattr(module, projection, LoRA(getattr(module, projection)))
        # The names that a checkpoint can leave out for as long as nothing trains them.
        self.pretrained = {name for name, x in self.state_dict(keep_vars=True).items() if id(x) in from_hub}
        self.log_tau = nn.Parameter(torch.tensor(0.07).log())  # τ of Eq. (5)
        self.register_buffer("vocab", None)

    @property
    def psi_enc(self) -> Any:
        return self.lm.get_encoder()

    @property
    def psi_dec(self) -> Any:
        return self.lm.get_decoder()

    def forward(self, frames: Tensor, lengths: list[int], SL: Tensor | None = None, **streams: Tensor) -> Output:
        """frames: uint8 (N, 3, S, S). lengths: each clip's T. streams: what else `encode` takes, each (N, ...).

        SL: (B, U), the sentences from their start token on. With it, ψ_dec predicts each next token.
        """
        V = self.psi_vis(frames) if self.psi_vis else None  # (N, C), Eq. (1)
        out = self.encode(lengths, V, **streams)
        if SL is None:
            return out
        earlier = SL.new_ones(1, SL.shape[1], SL.shape[1], dtype=torch.bool).tril()  # a token sees none after it
        own, cross = attention_bias(earlier, out.SE), attention_bias(out.mask[:, None], out.SE)
        states = self.psi_dec(SL, own, out.M, cross, use_cache=False).last_hidden_state  # (B, U, C')
        if getattr(self.lm.config, "scale_decoder_outputs", False):  # as T5 does
            states = states / math.sqrt(states.shape[2])
        return out._replace(logits=F.linear(states, *self.output_layer()))

    def encode(self, lengths: list[int], V: Tensor | None = None, D: Tensor | None = None) -> Output:
        """The true descriptions D, (N, C̄), are used only where there is no mapper."""
        # fmt: off
        D_hat = self.psi_dm(V) if self.psi_dm else D                                # (N, C̄)       Eq. (1)
        both = torch.cat([x for x in (V, D_hat) if x is not None], dim=1)           # (N, C + C̄)   V ⊕ D̂
        SE = self.psi_ma(both, lengths)                                             # (B, T', C')  Eq. (3)
        steps = torch.tensor([math.ceil(T / 4) + 1 for T in lengths])               # (B,)         each clip's T'
        mask = (torch.arange(SE.shape[1]) < steps[:, None]).to(SE.device, non_blocking=True)
        bias = attention_bias(mask[:, None], SE)                                    # no step attends to padding
        M = self.psi_enc(inputs_embeds=SE, attention_mask=bias).last_hidden_state   # (B, T', C')  Eq. (4)
        # fmt: on
        return Output(D_hat, SE, M, mask, None)

    def output_layer(self) -> tuple[Tensor, Tensor]:
        """The frozen weight and bias that turn ψ_dec's states into logits."""
        weight = self.lm.lm_head.weight
        bias = getattr(self.lm, "final_logits_bias", weight.new_zeros(len(weight))).flatten()  # M2M-100 has none
        return (weight, bias) if self.vocab is None else (weight[self.vocab], bias[self.vocab])

    def train(self, mode: bool = True) -> "MMSLT":
        super().train(mode)
        if self.psi_vis and not next(self.psi_vis.parameters()).requires_grad:
            self.psi_vis.eval()  # a frozen ψ_vis keeps its BatchNorm statistics too
        return self


def freeze(*parts: nn.Module | nn.Parameter | None) -> None:
    """Stop updating these parts. Gradients still flow through them. A part that an ablation removed is None."""
    for part in (part for part in parts if part is not None):
        part.requires_grad_(False)
