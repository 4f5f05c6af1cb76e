"""Both stages, through their real main functions."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import call, differing, finetune_flags, pretrain_flags, refusal, resnet_flags, saved
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

import describe
import evaluate
import finetune
import pretrain
import translate
from benchmarks import synthetic
from support import ranks
from support.files import read_log
from support.runs import checkpoint
from support.runs.diagnostics import DevScores
from support.runs.state import State
from support.speed.chunks import InChunks


def parts(names):
    prefixes = {"lm.model.encoder": "psi_enc", "lm.model.decoder": "psi_dec"}
    return {
        next(
            (part for prefix, part in prefixes.items() if name.startswith(prefix)),
            name.split(".")[0],
        )
        for name in names
    }


@pytest.fixture
def watched(monkeypatch):
    """Records a run's first weights, and which parameters each loss of its first step reaches."""
    seen, enter = {}, State.start

    def on_enter(state):
        seen.clear()
        seen.update(
            model=state.model,
            before={name: x.clone() for name, x in state.model.state_dict().items()},
        )
        return enter(state)

    def after_forward(module, inputs, out):
        if isinstance(module, pretrain.MMLP | finetune.SLT) and "loss" not in seen:
            weights = {
                name: weight
                for name, weight in module.model.named_parameters()
                if weight.requires_grad
            }
            for key, term in (out[0] if isinstance(out, tuple) else out).items():
                if term.requires_grad:
                    grads = torch.autograd.grad(
                        term, list(weights.values()), retain_graph=True, allow_unused=True
                    )
                    seen[key] = parts(
                        name
                        for name, grad in zip(weights, grads, strict=True)
                        if grad is not None and grad.any()
                    )

    monkeypatch.setattr(State, "start", on_enter)
    with torch.nn.modules.module.register_module_forward_hook(after_forward):
        yield seen


def changed(watched):
    return differing(watched["before"], watched["model"].state_dict())


def test_stage_1_updates_what_f1_says(inputs, out, watched, capsys):
    call(pretrain, *resnet_flags(inputs, out), "--tensorboard")
    assert watched["loss_dm"] == {"psi_vis", "psi_dm"}  # F.1 line 9
    assert watched["loss_align"] == {
        "psi_vis",
        "psi_dm",
        "psi_ma",
        "psi_enc",
        "log_tau",
    }  # F.1 lines 9-10
    assert parts(changed(watched)) == watched["loss_align"]
    assert all("lora_" in name for name in changed(watched) if name.startswith("lm."))
    assert "global batch 4" in capsys.readouterr().err
    logged = EventAccumulator(str(out / "pretrain/tensorboard")).Reload().Scalars("dev_loss")
    assert [event.value for event in logged] == pytest.approx(
        [read_log(out / "pretrain")[0]["dev_loss"]]
    )


def test_stage_2_starts_from_stage_1_and_updates_what_f2_says(
    trained_resnet, tmp_path, watched, capsys
):
    first = saved(trained_resnet, "pretrain")
    call(
        finetune, *finetune_flags(tmp_path), "--checkpoint", first.path
    )  # this folder has no descriptions
    assert not differing(
        first.tensors, {name: watched["before"][name] for name in first.tensors}
    )  # F.2 line 1
    assert (
        watched["loss"] == parts(changed(watched)) == {"psi_vis", "psi_ma", "psi_enc", "psi_dec"}
    )  # lines 2 and 9
    assert all("lora_" in name for name in changed(watched) if name.startswith("lm."))
    assert f"Starting from {first.path}" in capsys.readouterr().err


def test_the_defaults_are_the_papers():
    one, two, zero = pretrain.Options(), finetune.Options(), describe.Options()
    assert (one.epochs, one.batch_size, one.lr, one.weight_decay, one.lam, one.image_size) == (
        80,
        16,
        1e-4,
        0.2,
        0.1,
        224,
    )
    assert (two.epochs, two.batch_size, two.lr, two.weight_decay, two.label_smoothing) == (
        200,
        8,
        1e-4,
        1e-3,
        0.2,
    )
    assert (zero.prompt, zero.every, zero.max_new_tokens, evaluate.Options().beams) == (
        "3",
        1,
        256,
        8,
    )


