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
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from huggingface_hub import hf_hub_download
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint


@dataclass
class Config:
    """The paper's network. An annotated field is also a flag of both stages, and is stored in their checkpoints."""

    lm: Annotated[str, "language model: a Hugging Face ID or a folder"] = "facebook/mbart-large-50-many-to-many-mmt"
    backbone: Annotated[str, "ψ_vis: one of torchvision's ResNets"] = "resnet18"
    imagenet: Annotated[bool, "start ψ_vis from ImageNet's weights"] = True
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


def imagenet_weights(name: str) -> str:
    """The file of torchvision's IMAGENET1K_V1 weights, from the hub that all the other weights come from."""
    return hf_hub_download(f"timm/{name}.tv_in1k", "model.safetensors")


@contextmanager
def fixed_running_statistics(module: nn.Module) -> Iterator[None]:
    """BatchNorm still normalises with the batch's statistics, but its running ones stay as they are.

    Turning track_running_stats off would do that too, but SyncBatchNorm then fails under autocast.
    """
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm)]
    before = [(norm.momentum, norm.num_batches_tracked) for norm in norms]
    for norm in norms:
        norm.momentum, norm.num_batches_tracked = 0.0, copy.deepcopy(norm.num_batches_tracked)
    try:
        yield
    finally:
        for norm, (momentum, count) in zip(norms, before, strict=True):
            norm.momentum, norm.num_batches_tracked = momentum, count


