"""--init-from takes a part only if it is the same part, and what feeds it is the same."""

import json
import re
import shutil

import pytest
import torch
from helpers import (
    call,
    describe_flags,
    finetune_flags,
    pretrain_flags,
    refusal,
    resnet_flags,
    saved,
)
from test_week import SMALL
from transformers import AutoModelForSeq2SeqLM

import describe
import evaluate
import finetune
import pretrain
from support import standin
from support.language import load_lm
from support.runs import authors, weights
from support.runs.parts import part_of
from support.runs.state import announce


class Started(Exception):
    pass


@pytest.fixture
def start(monkeypatch, capsys):
    """Runs a script up to its first step. Gives its model, and the three lists that it printed."""

    def stop(args, model, data, parent, **parts):
        announce(args, parent, step=0, steps=1)
        raise Started(model)

    def start(script, *flags):
        with monkeypatch.context() as patch, pytest.raises(Started) as started:
            patch.setattr(script, "open_state", stop)
            call(script, *flags)
        line = r"Took (.*) from .*\. New: (.*)\. Unused: (.*)\."
        lists = re.search(line, capsys.readouterr().err).groups()
        return started.value.args[0], [set(x.split(", ")) - {"nothing"} for x in lists]

    return start


def parts_equal_to(model, tensors):
    """The parts of the model all of whose saved tensors are among these."""
    ours = weights.to_save(model)
    same = {name for name in ours if name in tensors and torch.equal(ours[name], tensors[name])}
    return {part_of(name) for name in same} - {part_of(name) for name in ours.keys() - same}


@pytest.mark.parametrize(
    "flags, new, unused",
    [
        ("", "", ""),
        ("--image-size 48", "", ""),
        ("--backbone resnet34", "psi_vis psi_dm psi_ma", "psi_vis psi_dm psi_ma"),
        ("--backbone timm/resnet18", "psi_vis psi_dm psi_ma", "psi_vis psi_dm psi_ma"),
        ("--lora encoder", "", "psi_dec"),
        ("--lora none", "", "psi_enc psi_dec"),
        ("--temporal separate", "psi_ma", "psi_ma"),
        ("--no-mapper", "psi_ma", "psi_dm psi_ma"),
        ("--no-descriptions", "psi_ma", "psi_dm psi_ma"),
        ("--no-mapper --no-video", "psi_ma", "psi_dm psi_ma psi_vis"),
    ],
)
def test_the_line_says_what_was_done(inputs, trained_resnet, out, start, flags, new, unused):
    source = saved(trained_resnet, "finetune")
    flags = [*resnet_flags(inputs, out), "--init-from", source.path, *flags.split()]
    model, [took, *others] = start(pretrain, *flags)
    assert others == [set(new.split()), set(unused.split())]
    assert took == parts_equal_to(model, source.tensors)
    assert took.union(*others) == {part_of(name) for name in source.tensors}


def test_resnet34_is_not_cut_down_to_resnet18(inputs, out, start):
    call(pretrain, *pretrain_flags(inputs, out), "--backbone", "resnet34")
    source = saved(out, "pretrain")
    flags = [*pretrain_flags(inputs, out / "new"), "--init-from", source.path]
    flags += ["--backbone", "resnet18"]
    model, [_, new, _] = start(pretrain, *flags, "--descriptions-from", out)
    assert new == {"psi_vis", "psi_dm", "psi_ma"}
    assert not torch.equal(
        model.psi_vis.backbone.conv1.weight, source.tensors["psi_vis.backbone.conv1.weight"]
    )
    # Its width is the same, but the old mapper would be fed other features, and stay frozen.
    assert "only pretrain.py trains one" in refusal(finetune, *flags)


def test_another_language_model_gets_new_lora(inputs, trained, out, start):
    call(standin, "--data", inputs / "data", "--lang", "en", "--out", out, "--steps", 1)
    source = saved(trained, "finetune")
    flags = [*pretrain_flags(inputs, out), "--init-from", source.path, "--lm", out / "lm"]
    model, [took, new, _] = start(pretrain, *flags)
    assert new == {"psi_enc", "psi_dec"} and took == parts_equal_to(model, source.tensors)


@pytest.mark.parametrize("is_their_lm", [True, False])
def test_the_authors_frozen_layers_go_over_no_other_model(inputs, network, out, start, is_their_lm):
    theirs, _ = network(description_width=768)
    state = {}
    for name, tensor in theirs.state_dict().items():
        for their_prefix, our_prefix in authors.PREFIXES.items():
            if name.startswith(our_prefix):
                state[their_prefix + name.removeprefix(our_prefix)] = tensor
    torch.save({"model": state}, out / "best_checkpoint.pth")
    call(standin, "--data", inputs / "data", "--lang", "en", "--out", out, "--steps", 1)

    lm = (inputs if is_their_lm else out) / "lm"
    flags = [*resnet_flags(inputs, out), "--init-from", out / "best_checkpoint.pth", "--lm", lm]
    model, [took, new, unused] = start(finetune, *flags)
    assert new == ({"log_tau"} if is_their_lm else {"log_tau", "psi_enc", "psi_dec"})
    assert took == parts_equal_to(model, theirs.state_dict()) - {"log_tau"}
    assert unused == new - {"log_tau"}
    own = weights.hub_tensors(network(lm=str(lm))[0])
    assert all(torch.equal(x, own[name]) for name, x in weights.hub_tensors(model).items())

    if is_their_lm:  # nothing is known of the clips that their weights have seen
        call(finetune, *flags, "--max-new-tokens", 4)
        call(evaluate, "--out", out, "--max-new-tokens", 4)
        assert json.loads((out / "eval/test.json").read_text())["seen"] is None