@pytest.mark.parametrize(
    "flags, setting, reached",
    [
        ("--align none", ("align", "none"), {"psi_vis", "psi_dm"}),
        ("--align adapter", ("align", "adapter"), {"psi_vis", "psi_dm", "psi_ma", "log_tau"}),
        ("--no-mapper", ("mapper", False), {"psi_vis", "psi_ma", "psi_enc", "log_tau"}),
        ("--no-mapper --no-video", ("video", False), {"psi_ma", "psi_enc", "log_tau"}),
        (
            "--lora decoder --temporal separate",
            ("lora", "decoder"),
            {"psi_vis", "psi_dm", "psi_ma", "log_tau"},
        ),
    ],
)
def test_ablations_of_stage_1_run_through_to_a_score(
    inputs, out, watched, capsys, flags, setting, reached
):
    call(pretrain, *pretrain_flags(inputs, out), *flags.split())
    assert watched["loss"] == reached
    assert setting in saved(out, "pretrain").header.settings.items()
    call(finetune, *finetune_flags(out))
    call(evaluate, "--out", out, "--max-new-tokens", 4, "--json")
    assert json.loads(capsys.readouterr().out)["sentences"] == 3
    if "--no-mapper" in flags:
        assert "no mapper" in refusal(translate, inputs / "data/test0", "--out", out)


def test_the_kl_loss_and_lambda_reach_eq6(inputs, trained, out):
    call(pretrain, *pretrain_flags(inputs, out), "--dm-loss", "kl", "--lam", 0.7)
    [kl], (l2, _) = read_log(out / "pretrain"), read_log(trained / "pretrain")
    assert kl["loss"] == pytest.approx(kl["loss_align"] + 0.7 * kl["loss_dm"] / 24, 1e-5)
    assert kl["loss_dm"] != pytest.approx(l2["loss_dm"], 0.1)
    assert {"dm_loss": "kl", "lam": 0.7}.items() <= saved(out, "pretrain").header.settings.items()


def test_without_descriptions_no_describe_stage_is_needed(inputs, tmp_path):
    assert "describe.py" in refusal(pretrain, *pretrain_flags(inputs, tmp_path))
    call(pretrain, *pretrain_flags(inputs, tmp_path), "--no-descriptions")
    call(
        finetune,
        *pretrain_flags(inputs, tmp_path),
        "--no-descriptions",
        "--from-scratch",
        "--max-new-tokens",
        4,
    )
    assert "psi_dm" not in parts(saved(tmp_path, "finetune").tensors)


def test_a_frozen_visual_encoder_and_a_small_vocabulary(trained, tmp_path, watched):
    flags = [
        "--checkpoint",
        trained / "pretrain/best.safetensors",
        "--freeze-visual",
        "--small-vocab",
    ]
    call(finetune, *finetune_flags(tmp_path), *flags)
    assert parts(changed(watched)) == {
        "psi_ma",
        "psi_enc",
        "psi_dec",
    }  # nor its BatchNorm statistics
    translator = translate.Translator.load(tmp_path / "finetune/best.safetensors")
    assert (
        translator.model.lm.lm_head(torch.zeros(128)).numel() == 8 + 2
    )  # the words, the language and </s>


def test_the_resnet_translates_in_bf16_if_it_was_trained_so_and_the_device_has_it(
    inputs, trained_resnet, out, monkeypatch
):
    seen = set()
    run = InChunks.run

    def watched_run(backbone, pixels, **options):
        V = run(backbone, pixels, **options)
        if not backbone.training:
            seen.add(V.dtype)
        return V

    def types_in(script, *flags):
        seen.clear()
        call(script, *flags)
        return seen

    monkeypatch.setattr(InChunks, "run", watched_run)
    call(pretrain, *resnet_flags(inputs, out))
    clip = [inputs / "data/test0", "--max-new-tokens", 2]
    with monkeypatch.context() as device:
        device.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
        device.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
        assert types_in(finetune, *finetune_flags(out)) == {torch.bfloat16}
        assert types_in(translate, *clip, "--out", out) == {torch.bfloat16}
        assert types_in(translate, *clip, "--out", trained_resnet) == {torch.float32}
    assert types_in(translate, *clip, "--out", out) == {torch.float32}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_gives_nearly_the_same_loss(inputs, out, precision):
    flags = [
        "--no-mapper",
        "--no-video",
        "--batch-size",
        8,
    ]  # one step, and no ResNet: half floats crawl on many CPUs
    call(pretrain, *pretrain_flags(inputs, out), *flags, "--precision", precision)
    call(pretrain, *pretrain_flags(inputs, out / "full"), *flags, "--descriptions-from", out)
    half, full = (read_log(folder / "pretrain")[0]["loss"] for folder in (out, out / "full"))
    assert half != full and half == pytest.approx(full, 0.03)
    assert bool(saved(out, "pretrain", "last").header.parts["scaler"]) == (precision == "fp16")


