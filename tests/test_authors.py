"""The authors' released files, and parity with their network."""

import argparse
import json
import os
from collections import defaultdict

import pytest
import torch
from helpers import (
    LENGTHS,
    SHARED,
    batches,
    call,
    clips_of,
    needs_shared,
    refusal,
    resnet_flags,
    saved,
    texts_of,
)
from jobs import launch

import describe
import evaluate
import pretrain
import translate
from finetune import translation_loss
from model import Config, average
from support.descriptions.authors import read_file
from support.runs import authors
from support.runs.checkpoint import Checkpoint
from support.runs.network import load_network


@needs_shared
@torch.no_grad()
def test_our_network_is_theirs(tmp_path):
    launch(SHARED / "parity/make_inputs.py", tmp_path)
    expected = json.loads((SHARED / "parity/expected.json").read_text("utf-8"))
    checkpoint = Checkpoint.read(tmp_path / "best_checkpoint.pth", "finetune")
    model, tokenizer = load_network(checkpoint, lm=str(tmp_path / "lm"), lang="de")
    clips = clips_of(tmp_path / "data", "test")
    for size in (1, 3):
        translations, found = (
            iter(translate.Translator(model, tokenizer, 12, batch_size=size).translate_each(clips)),
            [],
        )
        for batch in batches(clips, size, Config()):
            SL, labels = tokenizer.teacher_forcing(batch.texts)
            out = model.eval()(**batch.inputs)
            logits = model.decode(out.M, out.mask, SL)
            for b, T in enumerate(batch.lengths):
                translation = next(translations)
                found.append(
                    {
                        "clip": clips[len(found)].name,
                        "frames": T,
                        "encoder_steps": out.mask[b].sum().item(),
                        "mean_sign_element": pytest.approx(
                            average(out.SE, out.mask)[b].tolist(), abs=1e-3
                        ),
                        "mean_encoder_output": pytest.approx(
                            average(out.M, out.mask)[b].tolist(), abs=1e-3
                        ),
                        "label_ids": labels[b][labels[b] >= 0].tolist(),
                        "smoothed_loss": pytest.approx(
                            translation_loss(logits[[b]], labels[[b]], 0.2).item(), abs=1e-3
                        ),
                        "beam_ids": translation.ids,
                        "translation": translation.text,
                    }
                )
        assert found == expected
    flags = [
        "--checkpoint",
        tmp_path / "best_checkpoint.pth",
        "--lm",
        tmp_path / "lm",
        "--lang",
        "de",
        "--max-new-tokens",
        12,
    ]
    assert (
        launch("translate.py", clips[0].path, *flags).stdout
        == f"{clips[0].path}\t{expected[0]['translation']}\n"
    )


def test_every_tensor_of_their_checkpoint_is_accounted_for(inputs, network, tmp_path):
    model, tokenizer = network(description_width=768)
    state = {
        theirs + name.removeprefix(ours): tensor
        for name, tensor in model.state_dict().items()
        for theirs, ours in authors.PREFIXES.items()
        if name.startswith(ours)
    }
    flags = [
        "--checkpoint",
        tmp_path / "best_checkpoint.pth",
        "--lm",
        inputs / "lm",
        "--out",
        tmp_path,
        "--max-new-tokens",
        6,
    ]

    def write(state):
        torch.save(
            {"model": state, "args": argparse.Namespace(input_size=32), "epoch": 3},
            tmp_path / "best_checkpoint.pth",
        )

    write(state)
    call(evaluate, *flags, "--data", inputs / "data", "--lang", "en")
    assert (
        (tmp_path / "eval/test.txt")
        .read_text()
        .startswith(
            "test0\t"
            + translate.Translator(model, tokenizer, 6).translate(inputs / "data/test0")
            + "\n"
        )
    )
    assert "--lang" in refusal(translate, inputs / "data/test0", *flags)
    head, bias = "mbart.base_model.model.lm_head.weight", "projector.encoder.0.bias"
    for cause, changed in {
        "lacks the tensor": {name: tensor for name, tensor in state.items() if name != bias},
        "has an extra": state | {"projector.encoder.9.bias": torch.zeros(1)},
        "does not have": state | {"surprise": torch.zeros(1)},
        "has the shape": state | {bias: torch.zeros(1)},
        "should be the same": state | {head: state[head] + 1},
    }.items():
        write(changed)
        assert cause in refusal(translate, inputs / "data/test0", *flags, "--lang", "en")


def test_their_descriptions_train_stage_1(inputs, tmp_path):
    def write(missing=0, value=2.0):
        for split in ("train", "dev"):
            clips = defaultdict(dict)
            for n, T in enumerate(LENGTHS[split]):
                clips[f"{split}/{split}{n}"] = {
                    "texts": ["a hand"] * T,
                    "bert_feat": torch.full((T - missing, 768), value),
                }
            torch.save(clips, tmp_path / f"phoenix_SLdescriptions.{split}")
        read_file.cache_clear()

    flags = [*resnet_flags(inputs, tmp_path), "--descriptions-from", tmp_path]
    write(missing=1)
    assert "train0 has 3 frames, but 2 descriptions" in refusal(pretrain, *flags)
    write()
    call(pretrain, *flags, "--batch-size", 8)
    assert saved(tmp_path, "pretrain", "last").header.progress.history[0][
        "loss_dm"
    ] == pytest.approx(768 * 2.0**2, 0.05)

    # Other files are another experiment, though they have the same names.
    write(value=3.0)
    assert "checksum of the authors' descriptions" in refusal(pretrain, *flags, "--batch-size", 8)
    call(pretrain, *flags, "--batch-size", 8, "--out", tmp_path / "other")
    one, other = (saved(out, "pretrain").records[-1] for out in (tmp_path, tmp_path / "other"))
    assert one.described != other.described


@pytest.mark.parametrize("with_features", [False, True])
def test_their_texts_are_embedded_in_either_form(inputs, tmp_path, with_features):
    for split in ("train", "dev"):
        clips = defaultdict(list)
        for n, T in enumerate(LENGTHS[split]):
            texts = [f"w{n} w{t // 2}" for t in range(T)]
            clips[f"{split}{n}"] = (
                {"texts": texts, "bert_feat": torch.zeros(T, 768)} if with_features else texts
            )
        torch.save(clips, tmp_path / f"phoenix_SLdescriptions.{split}")
    flags = resnet_flags(inputs, tmp_path / "run")
    if not with_features:
        assert f"describe.py --texts-from {tmp_path}," in refusal(
            pretrain, *flags, "--descriptions-from", tmp_path
        )
    call(
        describe,
        "--texts-from",
        tmp_path,
        "--data",
        inputs / "data",
        "--out",
        tmp_path / "run",
        "--encoder",
        inputs / "bert",
    )
    assert texts_of(tmp_path / "run", clips_of(inputs / "data", "train")[2]) == [
        "w2 w0",
        "w2 w0",
        "w2 w1",
        "w2 w1",
        "w2 w2",
    ]
    call(pretrain, *flags)
    assert saved(tmp_path / "run", "pretrain").header.settings["description_width"] == 24


def test_their_files_cannot_run_code(inputs, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for name in ("best_checkpoint.pth", "phoenix_SLdescriptions.train"):
        torch.save({"model": Trap()}, tmp_path / name)
    assert "could run code" in refusal(
        translate, inputs / "data/test0", "--checkpoint", tmp_path / "best_checkpoint.pth"
    )
    assert "could run code" in refusal(
        pretrain, *resnet_flags(inputs, tmp_path), "--descriptions-from", tmp_path
    )
    assert not (tmp_path / "ran").exists()
