"""Options are settled once, from the command line and a checkpoint. No edit is bypassed."""

import dataclasses
import os
from dataclasses import replace

import pytest
import torch
from helpers import call, finetune_flags, pretrain_flags, refusal, saved
from hypothesis import given
from hypothesis import strategies as st

import describe
import evaluate
import finetune
import pretrain
import translate
from benchmarks import synthetic
from model import MMSLT, VisualEncoder
from support import cli, standin
from support.options import flag
from support.reading import check
from support.runs import checkpoint
from support.runs.settings import settle_evaluation, settle_stage_2


@pytest.mark.parametrize(
    "script", [check, describe, pretrain, finetune, evaluate, translate, standin]
)
def test_options_are_frozen_and_each_has_its_help(script, capsys):
    with pytest.raises(dataclasses.FrozenInstanceError):
        script.Options().out = "elsewhere"
    with pytest.raises(SystemExit, match="0"):
        call(script, "--help")
    shown = capsys.readouterr().out
    assert "--frames" in shown and "The folder that holds" in shown and "--inherited" not in shown


@pytest.mark.parametrize(
    "words, cause",
    [("--epochs many", "--epochs"), ("--align all", "'adapter'"), ("--epoch 3", "--epochs")],
)
def test_a_value_of_the_wrong_kind_gets_a_short_message(words, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        call(pretrain, *words.split())
    said = capsys.readouterr().err
    assert cause in said and "Traceback" not in said and "--image-size" not in said


def test_the_flags_that_were_typed():
    words = ["--no-mapper", "--image-size=32", "--batch_size", "4", "clip.mp4", "--lang", "de"]
    fields = {field.name for field in dataclasses.fields(pretrain.Options)}
    assert cli.typed_flags(words) & fields == {"mapper", "image_size", "batch_size", "lang"}


@given(st.data())
def test_to_retype_flags_with_their_values_changes_nothing(trained, data):
    words = ["--out", str(trained)]
    expected, _ = settle_stage_2(finetune.Options, words, None)
    values = {
        name: x for name, x in vars(expected).items() if x is not None and name != "inherited"
    }
    for name in data.draw(st.sets(st.sampled_from(sorted(values)), min_size=1)):
        words += flag(name, values[name]).split(" ", 1)
    assert settle_stage_2(finetune.Options, words, None)[0] == expected


def test_times_that_were_ignored_stay_so_in_the_same_data_and_count_in_other(inputs, out, capsys):
    for folder in (out / "same", out / "other"):
        folder.mkdir()
        synthetic.write_clip(folder / "a.mp4", 20, 32, 32, "mp4", 0)
        rows = [f"a.mp4,0,0.2,rain,{split}" for split in ("train", "train", "dev", "test")]
        (folder / "all.csv").write_text("\n".join(["video,start,end,words,split", *rows]))
    flags = [*pretrain_flags(inputs, out), "--data", out / "same/all.csv", "--batch-size", 2]
    flags += ["--columns", "text=words,start=,end=", "--from-scratch", "--no-descriptions"]
    call(finetune, *flags, "--max-new-tokens", 2)

    spelled = os.path.relpath(out / "other/../same/all.csv")
    for data, name in [
        ([], "a.mp4"),
        ([spelled], "a.mp4"),
        ([out / "other/all.csv"], "a.mp4@0-0.2"),
    ]:
        call(evaluate, "--out", out, "--max-new-tokens", 2, *(["--data", *data] if data else []))
        assert (out / "eval/test.txt").read_text().startswith(f"{name}\t")
    assert capsys.readouterr().err.count("overrides") == 1


def test_a_language_that_was_typed_beats_that_of_a_named_data_set(trained, tmp_path):
    args = evaluate.Options(out=str(trained), data=str(tmp_path), lang="en")
    assert "lang" in settle_evaluation(args, {"data"})[0].inherited
    assert "lang" not in settle_evaluation(args, {"data", "lang"})[0].inherited


def test_a_checkpoint_has_the_frame_rate_that_its_run_used(inputs, out):
    """Stage 1's --fps gives way to that of a named data set, and must not come back later."""
    call(pretrain, *pretrain_flags(inputs, out), "--no-descriptions", "--fps", 30)
    for split, count in {"train": 4, "dev": 1}.items():
        rows = [f"{split}{n}|rain" for n in range(count)]
        table = out / f"phoenix/PHOENIX-2014-T.{split}.corpus.csv"
        for n in range(count):
            synthetic.write_clip(table.parent / f"{split}/{split}{n}", n + 1, 32, 32, "png", n)
        table.write_text("\n".join(["name|translation", *rows]))
    call(finetune, *finetune_flags(out), "--data", out / "phoenix")
    settings = saved(out, "finetune").header.settings
    assert (settings["fps"], settings["frame_rate"], settings["lang"]) == (25, 25, "de")


def test_a_setting_that_this_code_does_not_know_is_refused(inputs, trained, out):
    for stage in ("pretrain", "finetune"):
        original = saved(trained, stage)
        header = replace(original.header, settings=original.header.settings | {"stride": 2})
        checkpoint.write(out / stage / "best.safetensors", original.tensors, header)
    warm = [*pretrain_flags(inputs, out / "new"), "--init-from", out / "finetune/best.safetensors"]
    for script, flags in [
        (finetune, finetune_flags(out)),
        (evaluate, ["--out", out]),
        (translate, [inputs / "data/test0", "--out", out]),
        (pretrain, warm),
    ]:
        assert "has the setting stride, which this code does not know" in refusal(script, *flags)


def test_a_run_does_not_resume_without_a_flag_that_steered_it(inputs, trained, out):
    original = saved(trained, "pretrain", "last")
    settings, run_flags = original.header.settings | {"mu": 1}, [*original.header.run_flags, "mu"]
    header = replace(original.header, settings=settings, run_flags=run_flags)
    checkpoint.write(out / "pretrain/last.safetensors", original.tensors, header)
    assert "has the setting mu" in refusal(pretrain, *pretrain_flags(inputs, out), "--epochs", 2)


@pytest.mark.parametrize(
    "owner, method", [(MMSLT, "forward"), (VisualEncoder, "forward"), (MMSLT, "decode")]
)
def test_translation_goes_through_what_training_does(
    inputs, trained, out, monkeypatch, owner, method
):
    modes, original = set(), getattr(owner, method)

    def watched(self, *args, **options):
        modes.add(torch.is_grad_enabled())
        return original(self, *args, **options)

    monkeypatch.setattr(owner, method, watched)
    call(translate, inputs / "data/test0", "--out", trained, "--max-new-tokens", 4)
    assert modes == {False}
    call(finetune, *finetune_flags(out), "--checkpoint", trained / "pretrain/best.safetensors")
    assert modes == {False, True}


def test_an_edit_may_change_a_clips_length_inside_the_model(inputs, trained, monkeypatch, capsys):
    encode = MMSLT.encode

    def every_second_frame(model, frames, lengths, D):
        clips = [clip[::2] for clip in frames.split(lengths)]
        return encode(model, torch.cat(clips), [len(clip) for clip in clips])

    monkeypatch.setattr(MMSLT, "encode", every_second_frame)
    translator = translate.Translator.load(trained / "finetune/best.safetensors", max_new_tokens=4)
    assert all(translator.translate([inputs / "data/test0", inputs / "data/test1"]))