def test_the_best_epoch_is_chosen_on_dev(inputs, out, monkeypatch):
    losses = iter([3.0, 1.0, 2.0])
    monkeypatch.setattr(
        pretrain, "validate", lambda *_: DevScores({"dev_loss": next(losses)}, None)
    )
    call(pretrain, *pretrain_flags(inputs, out), "--epochs", 3, "--no-mapper", "--no-video")
    assert saved(out, "pretrain").header.epoch == 2
    bleus = iter([5.0, 9.0, 1.0])
    monkeypatch.setattr(finetune, "score", lambda *_: {"bleu4": next(bleus), "rouge_l": 0.0})
    call(finetune, *finetune_flags(out), "--epochs", 3)
    assert saved(out, "finetune").header.epoch == 2


def test_long_clips_are_thinned_and_counted(inputs, tmp_path, capsys):
    synthetic.write_dataset(tmp_path / "data", {"train": [501, 3], "dev": [2, 3]}, (16, 16), "mp4")
    for split in ("train", "dev"):
        synthetic.write_table(
            tmp_path / f"data/{split}.csv", [(f"{split}{n}.mp4", "rain") for n in range(2)]
        )
    synthetic.write_descriptions(tmp_path / "data", tmp_path / "descriptions", 4)
    call(
        pretrain,
        *pretrain_flags(inputs, tmp_path),
        "--data",
        tmp_path / "data",
        "--batch-size",
        2,
        "--no-mapper",
        "--no-video",
    )
    assert "Thinning 1 of 2 training clips" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--batch-size 1", "always zero"),
        ("--batch-size 9", "less than one batch"),
        ("--lang tlh", "no language 'tlh'"),
        ("--lm nobody/no-such-model", "cannot download nobody/no-such-model"),
        ("--epochs 0", "--epochs must be more than zero"),
        ("--lr nan", "--lr must be a finite number"),
        ("--lr inf", "--lr must be a finite number"),
        ("--image-size 16", "--image-size must be at least 32"),
        ("--no-video", "needs --no-mapper"),
        ("--no-mapper --align none", "--from-scratch"),
        ("--backbone resnet19", "backbone resnet19"),
        ("--backbone timm/resnet19", "backbone timm/resnet19"),
        ("--backbone regnet_y_400mf --imagenet", "add --no-imagenet"),
        ("--backbone vgg11", "timm/NAME"),
        ("--data nowhere", "no folder nowhere"),
    ],
)
def test_bad_settings_get_one_sentence(inputs, out, monkeypatch, flags, cause):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert cause in refusal(pretrain, *pretrain_flags(inputs, out), *flags.split())


def test_a_tokenizer_that_does_not_know_the_text_stops_training(inputs, out):
    data = shutil.copytree(inputs / "data", out / "data")
    (data / "train.csv").write_text(
        (data / "train.csv").read_text().replace(" the", " ฝน").replace("snow", "ฝน"), "utf-8"
    )
    message = refusal(pretrain, *pretrain_flags(inputs, out), "--data", data)
    assert re.search(r"\('in ฝน rain' becomes 'in rain'\), which caps BLEU-4 at \d", message)


def test_a_token_that_only_the_tokenizer_has_stops_training(inputs, out):
    lm = shutil.copytree(inputs / "lm", out / "lm")
    tokenizer = AutoTokenizer.from_pretrained(lm)
    tokenizer.add_tokens(["snow"])
    tokenizer.save_pretrained(lm)
    message = refusal(pretrain, *pretrain_flags(inputs, out), "--lm", lm)
    assert "has 'snow', and its model has not" in message


