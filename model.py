"""The networks of MMSLT: Eqs. (1), (3) and (4). This file imports no sibling, so it can be copied.

    lm = LanguageModel.from_pretrained(Config.lm)
    out = MMSLT(Config(), lm)(frames, lengths)

Start reading at `MMSLT.encode`. The shape comments of all the files use these letters:

    B   clips in a batch            C   width of a visual feature (512)
    T   frames in one clip          C̄   width of a description feature (768)
    N   frames in a batch, ΣT       C'  width of the language model (1024)
    S   side of a frame (224)       T'  steps of a clip after the adapter, ⌈T/4⌉ + 1
    U   tokens in a sentence

The paper calls U "T̄", and uses N for the number of clips in the data set.

Clips differ in length. So a batch holds their frames end to end, as N rows, with a list of each
clip's T. They are padded to one length only at the adapter's end, after the last BatchNorm.
"""

import copy
import math
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
import torchvision
from huggingface_hub import hf_hub_download
from peft import LoraConfig, cast_mixed_precision_params, inject_adapter_in_model
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSeq2SeqLM, PreTrainedModel

LanguageModel = AutoModelForSeq2SeqLM  # the kind that this network is written for


@dataclass(frozen=True)
class NetworkOptions:
    """The defaults are the paper's network. Each field is a flag of both training scripts."""

    lm: str = "facebook/mbart-large-50-many-to-many-mmt"
    """The language model: a Hugging Face ID or a folder."""
    lm_bf16: bool = False
    """Hold its frozen weights in bfloat16, which takes half the memory."""
    backbone: str = "resnet18"
    """ψ_vis: one of torchvision's ResNets, or timm/NAME for any of timm's models."""
    imagenet: bool = True
    """Start ψ_vis from its pre-trained weights."""
    image_size: int = 224
    """S, the side of the crop that ψ_vis sees."""
    fit: Literal["height", "crop", "none"] = "height"
    """For a clip of another shape than the training clips: keep its whole height and crop or pad
    its sides, or crop it at the centre, or leave it."""
    descriptions: bool = True
    """Use descriptions (Table 3)."""
    mapper: bool = True
    """Give the adapter ψ_dm's prediction D̂. Without a mapper it gets the true D (Table 3)."""
    video: bool = True
    """Use the video. Without it there can be no mapper, and only the true D is left (Table 4)."""
    lora: Literal["both", "encoder", "decoder", "none"] = "both"
    """Where LoRA goes (Table C.3)."""
    temporal: Literal["joint", "separate"] = "joint"
    """Convolve V ⊕ D̂ as one, or V and D̂ each on its own (Table C.4)."""


@dataclass(frozen=True)
class Config(NetworkOptions):
    """The options, and what the training data decides. A checkpoint stores all of it."""

    description_width: int = 768
    """C̄, the width of ψ_de's features."""
    frame_rate: float | None = None
    """The training clips' frames a second. data.py brings every clip to this rate."""
    aspect: float | None = None
    """The training clips' width over their height. data.py brings every clip to this shape."""
    feature_width: int | None = None
    """C, if the clips are not pictures but features from elsewhere, such as keypoints."""


class Output(NamedTuple):
    D_hat: Tensor | None  # (N, C̄), or None in the ablations without a mapper
    SE: Tensor  # (B, T', C')
    M: Tensor  # (B, T', C')
    mask: Tensor  # (B, T'), False on padding


