"""What researchers do first: other models, a warm start, a trial, and a look at the logs."""

import json
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import (
    batches,
    call,
    clips_of,
    describe_flags,
    differing,
    finetune_flags,
    pretrain_flags,
    refusal,
    saved,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_model import frames
from test_resume import crash, interrupt
from test_week import SMALL, advised, contents, stopped

import describe
import evaluate
import finetune
import pretrain
import translate
from benchmarks import baseline
from data import ClipDataset
from model import Config, TextEncoder, VisualEncoder, average
from support import batchnorm, signers
from support.descriptions.store import Store
from support.files import read_log
from support.language import load_lm
from support.runs import weights
from support.runs.network import load_network
from support.speed.chunks import InChunks
from support.speed.inference import for_inference
from support.speed.search import beam_search
from translate import Translator


@pytest.mark.parametrize(
    "name, width, mean",
    [
        ("test_vit", 64, 127.5),
        ("test_efficientnet", 256, 123.675),
        ("mobilenetv3_small_050", 1024, 123.675),
    ],
)
def test_a_timm_backbone_has_its_own_width_and_normalisation_and_takes_chunks(
    network, name, width, mean
):
    model, _ = network(backbone=f"timm/{name}", image_size=64)
    psi_vis, video, results = model.psi_vis, frames(12, 64), []
    assert (psi_vis.width, psi_vis.mean.flatten()[0].item()) == pytest.approx((width, mean))
    before = psi_vis(video)
    batchnorm.convert(model)  # as on several GPUs. PyTorch's own would drop timm's activations.
    model.eval()
    torch.testing.assert_close(
        (psi_vis(video), for_inference(model).psi_vis(video)), (before, before)
    )
    psi_vis.backbone = InChunks(psi_vis.backbone)
    for plan in (["all"] * 3, ["none", "convolutions", "all"]):
        psi_vis.train().backbone.plan = lambda N, plan=plan: plan
        torch.manual_seed(0)
        results.append(
            torch.autograd.grad(psi_vis(video).square().sum(), list(psi_vis.parameters()))
        )
    torch.testing.assert_close(*results)


def test_a_timm_backbone_starts_from_its_own_weights():
    a1, default = (
        VisualEncoder(Config(backbone=name)) for name in ("timm/resnet18.a1_in1k", "resnet18")
    )
    assert a1.backbone.bn1.num_batches_tracked > 1000 and differing(
        a1.state_dict(), default.state_dict()
    )


@torch.no_grad()
def test_t5_with_its_real_weights(network):
    model, tokenizer = network(
        lm="google-t5/t5-small", lang="de", lora="none", video=False, mapper=False
    )
    sentences = [
        "translate English to German: It is raining today.",
        "translate English to German: Thank you.",
    ]
    text = tokenizer.inner(sentences, padding=True, return_tensors="pt")
    M, mask = model.psi_enc(**text).last_hidden_state, text.attention_mask.bool()
    found = beam_search(for_inference(model), tokenizer, M, mask, 4, 20)
    assert found == baseline.generate(model, tokenizer, M, mask, 20, 4)
    assert "regnet" in tokenizer.decode(found[0]) and all(
        ids.count(tokenizer.eos) == 1 for ids in found
    )
    torch.testing.assert_close(TextEncoder(model.lm)(*tokenizer.encode_batch(sentences)), M)
    assert_logits_are_the_models_own(model, tokenizer)


def assert_logits_are_the_models_own(model, tokenizer):
    SL, labels = tokenizer.teacher_forcing(["rain in the north", "snow"])
    out = model(None, [3, 11], D=torch.randn(14, 24))
    own = model.lm(inputs_embeds=out.SE, attention_mask=out.mask, labels=labels).logits
    torch.testing.assert_close(
        model.decode(out.M, out.mask, SL)[labels >= 0], own[labels >= 0], atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("family", ["mT5", "ByT5"])
def test_mt5_and_byt5_on_their_real_classes(inputs, out, network, family):
    tokenizer = (
        hf.ByT5Tokenizer()
        if family == "ByT5"
        else hf.AutoTokenizer.from_pretrained("google-t5/t5-small")
    )
    sizes = {
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 32,
        "num_layers": 2,
        "num_heads": 2,
        "vocab_size": len(tokenizer),
    }
    kind = hf.T5Config if family == "ByT5" else hf.MT5Config
    config = kind(
        **sizes, tie_word_embeddings=False, feed_forward_proj="gated-gelu", decoder_start_token_id=0
    )
    for part in (tokenizer, hf.AutoModelForSeq2SeqLM.from_config(config)):
        part.save_pretrained(lm := out / "lm")
    model, tokenizer = network(lm=str(lm), video=False, mapper=False)
    assert sum("lora_A" in name for name, _ in model.named_parameters()) == 2 * (4 + 8)
    assert_logits_are_the_models_own(model, tokenizer)
    assert Translator(model, tokenizer).max_new_tokens == (750 if family == "ByT5" else 150)
    call(pretrain, *pretrain_flags(inputs, out), "--lm", lm, *SMALL)
    call(finetune, *finetune_flags(out), "--small-vocab", "--max-new-tokens", 3)
    call(evaluate, "--out", out, "--max-new-tokens", 3)
    written = "".join(
        line.partition("\t")[2] for line in (out / "eval/test.txt").read_text().splitlines()
    )
    assert set(written) <= set(
        (inputs / "data/train.csv").read_text()
    )  # the small vocabulary holds in the search


@pytest.fixture
def first_weights(monkeypatch):
    """Those that the latest run had before its first step."""
    found, write = {}, pretrain.open_state

    def watched(args, model, *more, **parts):
        found.update({name: x.clone() for name, x in weights.to_save(model).items()})
        return write(args, model, *more, **parts)

    for script in (pretrain, finetune):
        monkeypatch.setattr(script, "open_state", watched)
    return found


@pytest.mark.parametrize("script", [pretrain, finetune])
def test_init_from_starts_a_new_run_on_other_data_and_is_part_of_its_identity(
    inputs, trained, out, first_weights, capsys, script
):
    data, stage = shutil.copytree(inputs / "data", out / "data"), script.Options.stage
    (data / "train.csv").write_text(
        "".join((data / "train.csv").read_text().splitlines(keepends=True)[:-1])
    )
    (data / "test.csv").write_text("video,text\ntrain7,rain\n")
    source = shutil.copy(trained / "finetune/best.safetensors", out / "source")
    plain = ["--data", data, "--lang", "de", "--out", out, "--batch-size", 3, "--epochs", 1]
    plain += ["--max-new-tokens", 4] * (script is finetune)
    stopped(script, [*plain, "--init-from", source], step=1)
    assert not differing(first_weights, saved(trained, "finetune").tensors)
    assert (
        f"Took log_tau, psi_dec, psi_dm, psi_enc, psi_ma, psi_vis from {source}. New: nothing."
        in capsys.readouterr().err
    )
    assert "the same --init-from" in refusal(
        script, *plain, "--init-from", trained / "finetune/last.safetensors"
    )
    source.unlink()
    assert f"{stage}/last.safetensors" in refusal(script, *plain, "--init-from", source)
    shutil.copy(trained / "pretrain/best.safetensors", source)
    call(script, *plain, *advised(refusal(script, *plain, "--init-from", source), "--init-from"))
    assert (
        saved(out, stage).header.settings["lang"] == "de" and read_log(out / stage)[0]["step"] == 2
    )
    if script is finetune:
        call(evaluate, "--out", out, "--max-new-tokens", 4)
        assert (
            "1 were in its train split" in capsys.readouterr().out
        )  # of the run that it started from


def test_init_from_goes_with_no_other_start(inputs, trained, out):
    source = trained / "pretrain/best.safetensors"
    flags = [*pretrain_flags(inputs, out), "--init-from", source]
    assert "leave out --checkpoint" in refusal(finetune, *flags, "--checkpoint", source)
    assert "check --init-from" in refusal(pretrain, *flags, "--init-from", out / "absent")


def test_a_trial_is_kept_apart_from_the_full_run(inputs, tmp_path, capsys):
    call(describe, *describe_flags(inputs, tmp_path), "--limit", 2, "--splits", "Train, val")
    assert "covers 4 clips" in capsys.readouterr().err
    flags = [*pretrain_flags(inputs, tmp_path), "--batch-size", 2]
    call(pretrain, *flags, "--limit", 2)
    assert "no descriptions for train2" in refusal(pretrain, *flags)
    assert "add --limit 2, or run pretrain.py" in refusal(finetune, *finetune_flags(tmp_path))
    first = tmp_path / "trial-2/pretrain/best.safetensors"
    call(
        finetune, *finetune_flags(tmp_path), "--batch-size", 2, "--checkpoint", first
    )  # a trial's child is a trial
    assert "add --limit 2" in refusal(evaluate, "--out", tmp_path)
    call(evaluate, "--out", tmp_path, "--limit", 2, "--max-new-tokens", 4)
    printed, page = (
        capsys.readouterr().out,
        (tmp_path / "trial-2/eval/test.html").read_text("utf-8"),
    )
    assert "2 sentences" in printed and "Only a trial" in printed and "Only a trial" in page
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"descriptions", "trial-2"}
    call(describe, *describe_flags(inputs, tmp_path), "--splits", "train,dev")
    assert (
        "covers 11 clips, with 43 new" in capsys.readouterr().err
    )  # the trial's 24 frames were kept
    assert "not train, dev or test" in refusal(
        describe, *describe_flags(inputs, tmp_path), "--splits", "trian"
    )


def test_a_trial_can_start_from_the_full_runs_checkpoint(inputs, trained, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run")
    before = contents(run)
    call(evaluate, "--out", run, "--limit", 1, "--max-new-tokens", 4, "--json")
    assert json.loads(capsys.readouterr().out)["sentences"] == 1
    call(translate, inputs / "data", "--out", run, "--limit", 2, "--max-new-tokens", 4)
    assert len(capsys.readouterr().out.splitlines()) == 14
    call(finetune, *finetune_flags(run), "--limit", 4)
    assert before == {
        path: x for path, x in contents(run).items() if not path.parts[0].startswith("trial-")
    }


def test_steps_are_logged_once_whatever_happens(inputs, out, monkeypatch):
    flags, folder, norms = (
        [*pretrain_flags(inputs, out), "--epochs", 2, "--log-every", 1],
        out / "pretrain",
        [],
    )

    def measure(state):
        norms.append(
            sum(x.grad.square().sum() for x in state.model.parameters() if x.grad is not None)
            ** 0.5
        )
        signal.raise_signal(signal.SIGTERM)

    for step, action, error in (
        (1, measure, SystemExit),
        (4, crash, ZeroDivisionError),
    ):  # the crash loses step 3
        with monkeypatch.context() as patch, pytest.raises(error):
            interrupt(patch, step, action)
            call(pretrain, *flags)
    with (folder / "steps.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    call(pretrain, *flags)
    steps, epochs = (
        [row for row in read_log(folder, "steps.jsonl") if "loss" in row],
        read_log(folder),
    )
    assert [row["step"] for row in steps] == [1, 2, 3, 4] and [row["epoch"] for row in epochs] == [
        1,
        2,
    ]
    assert (steps[2]["loss_dm"] + steps[3]["loss_dm"]) / 2 == pytest.approx(epochs[1]["loss_dm"])
    assert steps[0]["grad_norm"] == pytest.approx(norms[0].item(), 1e-4) and steps[0]["lr"] == 1e-3
    assert steps[3]["tau"] == pytest.approx(
        saved(out, "pretrain", "last").tensors["log_tau"].exp().item()
    )
    assert all(0 < row["data_wait"] < 1 and row["clips_per_second"] > 0 for row in steps)
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert {event.step: event.value for event in board.Scalars("loss")} == pytest.approx(
        {x["step"]: x["loss"] for x in steps}
    )


@torch.no_grad()
def test_the_dev_scores_of_stage_1_against_numpy(inputs, trained):
    model, tokenizer = load_network(saved(trained, "pretrain", "last"))
    dev = clips_of(inputs / "data")
    dev[3] = replace(dev[3], text=dev[0].text)  # a clip is right if it finds its sentence anywhere
    (store := Store(inputs)).check(dev)
    psi_te, args = TextEncoder(load_lm(model.config.lm)), pretrain.Options(batch_size=3)
    mmlp, dev_set = (
        pretrain.MMLP(model, psi_te, tokenizer, args),
        ClipDataset(dev, model.config, store),
    )
    scores, _ = pretrain.validate(mmlp, dev_set, args)
    [batch] = batches(dev, 8, model.config, descriptions=store)
    out = model(**batch.inputs)
    M, D = average(out.M, out.mask).numpy(), batch.D.numpy()
    SL, mask = tokenizer.encode_batch(batch.texts)
    L = average(psi_te(SL, mask), mask).numpy()
    nearest = np.array(batch.texts)[
        (M @ (L / np.linalg.norm(L, axis=1, keepdims=True)).T).argmax(1)
    ]
    assert scores["dev_accuracy"] == np.mean(nearest == batch.texts)
    assert scores["dev_dm_explained"] == pytest.approx(
        1 - np.mean((out.D_hat.numpy() - D) ** 2) / D.var(0).mean(), 1e-3
    )
    model.psi_dm[2].weight.zero_()
    model.psi_dm[2].bias.copy_(torch.tensor(D.mean(0)))
    scores, _ = pretrain.validate(mmlp, dev_set, args)
    assert scores["dev_dm_explained"] == pytest.approx(0, abs=1e-5)


def test_the_mapper_can_start_at_the_mean(inputs, out, first_weights):
    call(pretrain, *pretrain_flags(inputs, out), "--start-at-mean")
    (store := Store(inputs)).check(clips := clips_of(inputs / "data"))
    mean = sum(store.features(clip).mean(0) for clip in clips) / len(clips)
    assert first_weights["psi_dm.2.bias"].numpy() == pytest.approx(mean, abs=1e-5)
    assert (
        not first_weights["psi_dm.2.weight"].any()
        and saved(out, "pretrain").tensors["psi_dm.2.weight"].any()
    )


def test_no_test_frame_of_the_demo_is_a_training_frame(tmp_path):
    signers.write_dataset(tmp_path, seed=0)
    train, test = (
        {file.read_bytes() for file in (tmp_path / split).glob("*/*.png")}
        for split in ("train", "test")
    )
    assert len(train) == 2 * 14 and len(test) > 14 and not train & test
    assert (
        len({len(list(clip.iterdir())) for clip in (tmp_path / "test").iterdir()}) > 6
    )  # the pace varies


def test_stage_2_shows_dev_translations(inputs, trained, out, capsys):
    call(finetune, *finetune_flags(out), "--checkpoint", trained / "pretrain/best.safetensors")
    shown, examples = (
        capsys.readouterr().err,
        read_log(out / "finetune", "steps.jsonl")[-1]["examples"],
    )
    call(evaluate, "--out", out, "--split", "dev", "--max-new-tokens", 8)
    tables = ((out / "eval" / name).read_text().splitlines() for name in ("dev.ref.txt", "dev.txt"))
    assert examples == [
        [line.split("\t")[1] for line in pair] for pair in zip(*tables, strict=True)
    ]
    assert "  reference:   {}\n  translation: {}\n".format(*examples[2]) in shown
    assert "Dev clip 3" in (out / "eval/dev.html").read_text("utf-8")
