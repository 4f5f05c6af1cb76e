"""Between commands, data is corrected, a stage is rerun, a file is deleted, a job is requeued."""

import json
import os
import re
import shlex
import shutil
import signal
import sqlite3
import time

import numpy as np
import pytest
import torch
from helpers import (
    call,
    clips_of,
    describe_flags,
    differing,
    finetune_flags,
    pretrain_flags,
    refusal,
    saved,
    store_of,
    texts_of,
)
from jobs import Job, launch
from PIL import Image
from test_resume import interrupt

import describe
import evaluate
import finetune
import pretrain
import translate
from benchmarks import synthetic
from support import files
from support.files import read_log
from support.options import DataOptions
from support.reading import clips
from support.reading.corpus import Corpus
from support.runs.diagnostics import DevScores
from support.speed.chunks import InChunks

SMALL = ["--no-mapper", "--no-video"]  # no ResNet, where a test is about the files alone


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes()
        for path in folder.rglob("[!.]*")
        if path.is_file()
    }


def stopped(script, flags, step):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="143"):
        interrupt(patch, step, lambda state: signal.raise_signal(signal.SIGTERM))
        call(script, *flags)


def advised(message, flag):
    """The flag and value that an error advises."""
    return shlex.split(re.search(rf"{flag} [^\s,;]*[^\s,;.]", message)[0])


def paint(path):
    pixels = np.array(Image.open(path))
    pixels[0, 0, 0] ^= 1
    Image.fromarray(pixels).save(path)


def test_one_week(inputs, tmp_path, capsys):
    home = tmp_path / "home"
    for name in ("data", "lm"):
        shutil.copytree(inputs / name, home / name)
    out, table = home / "run", home / "data/train.csv"

    def describing(out):
        return [*describe_flags(inputs, out), "--data", home / "data"]

    with Job("describe.py", *describing(out), "--batch-size", 1) as job:  # it is killed on leaving
        job.wait("describing")
        time.sleep(1)
    assert "describe.py" in refusal(pretrain, *pretrain_flags(home, out))
    call(describe, *describing(out))
    table.write_text(table.read_text().replace("rain snow", "snow snow"))
    Image.fromarray(synthetic.picture(np.random.default_rng(99), 40, 36)).save(
        home / "data/train6/images0003.png"
    )
    assert "train6 has changed" in refusal(pretrain, *pretrain_flags(home, out))
    call(describe, *describing(out))
    assert "with 1 new descriptions" in capsys.readouterr().err
    call(describe, *describing(tmp_path / "fresh"))
    for clip in clips_of(home / "data"):
        mended = store_of(out, clip)
        fresh = store_of(tmp_path / "fresh", clip)
        assert mended.texts(clip) == fresh.texts(clip)
        # BERT had other batches, so the features agree only to rounding.
        np.testing.assert_allclose(mended.features(clip), fresh.features(clip), atol=1e-4)

    first = [*pretrain_flags(home, out), "--epochs", 2]
    stopped(pretrain, first, step=3)
    assert "at step 3 of 4" in launch("pretrain.py", *first, ranks=2).stderr
    call(pretrain, *first, "--out", tmp_path / "fresh", "--descriptions-from", out)
    assert read_log(out / "pretrain")[0]["loss"] == pytest.approx(
        read_log(tmp_path / "fresh/pretrain")[0]["loss"]
    )
    assert [row["step"] for row in read_log(out / "pretrain")] == [2, 4]
    stopped(finetune, [*finetune_flags(out), "--epochs", 2], step=3)
    shutil.copytree(out, tmp_path / "undisturbed")
    call(finetune, *finetune_flags(tmp_path / "undisturbed"), "--epochs", 2)

    assert "rename that folder" in refusal(pretrain, *first, "--seed", 1)
    (out / "pretrain").rename(out / "pretrain-monday")
    launch(
        "pretrain.py", *first, ranks=2
    )  # the same settings, on two ranks throughout, so other weights
    earlier = contents(out / "pretrain-monday")

    home = home.rename(tmp_path / "elsewhere")
    out, second = home / "run", [*finetune_flags(home / "run"), "--epochs", 2]
    call(describe, *describing(out))
    assert "with 0 new descriptions and 0 new features" in capsys.readouterr().err
    assert "stage 1's weights" in (message := refusal(finetune, *second))
    call(finetune, *second, *advised(message, "--checkpoint"))
    assert not differing(
        *(saved(run, "finetune", "last").tensors for run in (out, tmp_path / "undisturbed"))
    )

    results = []
    for flags in (
        [],
        ["--beams", 1],
        ["--period", "--checkpoint", out / "finetune/last.safetensors"],
    ):
        for run in (out, tmp_path / "fresh"):
            call(
                evaluate,
                "--checkpoint",
                out / "finetune/best.safetensors",
                *flags,
                "--out",
                run,
                "--max-new-tokens",
                8,
            )
        results.append((out / "eval/test.json").read_bytes())
        assert results[-1] == (tmp_path / "fresh/eval/test.json").read_bytes()
        shutil.rmtree(tmp_path / "fresh")
    assert sorted(path.read_bytes() for path in out.glob("eval/*.json")) == sorted(set(results))
    assert "Stage 1:" not in (out / "eval/test.html").read_text(
        "utf-8"
    )  # the folder's stage 1 is another by now
    assert len(list(out.glob("eval/test*"))) == 12 and contents(out / "pretrain-monday") == earlier