class MMSLT(nn.Module):
    """Fig. 4b. `lm` is a pre-trained encoder-decoder, whose halves become ψ_enc and ψ_dec."""

    def __init__(self, config: Config, lm: PreTrainedModel) -> None:
        super().__init__()
        assert config.video or not config.mapper, "ψ_dm needs the video"
        self.config = config
        C_bar = config.description_width
        C_prime = lm.config.hidden_size

        # The paper's network has every part. An ablation leaves some of them None.
        self.psi_vis: VisualEncoder | None = None
        self.psi_dm: nn.Sequential | None = None
        widths = []  # of the adapter's inputs
        if config.video:
            self.psi_vis = VisualEncoder(config)
            C = self.psi_vis.width
            widths.append(C)
        if config.descriptions:
            widths.append(C_bar)
        if config.descriptions and config.mapper:
            self.psi_dm = mlp(C, C_prime, C_bar)
        self.psi_ma = ModalityAdapter(widths, C_prime, joint=config.temporal == "joint")

        # The language model's own weights are frozen. Of ψ_enc and ψ_dec, only LoRA trains.
        self.lm = lm.requires_grad_(False)
        if config.lora in ("both", "encoder"):
            add_lora(self.psi_enc)
        if config.lora in ("both", "decoder"):
            add_lora(self.psi_dec)

        # τ of Eq. (5). It starts at the authors' value, and is learned as a log to stay positive.
        self.log_tau = nn.Parameter(torch.tensor(0.07).log())

    @property
    def psi_enc(self) -> PreTrainedModel:
        return self.lm.get_encoder()

    @property
    def psi_dec(self) -> PreTrainedModel:
        return self.lm.get_decoder()

    def forward(self, *args: Any, **kwargs: Any) -> Output:
        """model(...) runs only `encode`. Stage 2 and translation then call `decode` themselves."""
        return self.encode(*args, **kwargs)

    def encode(self, frames: Tensor, lengths: list[int], D: Tensor | None = None) -> Output:
        """From the video SV to the multimodal feature M.

        frames: uint8 (N, 3, S, S). lengths: each clip's T.
        D: (N, C̄), the true description features, which only an ablation without a mapper reads.
        """
        features = []
        D_hat = None
        if self.psi_vis is not None:
            V = self.psi_vis(frames)  # (N, C), Eq. (1)
            features.append(V)
        if self.psi_dm is not None:
            D_hat = self.psi_dm(V)  # (N, C̄), Eq. (1)
            features.append(D_hat)
        elif self.config.descriptions:  # Table 3, rows 2 and 4
            features.append(D)

        V_and_D = torch.cat(features, dim=1)  # (N, C + C̄), V ⊕ D̂
        SE, mask = self.psi_ma(V_and_D, lengths)  # (B, T', C'), Eq. (3)

        # SE goes in where the embeddings of a sentence's tokens would. mBART scales those by √C',
        # but as in the authors' code, SE is not scaled.
        encoded = self.psi_enc(inputs_embeds=SE, attention_mask=mask)
        M = encoded.last_hidden_state  # (B, T', C'), Eq. (4)
        return Output(D_hat, SE, M, mask)

    def decode(self, M: Tensor, mask: Tensor, SL_in: Tensor, **options: Any) -> Tensor:
        """ψ_dec: after each token of SL_in, (B, U), the logits of the next, (B, U, vocabulary).

        Given `encoder_outputs`, the language model runs only its decoder and its output layer.
        Beam search calls this too, and passes its cache of earlier tokens in `options`.
        """
        out = self.lm(
            encoder_outputs=(M,),
            attention_mask=mask,  # that of M. The decoder makes its own causal mask.
            decoder_input_ids=SL_in,
            **options,
        )
        return out.logits


def mlp(width_in: int, width_hidden: int, width_out: int) -> nn.Sequential:
    """Two layers. This is all of ψ_dm, and the end of ψ_ma."""
    return nn.Sequential(
        nn.Linear(width_in, width_hidden),
        nn.ReLU(),
        nn.Linear(width_hidden, width_out),
    )


