import ast
import copy
import math
import subprocess
import sys

import peft
import pytest
import torch
import torchvision
import transformers as hf
from helpers import ROOT, SHARED, logits_of, needs_shared
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import baseline, synthetic
from finetune import translation_loss
from model import MMSLT, Config, ModalityAdapter, TextEncoder, VisualEncoder, average, freeze
from pretrain import description_loss
from support.language import Origin, load_lm
from support.runs import weights
from support.speed.inference import for_inference


def frames(n, size=32):
    return torch.randint(
        256, (n, 3, size, size), dtype=torch.uint8, generator=torch.Generator().manual_seed(n)
    )


def count(module, trainable=False):
    return sum(
        weight.numel() for weight in module.parameters() if weight.requires_grad or not trainable
    )


def full_size(config):
    with torch.device("meta"):
        lm = hf.MBartForConditionalGeneration(config)
        lm.origin = Origin(0, 0, frozenset(lm.state_dict()))
        return MMSLT(Config(imagenet=False), lm)


def test_table_e2():
    model = full_size(synthetic.mbart_config(**synthetic.MBART_LARGE))
    parts = [model.psi_vis, model.psi_dm, model.psi_ma, model.psi_enc, model.psi_dec.layers]
    assert [count(part) for part in parts] == [
        11_176_512,
        1_312_512,
        13_901_824,
        409_837_568,
        204_705_792,
    ]
    assert [count(part, True) for part in parts] == [
        11_176_512,
        1_312_512,
        13_901_824,
        1_572_864,
        3_145_728,
    ]
    assert count(model) - model.log_tau.numel() == 641_988_928
    assert count(model, True) - model.log_tau.numel() == 31_109_440
    assert sum(x.numel() * x.element_size() for x in weights.to_save(model).values()) < 129e6


@needs_shared
def test_the_released_config_has_the_same_size():
    assert (
        count(full_size(hf.MBartConfig.from_pretrained(SHARED / "data/mbart50"))) == 641_988_928 + 1
    )


def test_model_imports_no_sibling():
    tree = ast.parse((ROOT / "model.py").read_text())
    imported = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    imported |= {
        alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.Import)
        for alias in node.names
    }
    assert not {name.split(".")[0] for name in imported} & {
        "support",
        *(file.stem for file in ROOT.glob("*.py")),
    }


@pytest.mark.parametrize("training", [False, True])
def test_shapes_from_one_frame_up(network, training):
    model, tokenizer = network()
    SL, _ = tokenizer.teacher_forcing(["rain today"])
    for T in [1, 2, 3, 4, 5, 8, 9, 17]:
        out, steps = model.train(training)(frames(T, 64), [T]), math.ceil(T / 4) + 1
        assert out.D_hat.shape == (T, 24)
        assert out.SE.shape == out.M.shape == (1, steps, 128)
        assert out.mask.tolist() == [[True] * steps]
        assert model.decode(out.M, out.mask, SL).shape == (1, 4, model.lm.config.vocab_size)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5))
def test_the_adapter_treats_a_clip_alike_in_any_batch(lengths):
    adapter, x = ModalityAdapter([3, 2], 4, joint=True).eval(), torch.randn(sum(lengths), 5)
    for together, clip in zip(adapter(x, lengths)[0], x.split(lengths), strict=True):
        alone = adapter(clip, [len(clip)])[0][0]
        assert len(alone) == math.ceil(len(clip) / 4) + 1
        torch.testing.assert_close(together[: len(alone)], alone)


def test_padding_reaches_no_statistic():
    adapter, x = ModalityAdapter([3], 4, joint=True), torch.randn(41, 3)
    block = adapter.branches[0][0]
    block.norm.momentum = 1.0
    adapter(x, [1, 40])
    padded = [
        torch.cat([clip[:1].expand(8, 3), clip, clip[-1:].expand(n, 3)])
        for clip, n in [(x[:1], 11), (x[1:], 8)]
    ]
    torch.testing.assert_close(
        block.norm.running_mean, torch.cat([block.conv(clip.T) for clip in padded], 1).mean(1)
    )


@torch.no_grad()
def test_padding_changes_no_loss(network):
    model, tokenizer = network()
    lengths, texts = [2, 19, 7], ["rain in the north today", "snow", "wind today"]
    video, D = frames(28), torch.randn(28, 24)

    def losses(video, lengths, D, texts):
        SL, labels = tokenizer.teacher_forcing(texts)
        out = model(video, lengths)
        total = (
            translation_loss(model.decode(out.M, out.mask, SL), labels, 0.2) * (labels >= 0).sum()
        )
        return average(out.M, out.mask), description_loss(out.D_hat, D, lengths)[None], total[None]

    alone = [
        losses(v, [len(v)], d, [t])
        for v, d, t in zip(video.split(lengths), D.split(lengths), texts, strict=True)
    ]
    M, errors, totals = (torch.cat(column) for column in zip(*alone, strict=True))
    torch.testing.assert_close(
        losses(video, lengths, D, texts),
        (M, errors.mean()[None], totals.sum()[None]),
        atol=1e-4,
        rtol=1e-4,
    )