class VisualEncoder(nn.Module):
    """ψ_vis: an ImageNet ResNet without its classifier, applied to each frame."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, imagenet: bool) -> None:
        super().__init__()
        self.backbone = torchvision.models.get_model(name)
        if imagenet:
            self.backbone.load_state_dict(load_file(imagenet_weights(name)))
        self.width = self.backbone.fc.in_features
        self.backbone.fc = nn.Identity()
        self.backbone.to(memory_format=torch.channels_last)
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), persistent=False)
        self.chunk_frames, self.kept_chunks = math.inf, 1  # one chunk, unless a script sets these before training

    def features(self, frames: Tensor, update_statistics: bool = True) -> Tensor:
        """uint8 (N, 3, S, S) -> (N, C)"""
        with nullcontext() if update_statistics else fixed_running_statistics(self):
            return self.backbone((frames.contiguous(memory_format=torch.channels_last) - self.mean) / self.std)

    def forward(self, frames: Tensor) -> Tensor:
        """`features`, in n chunks, because the activations of 16 clips take 40 GB.

        Chunk i is every n-th frame from i, so its BatchNorm sees all the clips. Only the last `kept_chunks`
        hold their activations; the backward pass computes the others again.
        """
        counts = [len(frames)]
        if self.training and dist.is_initialized():  # SyncBatchNorm needs as many chunks on every rank, none empty
            counts *= dist.get_world_size()
            dist.all_gather_object(counts, len(frames))
        n = max(1, min(math.ceil(max(counts) / self.chunk_frames), min(counts)))
        V = torch.empty(len(frames), self.width, device=frames.device)
        for i in range(n):
            if i < n - self.kept_chunks:
                V[i::n] = checkpoint(self.features, frames[i::n], update_statistics=False, use_reentrant=False)
            else:
                V[i::n] = self.features(frames[i::n], update_statistics=i == n - 1)  # once a step
        return V


class TemporalBlock(nn.Module):
    """Conv1d, BatchNorm, ReLU and max-pooling (Sec. A) on a list of clips: each (width, t) -> (C', (t - 4) / 2)."""

    def __init__(self, width_in: int, width_out: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(width_in, width_out, kernel_size=5)
        self.norm = nn.BatchNorm1d(width_out)

    def forward(self, clips: list[Tensor]) -> list[Tensor]:
        clips = [self.conv(clip) for clip in clips]
        steps = self.norm(torch.cat(clips, dim=1).T).T.relu()  # one set of statistics for the whole batch
        return [F.max_pool1d(clip, 2) for clip in steps.split([clip.shape[1] for clip in clips], dim=1)]


def repeat_edges(clip: Tensor) -> Tensor:
    """(T, width) -> (width, 4⌈T/4⌉ + 16). The two blocks use up these copies and leave T' steps, for any T ≥ 1."""
    T = len(clip)
    return F.pad(clip.T, (8, 8 + 4 * math.ceil(T / 4) - T), mode="replicate")


class ModalityAdapter(nn.Module):
    """ψ_ma: convolutions over time, then an MLP. Table E.2's 13.90M parameters take two blocks; Sec. A names one."""

    def __init__(self, widths: list[int], width_out: int, joint: bool) -> None:
        super().__init__()
        self.widths = [sum(widths)] if joint else widths  # the paper has one branch, for V ⊕ D̂
        self.branches = nn.ModuleList(
            nn.Sequential(TemporalBlock(width, width_out), TemporalBlock(width_out, width_out)) for width in self.widths
        )
        self.mlp = mlp(len(self.widths) * width_out, width_out, width_out)

    def forward(self, x: Tensor, lengths: list[int]) -> Tensor:
        """(N, C + C̄) -> (B, T', C'), padded to the longest clip"""
        outputs = []
        for branch, part in zip(self.branches, x.split(self.widths, dim=1), strict=True):
            clips = branch([repeat_edges(clip) for clip in part.split(lengths)])
            outputs.append(pad_sequence([clip.T for clip in clips], batch_first=True))
        return self.mlp(torch.cat(outputs, dim=2))


class TextEncoder:
    """ψ_te: the language model's encoder as it was pre-trained, so ψ_enc before training and without LoRA."""

    def __init__(self, psi_enc: nn.Module) -> None:
        frozen = {id(weight): weight for weight in psi_enc.parameters() if not weight.requires_grad}
        self.encoder = copy.deepcopy(psi_enc, memo=frozen).eval()  # the memo shares what is frozen, to save memory
        for layer in self.encoder.modules():
            if isinstance(layer, LoraLayer):
                layer.enable_adapters(False)
        self.known: dict[tuple[int, ...], Tensor] = {}

    @torch.no_grad()
    def __call__(self, sentences: Sequence[tuple[int, ...]]) -> Tensor:
        """Token ids -> L̃, (B, C'). Frozen and without dropout, so each sentence is encoded once, on its own."""
        for ids in sentences:
            if ids not in self.known:
                tokens = torch.tensor([ids], device=next(self.encoder.parameters()).device)
                self.known[ids] = self.encoder(input_ids=tokens).last_hidden_state[0].float().mean(0)
        return torch.stack([self.known[ids] for ids in sentences])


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
        self.psi_vis = VisualEncoder(config.backbone, config.imagenet) if config.video else None
        C = self.psi_vis.width if self.psi_vis else 0
        self.psi_dm = mlp(C, C_prime, C_bar) if config.descriptions and config.mapper else None
        widths = [C] * config.video + [C_bar] * config.descriptions
        self.psi_ma = ModalityAdapter(widths, C_prime, joint=config.temporal == "joint")

        self.lm = lm.requires_grad_(False)
        from_hub = {id(x) for x in lm.state_dict(keep_vars=True).values()}
        if config.lora != "none":
            sides = "encoder|decoder" if config.lora == "both" else config.lora
            attention = rf"model\.({sides})\..*\.(q|k|v|out)_proj"
            inject_adapter_in_model(LoraConfig(r=16, lora_alpha=32, lora_dropout=0.1, target_modules=attention), lm)
        # The names that a checkpoint can leave out for as long as nothing trains them.
        self.pretrained = {name for name, x in self.state_dict(keep_vars=True).items() if id(x) in from_hub}

        self.log_tau = nn.Parameter(torch.tensor(0.07).log())  # τ of Eq. (5)
        self.register_buffer("vocab", None)

    @property
    def psi_enc(self) -> Any:
        return self.lm.model.encoder

    @property
    def psi_dec(self) -> Any:
        return self.lm.model.decoder

    def forward(self, frames: Tensor, lengths: list[int], D: Tensor | None = None, SL: Tensor | None = None) -> Output:
        """frames: uint8 (N, 3, S, S). lengths: each clip's T. D: (N, C̄), used only where there is no mapper.

        SL: (B, U), the sentences from their start token on. With it, ψ_dec predicts each next token.
        """
        V = self.psi_vis(frames) if self.psi_vis else None  # (N, C), Eq. (1)
        out = self.encode(V, lengths, D)
        if SL is None:
            return out
        states = self.psi_dec(SL, encoder_hidden_states=out.M, encoder_attention_mask=out.mask, use_cache=False)
        return out._replace(logits=F.linear(states.last_hidden_state, *self.output_layer()))

    def encode(self, V: Tensor | None, lengths: list[int], D: Tensor | None = None) -> Output:
        # fmt: off
        D_hat = self.psi_dm(V) if self.psi_dm else D                               # (N, C̄)       Eq. (1)
        both = torch.cat([x for x in (V, D_hat) if x is not None], dim=1)          # (N, C + C̄)   V ⊕ D̂
        SE = self.psi_ma(both, lengths)                                            # (B, T', C')  Eq. (3)
        steps = torch.tensor([math.ceil(T / 4) + 1 for T in lengths])              # (B,)         each clip's T'
        mask = (torch.arange(SE.shape[1]) < steps[:, None]).to(SE.device, non_blocking=True)
        M = self.psi_enc(inputs_embeds=SE, attention_mask=mask).last_hidden_state  # (B, T', C')  Eq. (4)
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
    for part in parts:
        if part is not None:
            part.requires_grad_(False)