def add_lora(transformer: PreTrainedModel) -> None:
    """In place, put two small trainable matrices beside each projection of each attention.

    A frozen projection W x becomes W x + (α/r) · up(down(x)), where `down` has only r outputs.
    `up` starts at zero, so at first nothing changes. r, α and the dropout are the authors'.
    """
    projections = []
    for name, layer in transformer.named_modules():
        if isinstance(layer, nn.Linear) and re.search("attn|attention", name.lower()):
            projections.append(name)  # in mBART: q_proj, k_proj, v_proj and out_proj

    lora = LoraConfig(r=16, lora_alpha=32, lora_dropout=0.1, target_modules=projections)
    inject_adapter_in_model(lora, transformer)
    cast_mixed_precision_params(transformer, transformer.dtype)  # float32 LoRA, even with --lm-bf16


def average(x: Tensor, mask: Tensor) -> Tensor:
    """The tilde of M̃ and L̃: each sequence's mean, without padding. (B, steps, C') -> (B, C')."""
    total = (x.float() * mask.unsqueeze(2)).sum(dim=1)
    real_steps = mask.sum(dim=1, keepdim=True)
    return total / real_steps


def freeze(part: nn.Module | nn.Parameter | None) -> None:
    """Stop updating a part, if the network has it. Gradients still flow through it."""
    if part is not None:
        part.requires_grad_(False)