def test_stage_2_resumes_when_its_stage_1_has_trained_on_and_refuses_another(
    inputs, out, monkeypatch
):
    losses = iter([2.0, 1.0, 1.0])
    monkeypatch.setattr(
        pretrain, "validate", lambda *_: DevScores({"dev_loss": next(losses)}, None)
    )
    first = [*pretrain_flags(inputs, out), *SMALL, "--epochs", 2]
    second = [*finetune_flags(out), "--checkpoint", out / "pretrain/best.safetensors"]
    stopped(pretrain, first, step=3)
    assert advised(refusal(finetune, *finetune_flags(out)), "--checkpoint") == list(
        map(str, second[-2:])
    )
    stopped(finetune, second, step=1)
    call(pretrain, *first)
    assert saved(out, "pretrain").header.epoch == 2

    (out / "pretrain").rename(out / "own")
    with monkeypatch.context() as patch:  # the same settings, and other weights
        patch.setattr(pretrain, "cosine", lambda *_: 0.1)
        patch.setattr(pretrain, "validate", lambda *_: DevScores({"dev_loss": 1.0}, None))
        call(pretrain, *first)
    before = contents(out / "finetune")
    assert (
        "stage 1's weights" in refusal(finetune, *second) and contents(out / "finetune") == before
    )
    call(finetune, *second, "--checkpoint", out / "own/best.safetensors")
    assert read_log(out / "finetune")[0]["step"] == 2


@pytest.mark.parametrize("frame", range(1, 6))
def test_a_change_of_one_bit_is_noticed_even_with_the_same_size_and_date(
    tmp_path, monkeypatch, frame
):
    synthetic.write_dataset(tmp_path, {"train": [5]}, (40, 36), "bmp")
    monkeypatch.setattr(time, "time_ns", lambda: 2**62)  # so the files are old enough for the cache

    def stamp():
        return (
            Corpus(DataOptions(data=str(tmp_path), out=str(tmp_path / "run")))
            .clips(["train"])[0]
            .stamp
        )

    before, file = stamp(), tmp_path / f"train0/images000{frame}.bmp"
    with monkeypatch.context() as patch:
        patch.delattr(clips.hashlib, "file_digest")  # untouched files are not read again
        assert stamp() == before
    time.sleep(0.02)
    stat = file.stat()
    paint(file)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert file.stat().st_size == stat.st_size and stamp() != before
    paint(file)
    assert stamp() == before


def test_a_run_does_not_resume_on_changed_pixels(inputs, out):
    data = shutil.copytree(inputs / "data", out / "data")
    flags = [*pretrain_flags(inputs, out), "--data", data, "--no-descriptions"]
    stopped(pretrain, flags, step=1)
    paint(data / "train6/images0003.png")
    assert "clips' pixels" in refusal(pretrain, *flags)