def test_features_of_another_encoder_are_other_features(inputs, trained, out, start):
    other = out / "other"
    call(describe, *describe_flags(inputs, other), "--texts-from", out, "--pooling", "mean")
    flags = [*pretrain_flags(inputs, other), "--init-from", trained / "finetune/best.safetensors"]
    _, [_, new, _] = start(pretrain, *flags)
    assert new == {"psi_dm", "psi_ma"}

    # A network without a mapper reads them, and they have the same width.
    call(pretrain, *pretrain_flags(inputs, out), *SMALL)
    cause = f"features of {inputs / 'bert'}, cls, and these are of {inputs / 'bert'}, mean"
    assert cause in refusal(finetune, *finetune_flags(out), "--descriptions-from", other)
    call(finetune, *finetune_flags(out))
    assert cause in refusal(evaluate, "--out", out, "--descriptions-from", other)


def test_a_renamed_store_is_not_taken_for_the_one_beside_it(inputs, out):
    store = out / "descriptions/descriptions.sqlite"
    renamed = shutil.copy(store, store.with_name("second.sqlite"))
    flags = [*pretrain_flags(inputs, out / "next"), *SMALL, "--descriptions-from"]
    assert "second.sqlite is not named like" in refusal(pretrain, *flags, renamed)
    call(pretrain, *flags, store)
    mistyped = ["--descriptions-from", out / "nowhere"]
    assert "nowhere is missing" in refusal(finetune, *finetune_flags(out / "next"), *mistyped)


def test_start_at_mean_is_only_for_a_new_mapper(inputs, trained_resnet, out, start):
    source = saved(trained_resnet, "pretrain")
    flags = [*resnet_flags(inputs, out), "--init-from", source.path, "--start-at-mean"]
    model, _ = start(pretrain, *flags)
    assert "psi_dm" in parts_equal_to(model, source.tensors)
    model, _ = start(pretrain, *flags, "--backbone", "resnet34")
    assert not model.psi_dm[2].weight.any()


def test_a_run_from_a_trial_is_marked_as_one(inputs, out, capsys):
    call(pretrain, *pretrain_flags(inputs, out), *SMALL, "--limit", 4)
    source = out / "trial-4/pretrain/best.safetensors"
    call(pretrain, *pretrain_flags(inputs, out), "--init-from", source)
    call(finetune, *finetune_flags(out))
    call(evaluate, "--out", out, "--max-new-tokens", 4)
    assert "Only a trial: the run started from one on 4 clips" in capsys.readouterr().out


def test_an_inherited_setting_can_leave_no_loss(inputs, out):
    call(pretrain, *pretrain_flags(inputs, out), "--no-descriptions")
    flags = [*pretrain_flags(inputs, out / "new"), "--init-from", saved(out, "pretrain").path]
    assert "without a loss" in refusal(pretrain, *flags, "--align", "none")


def test_descriptions_that_were_named_are_not_passed_over(inputs, out):
    call(pretrain, *pretrain_flags(inputs, out), "--no-descriptions")
    flags = [*pretrain_flags(inputs, out / "next"), "--descriptions-from", out]
    flags += ["--init-from", out / "pretrain/best.safetensors"]
    assert "add --descriptions" in refusal(pretrain, *flags)
    call(pretrain, *flags, "--descriptions")
    assert "psi_dm.0.weight" in saved(out / "next", "pretrain").tensors


def test_a_random_backbone_is_named(inputs, trained, out, capsys):
    flags = ["--data", inputs / "data", "--lang", "en", "--out", out, "--epochs", 1]
    flags += ["--batch-size", 8, "--backbone", "timm/test_resnet"]
    call(pretrain, *flags, "--init-from", trained / "pretrain/best.safetensors")
    assert "psi_vis has random weights" in capsys.readouterr().err


def test_a_new_frame_rate_is_named(inputs, out, capsys):
    call(pretrain, *pretrain_flags(inputs, out), "--fps", 25)
    flags = [*pretrain_flags(inputs, out / "next"), "--descriptions-from", out, "--fps", 50]
    call(pretrain, *flags, "--init-from", out / "pretrain/best.safetensors")
    said = capsys.readouterr().err
    assert "frame rate of 25; this run's have 50" in said and "width over height" not in said


@pytest.mark.parametrize(
    "change",
    [
        lambda lm: lm.model.encoder.layers[0].fc1.bias[3:4].add_(0.1),
        lambda lm: lm.model.decoder.layer_norm.weight[:1].mul_(2),
        lambda lm: lm.get_input_embeddings().weight[7].zero_(),
        lambda lm: lm.final_logits_bias[0, 5:6].add_(1),
        lambda lm: setattr(lm.config, "scale_embedding", not lm.config.scale_embedding),
    ],
    ids=["a bias", "a LayerNorm", "an embedding", "a buffer", "a setting"],
)
def test_any_change_makes_another_language_model(inputs, trained, tmp_path, change):
    checkpoint = trained / "finetune" / "best.safetensors"
    own = json.loads((trained / "finetune" / "settings.json").read_text())["lm"]
    shutil.copytree(own, tmp_path / "lm")
    lm = AutoModelForSeq2SeqLM.from_pretrained(own)
    lm.save_pretrained(tmp_path / "lm")
    assert load_lm(str(tmp_path / "lm"), bf16=True).origin.checksum == load_lm(own).origin.checksum

    with torch.no_grad():
        change(lm)
    lm.save_pretrained(tmp_path / "lm")
    flags = ["--checkpoint", checkpoint, "--lm", tmp_path / "lm", "--out", tmp_path / "out"]
    assert "another language model" in refusal(evaluate, *flags)