class VisualEncoder(nn.Module):
    """ψ_vis: an image model, in the paper ResNet18, applied to each frame."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.feature_width is not None:  # not in the paper
            backbone = Backbone(nn.Identity(), config.feature_width)
        elif config.backbone.startswith("timm/"):  # not in the paper
            backbone = timm_backbone(config)
        else:
            backbone = torchvision_backbone(config)
        self.backbone = backbone.network
        self.width = backbone.width

        # For each colour, on the scale of uint8 pixels.
        mean = 255 * torch.tensor(backbone.mean).view(3, 1, 1)
        std = 255 * torch.tensor(backbone.std).view(3, 1, 1)
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("std", std, persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        """uint8 (N, 3, S, S) -> (N, C)"""
        if frames.dim() == 2:  # not in the paper: a data set of features has given V already
            return frames

        pixels = frames.to(self.mean.dtype, copy=True)
        pixels -= self.mean  # in place, because a batch's pixels take a gigabyte
        pixels /= self.std
        return self.backbone(pixels)

    def train(self, mode: bool = True) -> Self:
        """A frozen ψ_vis (Table C.6) stays in eval mode, so its BatchNorm is frozen too."""
        is_trained = any(weight.requires_grad for weight in self.parameters())
        return super().train(mode and is_trained)


class ModalityAdapter(nn.Module):
    """ψ_ma: convolutions over time, and then an MLP. `widths` is [C, C̄].

    Sec. A describes one convolution block, but Table E.2's 13.90M parameters take two.
    """

    def __init__(self, widths: list[int], width_out: int, joint: bool) -> None:
        super().__init__()
        # The paper has one branch, for V ⊕ D̂. Table C.4 gives V and D̂ one each.
        self.widths = [sum(widths)] if joint else widths
        self.branches = nn.ModuleList()
        for width in self.widths:
            first = TemporalBlock(width, width_out)
            second = TemporalBlock(width_out, width_out)
            self.branches.append(nn.Sequential(first, second))
        self.mlp = mlp(len(self.branches) * width_out, width_out, width_out)

    def forward(self, x: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
        """(N, C + C̄) -> SE, (B, T', C'), padded to the longest clip, and its mask, (B, T')."""
        clips = [repeat_edges(clip) for clip in x.split(lengths)]  # each (4⌈T/4⌉ + 16, C + C̄)
        if len(self.branches) == 1:
            blocks = self.branches[0]
            convolved = blocks(clips)  # each (T', C')
        else:  # Table C.4
            convolved = self.convolve_separately(clips)
        SE = self.mlp(pad_sequence(convolved, batch_first=True))

        real_steps = [x.new_ones(len(clip), dtype=torch.bool) for clip in convolved]
        mask = pad_sequence(real_steps, batch_first=True)  # pads with False
        return SE, mask

    def convolve_separately(self, clips: list[Tensor]) -> list[Tensor]:
        """Table C.4: V and D̂ each go through their own branch, and are joined again after it."""
        C = self.widths[0]
        V_clips = self.branches[0]([clip[:, :C] for clip in clips])
        D_clips = self.branches[1]([clip[:, C:] for clip in clips])
        return [torch.cat(pair, dim=1) for pair in zip(V_clips, D_clips, strict=True)]


def repeat_edges(clip: Tensor) -> Tensor:
    """Repeat a clip's first and last steps until it has 4⌈T/4⌉ + 16, as the authors' code does.

    Each block turns t steps into (t - 4) / 2, so a short clip would otherwise vanish.
    With k = ⌈T/4⌉, the steps now go 4k + 16 -> 2k + 6 -> k + 1, which is T'.
    """
    T = len(clip)
    to_multiple_of_4 = 4 * math.ceil(T / 4) - T
    before = clip[:1].repeat(8, 1)
    after = clip[-1:].repeat(8 + to_multiple_of_4, 1)
    return torch.cat([before, clip, after])


class TemporalBlock(nn.Module):
    """Conv1d, BatchNorm, ReLU and max-pooling, over time (Sec. A)."""

    def __init__(self, width_in: int, width_out: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(width_in, width_out, kernel_size=5)
        self.norm = nn.BatchNorm1d(width_out)

    def forward(self, clips: list[Tensor]) -> list[Tensor]:
        """Each clip goes from (t, width_in) to ((t - 4) / 2, width_out)."""
        # Convolution and pooling want time as the last axis, hence each transpose.
        clips = [self.conv(clip.T).T for clip in clips]  # each (t - 4, width_out)
        lengths = [len(clip) for clip in clips]

        # BatchNorm takes its statistics over the steps of all the clips together.
        steps = F.relu(self.norm(torch.cat(clips)))

        return [F.max_pool1d(clip.T, kernel_size=2).T for clip in steps.split(lengths)]


class TextEncoder(nn.Module):
    """ψ_te: a frozen copy of the language model's encoder. Make it before MMSLT adds LoRA."""

    def __init__(self, lm: PreTrainedModel) -> None:
        super().__init__()
        # The table of token embeddings takes a gigabyte, so `memo` tells deepcopy to share it.
        table = lm.get_input_embeddings().weight
        self.encoder = copy.deepcopy(lm.get_encoder(), memo={id(table): table})
        freeze(self.encoder)

    @torch.no_grad()
    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Token ids, (B, U) -> L, (B, U, C')."""
        self.encoder.eval()  # no dropout, even while the other parts train
        return self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state


class Backbone(NamedTuple):
    network: nn.Module  # an image model without its classifier
    width: int  # C
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # how it wants each colour normalised;
    std: tuple[float, ...] = (0.229, 0.224, 0.225)  # the defaults are ImageNet's


def torchvision_backbone(config: Config) -> Backbone:
    resnet = torchvision.models.get_model(config.backbone)
    if config.imagenet:
        resnet.load_state_dict(load_file(imagenet_file(config.backbone)))
    width = resnet.fc.in_features
    resnet.fc = nn.Identity()
    return Backbone(resnet, width)


def imagenet_file(name: str) -> str:
    """torchvision's IMAGENET1K_V1 weights, from the hub that all the other weights come from."""
    return hf_hub_download(f"timm/{name}.tv_in1k", "model.safetensors")


def timm_backbone(config: Config) -> Backbone:
    import timm  # only here, because the paper's network does not need it

    name = config.backbone.removeprefix("timm/")
    S = config.image_size
    options = {}
    if timm.get_pretrained_cfg_value(name, "fixed_input_size"):
        options["img_size"] = S  # a ViT then fits its position embeddings to S
    network = timm.create_model(name, pretrained=config.imagenet, num_classes=0, **options)

    # The width is that of its output for one black frame.
    output = network.eval()(torch.zeros(1, 3, S, S))
    pretrained = network.pretrained_cfg
    return Backbone(network.train(), output.shape[1], pretrained["mean"], pretrained["std"])