@torch.no_grad()
def test_repeating_features_equals_repeating_images(network):
    model, video = network()[0], frames(6)
    copied = torch.cat([video[:1].expand(8, -1, -1, -1), video, video[-1:].expand(10, -1, -1, -1)])
    _, M, _ = baseline.encode(model, (copied - model.psi_vis.mean) / model.psi_vis.std, [24])
    torch.testing.assert_close(model(video, [6]).M, M, atol=1e-4, rtol=1e-4)


def test_the_text_encoder_has_no_lora_and_no_dropout(network, inputs):
    _, tokenizer = network()
    lm = load_lm(str(inputs / "lm"))
    psi_te = TextEncoder(lm).train()
    model = MMSLT(Config(video=False, mapper=False), lm)
    for weight in model.psi_enc.layers.parameters():  # LoRA, and what a fork may unfreeze
        torch.nn.init.normal_(weight)

    texts = ["rain in the north", "snow"]
    plain = hf.AutoModelForSeq2SeqLM.from_pretrained(inputs / "lm").eval().model.encoder
    alone = [plain(torch.tensor([tokenizer.encode(text)])).last_hidden_state for text in texts]
    SL, mask = tokenizer.encode_batch(texts)
    L_tilde = average(psi_te(SL, mask), mask)
    torch.testing.assert_close(L_tilde, torch.cat([L.mean(1) for L in alone]))
    assert count(psi_te, trainable=True) == 0


def test_the_papers_network_is_torchvisions_and_pefts_and_needs_no_timm(network):
    model, _ = network()
    assert type(model.psi_vis.backbone) is torchvision.models.ResNet
    assert type(model.psi_enc.layers[0].self_attn.q_proj) is peft.tuners.lora.Linear
    code = "import sys, demo, translate; assert 'timm' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@torch.no_grad()
def test_the_inference_copy_computes_the_same_and_changes_nothing(network):
    model, tokenizer = network()
    model.train()(frames(9), [4, 5])  # BatchNorm statistics that are not the identity
    before, (SL, _) = (
        copy.deepcopy(model.eval().state_dict()),
        tokenizer.teacher_forcing(["rain", "snow today"]),
    )
    fast = for_inference(model)
    assert not any("lora" in name for name, _ in fast.named_modules())
    torch.testing.assert_close(
        *(logits_of(net, SL, frames(19), [2, 17]) for net in (fast, model)), atol=1e-4, rtol=1e-4
    )
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize(
    "changes, uses_video, uses_descriptions, width",
    [
        ({}, True, False, [536]),
        ({"descriptions": False}, True, False, [512]),
        ({"mapper": False}, True, True, [536]),
        ({"mapper": False, "video": False}, False, True, [24]),
        ({"temporal": "separate"}, True, False, [512, 24]),
        ({"backbone": "resnet50"}, True, False, [2072]),
    ],
)
def test_what_each_ablation_feeds_the_adapter(
    network, changes, uses_video, uses_descriptions, width
):
    model, _ = network(**changes)
    video, D = frames(5), torch.randn(5, 24)
    given = (lambda x: {"D": x}) if model.config.descriptions else (lambda x: {})
    M = model(video, [5], **given(D)).M
    assert [branch[0].conv.in_channels for branch in model.psi_ma.branches] == width
    assert torch.equal(M, model(255 - video, [5], **given(D)).M) != uses_video
    assert torch.equal(M, model(video, [5], **given(-D)).M) != uses_descriptions


@pytest.mark.parametrize(
    "lora, adapted",
    [("both", [8, 16]), ("encoder", [8, 0]), ("decoder", [0, 16]), ("none", [0, 0])],
)
def test_lora_goes_where_it_is_told(network, lora, adapted):
    model, _ = network(lora=lora)
    assert [
        count(side, True) // (2 * 16 * 128) for side in (model.psi_enc, model.psi_dec)
    ] == adapted


def test_gradients_flow_through_the_frozen_mapper(network):
    model, _ = network()
    freeze(model.psi_dm)
    model(frames(3), [3]).D_hat.sum().backward()
    assert model.psi_dm[0].weight.grad is None and model.psi_vis.backbone.conv1.weight.grad.any()


def test_the_backbone_starts_from_imagenet():
    first = VisualEncoder(Config()).backbone.conv1.weight[0, 0, 0, :3]
    assert first.tolist() == pytest.approx(
        [-0.010419, -0.006136, -0.001810], abs=1e-5
    )  # torchvision's IMAGENET1K_V1