def test_a_renamed_clip_needs_no_describing(inputs, out):
    data = shutil.copytree(inputs / "data", out / "data")
    (data / "train3").rename(data / "new")
    (data / "train.csv").write_text((data / "train.csv").read_text().replace("train3", "new"))
    assert texts_of(out, clips_of(data)[3]) == texts_of(out, clips_of(inputs / "data")[3])


def test_a_clips_features_are_read_by_one_statement(inputs, monkeypatch):
    store, statements, connect = (
        store_of(inputs, clip := clips_of(inputs / "data")[6]),
        [],
        sqlite3.connect,
    )

    def traced(*args, **options):
        (db := connect(*args, **options)).set_trace_callback(statements.append)
        return db

    monkeypatch.setattr(sqlite3, "connect", traced)
    assert len(store.features(clip)) == 12 and len(statements) == 1


def test_a_score_says_how_many_clips_the_model_has_seen(inputs, trained, out, capsys):
    data, flags = (
        shutil.copytree(inputs / "data", out / "data"),
        ["--out", out, "--max-new-tokens", 4],
    )
    flags += ["--checkpoint", trained / "finetune/best.safetensors", "--data", data]
    shutil.copytree(data / "train1", data / "copy")
    synthetic.write_table(
        data / "test.csv", [(name, "rain") for name in ("copy", "dev0", "dev1", "test0")]
    )
    call(evaluate, *flags)
    warning = "these 4 clips (1 were in its train split and 2 were in its dev split)"
    assert warning in capsys.readouterr().out and warning in (out / "eval/test.html").read_text(
        "utf-8"
    )
    assert json.loads((out / "eval/test.json").read_text())["seen"] == {"train": 1, "dev": 2}
    call(evaluate, *flags, "--split", "dev")
    assert "seen" not in capsys.readouterr().out
    call(evaluate, *flags, "--split", "train")
    assert "8 were in its train split" in capsys.readouterr().out


def test_the_same_result_is_kept_once_and_can_be_compared_with(trained, out, capsys):
    flags = [
        "--out",
        out,
        "--checkpoint",
        trained / "finetune/best.safetensors",
        "--max-new-tokens",
        4,
    ]
    call(evaluate, *flags)
    first = contents(out / "eval")
    call(evaluate, *flags)
    assert contents(out / "eval") == first
    call(evaluate, *flags, "--beams", 1, "--compare", out / "eval/test.txt")
    kept = sorted(out.glob("eval/test.best-beams8-bleu*"))
    assert sorted(path.read_bytes() for path in kept) == sorted(first.values())


@pytest.mark.parametrize("losses, recovers", [([2.0, 1.0], True), ([1.0, 2.0], False)])
def test_without_its_best_checkpoint(inputs, out, monkeypatch, losses, recovers):
    coming = iter(losses)
    monkeypatch.setattr(
        pretrain, "validate", lambda *_: DevScores({"dev_loss": next(coming)}, None)
    )
    call(pretrain, *(flags := [*pretrain_flags(inputs, out), *SMALL, "--epochs", 2]))
    best, folder = saved(out, "pretrain"), out / "pretrain"
    best.path.unlink()
    if recovers:
        call(pretrain, *flags)
        assert (
            not differing(best.tensors, saved(out, "pretrain").tensors)
            and saved(out, "pretrain").header.score == -1
        )
    else:
        before = contents(folder)
        assert (
            "copy last.safetensors to that name" in refusal(pretrain, *flags)
            and contents(folder) == before
        )
        shutil.copy(folder / "last.safetensors", best.path)
        call(pretrain, *flags)
        call(finetune, *finetune_flags(out))


def test_a_kill_between_the_two_checkpoints_of_an_epoch_loses_nothing(inputs, out, monkeypatch):
    flags, write = [*pretrain_flags(inputs, out), *SMALL], files.write
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            files,
            "write",
            lambda path, content: 1 / 0 if path.stem == "best" else write(path, content),
        )
        call(pretrain, *flags)
    call(pretrain, *flags)
    assert saved(out, "pretrain").header.score == -read_log(out / "pretrain")[0]["dev_loss"]