def test_a_batch_that_the_ranks_cannot_divide(inputs, out, monkeypatch):
    monkeypatch.setattr(ranks, "SIZE", 3)
    monkeypatch.setattr(ranks, "start", ranks.device)
    assert "3 ranks cannot divide" in refusal(pretrain, *pretrain_flags(inputs, out))


def test_running_out_of_memory_names_the_flag(inputs, out, monkeypatch):
    monkeypatch.setattr(
        pretrain.MMLP, "forward", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)
    )
    assert "--chunk-frames" in refusal(pretrain, *pretrain_flags(inputs, out))


def test_descriptions_must_fit_the_clips(inputs, out):
    data = shutil.copytree(inputs / "data", out / "data")
    Image.new("RGB", (36, 40)).save(data / "train3/images0001.png")  # as many frames, other pixels
    assert "train3 has changed" in refusal(pretrain, *pretrain_flags(inputs, out), "--data", data)
    (data / "train3").rename(data / "new")
    (data / "train.csv").write_text((data / "train.csv").read_text().replace("train3", "new"))
    assert "no descriptions for new" in refusal(
        pretrain, *pretrain_flags(inputs, out), "--data", data
    )


def test_missing_damaged_and_wrong_stage_checkpoints(inputs, trained, tmp_path):
    def translating(path):
        return refusal(translate, inputs / "data/test0", "--checkpoint", path)

    assert "needs --no-mapper" in refusal(finetune, "--from-scratch")
    assert "run pretrain.py" in refusal(finetune, "--out", tmp_path)
    assert "needs one of pretrain.py" in refusal(
        finetune, "--checkpoint", trained / "finetune/best.safetensors"
    )
    assert "needs one of finetune.py" in translating(trained / "pretrain/best.safetensors")
    assert "no checkpoint file" in translating(tmp_path / "absent")
    whole = (trained / "finetune/best.safetensors").read_bytes()
    for content in [
        b"",
        whole[:-9],
        whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:],
        b"PK\3\4 and no more",
    ]:
        (tmp_path / "bad").write_bytes(content)
        assert "damaged" in translating(tmp_path / "bad")


def test_a_newer_format_is_refused(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "FORMAT", 0)
    assert "update mmslt" in refusal(evaluate, "--out", trained)


def test_a_checkpoint_moves_with_or_without_its_language_model(inputs, trained, tmp_path, capsys):
    clip, original = inputs / "data/test0", saved(trained, "finetune")
    expected = translate.Translator.load(original.path).translate(clip)
    assert not [name for name in original.tensors if name.startswith("lm.") and "lora_" not in name]
    lm = shutil.copytree(inputs / "lm", tmp_path / "a/lm")
    header = replace(original.header, settings=original.header.settings | {"lm": str(lm)})
    checkpoint.write(tmp_path / "a/x/best", original.tensors, header)
    (tmp_path / "a").rename(tmp_path / "b")
    assert translate.Translator.load(tmp_path / "b/x/best").translate(clip) == expected
    alone = (tmp_path / "b/x/best").rename(tmp_path / "best")
    assert "--lm" in refusal(translate, clip, "--checkpoint", alone)
    moved = tmp_path / "b/lm"
    assert translate.Translator.load(alone, lm=str(moved)).translate(clip) == expected
    synthetic.write_mbart(
        tmp_path / "other",
        {"d_model": 128, "layers": 2, "attention_heads": 4, "ffn_dim": 256, "vocab": 2300},
    )
    assert "another language model" in refusal(
        translate, clip, "--checkpoint", alone, "--lm", tmp_path / "other"
    )
    words = (moved / "tokenizer.json").read_text("utf-8")
    swapped = words.replace("rain", "?").replace("snow", "rain").replace('▁?"', '▁snow"')
    (moved / "tokenizer.json").write_text(swapped, "utf-8")
    assert "another tokenizer" in refusal(translate, clip, "--checkpoint", alone, "--lm", moved)
    warm = [*pretrain_flags(inputs, tmp_path / "warm"), "--init-from", alone, "--lm", moved]
    assert "another tokenizer" in refusal(pretrain, *warm, "--no-descriptions")
