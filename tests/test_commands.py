"""The documented commands, as subprocesses, on one rank and on two."""

import json
import subprocess
import sys
from itertools import islice

import pytest
import torch
from helpers import ROOT, call, describe_flags, finetune_flags, pretrain_flags
from jobs import Job, launch

import describe
import evaluate
from support import console
from support.files import connect, read_log


def assert_same_first_step(a, b, tolerance=5e-3):
    for stage in ("pretrain", "finetune"):
        one, two = (read_log(out / stage)[0] | {"train_seconds": 0} for out in (a, b))
        assert one == pytest.approx(two, 1e-4)
    for one, two in zip(*(torch.load(out / "gradients.pt") for out in (a, b)), strict=True):
        assert sum(bool(x.any()) for x in one) > 60
        for x, y in zip(one, two, strict=True):
            assert (x - y).norm() <= tolerance * x.norm() + 1e-6


@pytest.mark.parametrize("flags", [[], ["--contrast", 2]])
def test_two_ranks_give_the_loss_and_gradients_of_one(inputs, out, flags):
    """On ResNet18. An untrained ShuffleNet's V is nearly zero, and rounding then shows."""
    for ranks in (1, 2):
        launch("tests/first_step.py", inputs, out / str(ranks), "eval", "fp32", *flags, ranks=ranks)
    assert_same_first_step(out / "1", out / "2")


def test_the_recipe_on_two_ranks(inputs, out, capsys, monkeypatch):
    run = out / "two"
    assert "No problems" in launch("data.py", "--data", inputs / "data").stderr
    whole = describe.pipeline.describe
    monkeypatch.setattr(describe.pipeline, "describe", lambda *args: islice(whole(*args), 1))
    call(
        describe, *describe_flags(inputs, run)
    )  # one rank does 32 of the 105 frames, and two ranks resume
    assert (
        "73 new descriptions" in launch("describe.py", *describe_flags(inputs, run), ranks=2).stderr
    )
    with (
        connect(run / "descriptions/descriptions.sqlite") as a,
        connect(inputs / "descriptions/descriptions.sqlite") as b,
    ):
        assert (
            a.execute("SELECT * FROM frames").fetchall()
            == b.execute("SELECT * FROM frames").fetchall()
        )
    assert (
        "global batch 4 = 2 x 2"
        in launch("pretrain.py", *pretrain_flags(inputs, run), ranks=2).stderr
    )
    launch("finetune.py", *finetune_flags(run), "--small-vocab", ranks=2)

    flags = ["--out", run, "--json", "--max-new-tokens", 8]
    scores = json.loads(launch("evaluate.py", *flags, ranks=2).stdout)
    translations = (run / "eval/test.txt").read_text()
    call(evaluate, *flags)
    assert (
        scores == json.loads(capsys.readouterr().out) and scores["sentences"] == 3
    )  # an odd number
    assert translations == (run / "eval/test.txt").read_text()

    rescored = launch(
        "evaluate.py",
        "--hyp",
        run / "eval/test.txt",
        "--ref",
        run / "eval/test.ref.txt",
        "--lang",
        "en",
        "--json",
    )
    assert json.loads(rescored.stdout).items() <= scores.items()
    clips = [inputs / "data" / name for name in ("test2", "test0")]
    printed = launch("translate.py", *clips, "--out", run, "--max-new-tokens", 8).stdout
    sentences = dict(line.split("\t") for line in translations.splitlines())
    assert printed == "".join(f"{clip}\t{sentences[clip.name]}\n" for clip in clips)


def test_when_one_machine_fails_the_other_stops(inputs, out):
    with Job("pretrain.py", *pretrain_flags(inputs, out), "--epochs", 500, ranks=2) as job:
        job.wait("epoch 1:")
        job.processes[1].kill()
        assert job.wait(seconds=60)
    assert (
        job.codes()[0] == 1
        and "another rank has stopped" in job.stderr
        and "Traceback" not in job.stderr
    )


def test_an_error_is_one_line_and_a_non_zero_exit(tmp_path):
    done = launch("finetune.py", "--out", tmp_path, check=False, real=True)
    assert done.codes() == [1] and not done.stdout and len(done.stderr.splitlines()) == 1


def test_scoring_files_does_not_wait_for_pytorch():
    subprocess.run(
        [sys.executable, "-c", "import evaluate, sys; assert 'torch' not in sys.modules"],
        cwd=ROOT,
        check=True,
    )


def test_a_message_leaves_no_bar_behind(capsys):
    with console.progress(None, "translating", total=3, delay=60):
        console.say("A clip is resampled.")
    assert capsys.readouterr().err.strip() == "A clip is resampled."