@pytest.mark.parametrize("finished", [True, False])
def test_without_its_last_checkpoint(inputs, out, finished):
    flags, folder = [*pretrain_flags(inputs, out), *SMALL, "--epochs", 2], out / "pretrain"
    call(pretrain, *flags) if finished else stopped(pretrain, flags, step=3)
    (folder / "last.safetensors").unlink()
    before = contents(folder)
    if finished:
        call(pretrain, *flags)
    else:
        assert "lacks the last.safetensors" in refusal(pretrain, *flags)
        assert "1 of its 2 epochs" in refusal(finetune, *finetune_flags(out))
        folder = folder.rename(out / "aside")
        call(pretrain, *flags)
    assert contents(folder) == before


def test_the_ways_out_of_a_loss_that_is_not_finite(inputs, out, monkeypatch):
    flags = [*pretrain_flags(inputs, out), *SMALL, "--epochs", 2, "--precision", "bf16"]
    with monkeypatch.context() as patch:
        interrupt(patch, 3, lambda state: state.model.log_tau.data.fill_(torch.nan))
        message = refusal(pretrain, *flags)
    shutil.copytree(out / "pretrain", out / "copy")
    call(pretrain, *flags, *advised(message, "--precision"))
    assert f"rename {out / 'pretrain'} and start again with a lower --lr" in message
    (out / "pretrain").rename(out / "diverged")
    call(pretrain, *flags, "--lr", 1e-4)


def test_another_out_finds_the_descriptions_as_advised(inputs, out):
    flags = [*pretrain_flags(inputs, out / "other"), *SMALL]
    assert "--descriptions-from" in refusal(pretrain, *flags)
    call(pretrain, *flags, "--descriptions-from", out)


def test_a_small_device_is_advised_in_training_and_needs_no_advice_in_the_dev_pass(
    trained, out, monkeypatch
):
    def small(owner, name, most, size):
        whole = getattr(owner, name)

        def limited(*args, **options):
            if size(args[1]) > most:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return whole(*args, **options)

        monkeypatch.setattr(owner, name, limited)

    flags = [*finetune_flags(out), "--checkpoint", trained / "pretrain/best.safetensors"]
    small(InChunks, "run", 7, len)
    small(translate.Translator, "translate_batch", 1, lambda batch: len(batch.lengths))
    assert "smaller --chunk-frames" in refusal(finetune, *flags)
    call(finetune, *flags, "--chunk-frames", 7)
    monkeypatch.undo()
    call(evaluate, "--out", out, "--split", "dev", "--max-new-tokens", 8)
    assert (
        json.loads((out / "eval/dev.json").read_text())["rouge_l"]
        == read_log(out / "finetune")[0]["dev_rouge_l"]
    )


def test_another_encoder_keeps_the_texts_as_advised(inputs, out, capsys):
    flags = [*describe_flags(inputs, out), "--pooling", "mean"]
    call(
        describe,
        *flags,
        *advised(refusal(describe, *flags), "--texts-from"),
        "--out",
        out / "other",
    )
    assert "with 0 new descriptions and 105 new features" in capsys.readouterr().err
    assert "--texts-from" not in refusal(describe, *flags, "--prompt", 1)


@pytest.mark.parametrize(
    "flags, advice, script, way",
    [
        ("--batch-size 9", "lower --batch-size", pretrain, "--batch-size 8 --no-mapper --no-video"),
        ("--no-video", "needs --no-mapper", pretrain, "--no-video --no-mapper"),
        (
            "--no-mapper --align none",
            "finetune.py --from-scratch",
            finetune,
            "--no-mapper --from-scratch --max-new-tokens 4",
        ),
    ],
)
def test_the_advice_on_a_flag_works(inputs, out, flags, advice, script, way):
    assert advice in refusal(pretrain, *pretrain_flags(inputs, out), *flags.split())
    call(script, *pretrain_flags(inputs, out), *way.split())
