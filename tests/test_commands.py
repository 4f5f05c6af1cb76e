"""The documented commands, as subprocesses, on one rank and on two."""

import json
import os
import socket
import subprocess
import sys
from itertools import islice

import pytest
import torch
from helpers import ROOT, call, command_line, describe_flags, finetune_flags, launch, pretrain_flags

import describe
import evaluate
from support.descriptions import connect
from support.files import read_log


def assert_same_first_step(a, b):
    for stage in ("pretrain", "finetune"):
        one, two = (read_log(out / stage)[0] | {"train_seconds": 0} for out in (a, b))
        assert one == pytest.approx(two, 1e-4)
    for one, two in zip(*(torch.load(out / "gradients.pt") for out in (a, b)), strict=True):
        assert sum(bool(x.any()) for x in one) > 60
        for x, y in zip(one, two, strict=True):
            assert (x - y).norm() <= 5e-3 * x.norm() + 1e-6


def test_two_ranks_give_the_loss_and_gradients_of_one(inputs, out):
    for ranks in (1, 2):
        launch("tests/first_step.py", inputs, out / str(ranks), ranks=ranks)
    assert_same_first_step(out / "1", out / "2")


def test_the_recipe_under_torchrun(inputs, out, capsys, monkeypatch):
    run = out / "two"
    assert "No problems" in launch("data.py", "--data", inputs / "data").stderr
    whole = describe.describe
    monkeypatch.setattr(describe, "describe", lambda *args: islice(whole(*args), 1))
    call(describe, *describe_flags(inputs, run))  # one rank does 16 of the 105 frames, and two ranks resume
    assert "89 new descriptions" in launch("describe.py", *describe_flags(inputs, run), ranks=2).stderr
    with (
        connect(run / "descriptions/descriptions.sqlite") as a,
        connect(inputs / "descriptions/descriptions.sqlite") as b,
    ):
        assert a.execute("SELECT * FROM frames").fetchall() == b.execute("SELECT * FROM frames").fetchall()
    assert "global batch 4 = 2 x 2" in launch("pretrain.py", *pretrain_flags(inputs, run), ranks=2).stderr
    launch("finetune.py", *finetune_flags(run), "--small-vocab", ranks=2)

    flags = ["--out", run, "--json", "--max-new-tokens", 8]
    scores = json.loads(launch("evaluate.py", *flags, ranks=2).stdout)
    translations = (run / "eval/test.txt").read_text()
    call(evaluate, *flags)
    assert scores == json.loads(capsys.readouterr().out) and scores["sentences"] == 3  # an odd number
    assert translations == (run / "eval/test.txt").read_text()

    rescored = launch(
        "evaluate.py", "--hyp", run / "eval/test.txt", "--ref", run / "eval/test.ref.txt", "--lang", "en", "--json"
    )
    assert json.loads(rescored.stdout).items() <= scores.items()
    clips = [inputs / "data" / name for name in ("test2", "test0")]
    printed = launch("translate.py", *clips, "--out", run, "--max-new-tokens", 8).stdout
    sentences = dict(line.split("\t") for line in translations.splitlines())
    assert printed == "".join(f"{clip}\t{sentences[clip.name]}\n" for clip in clips)


def test_when_one_machine_fails_the_other_stops(inputs, out):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        group = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free.getsockname()[1]),
            "WORLD_SIZE": "2",
            "OMP_NUM_THREADS": "1",
        }
    line = command_line("pretrain.py", *pretrain_flags(inputs, out), "--epochs", 500)
    jobs = [
        subprocess.Popen(line, env=os.environ | group | {"RANK": rank}, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        next(text for text in jobs[0].stderr if "epoch 1:" in text)
        jobs[1].kill()
        log = jobs[0].communicate(timeout=60)[1]
    finally:
        for job in jobs:
            job.kill()
    assert jobs[0].returncode == 1 and "another rank has stopped" in log and "Traceback" not in log


def test_an_error_is_one_line_and_a_non_zero_exit(tmp_path):
    done = launch("finetune.py", "--out", tmp_path, check=False)
    assert done.returncode == 1 and not done.stdout and len(done.stderr.splitlines()) == 1


def test_scoring_files_does_not_wait_for_pytorch():
    subprocess.run(
        [sys.executable, "-c", "import evaluate, sys; assert 'torch' not in sys.modules"], cwd=ROOT, check=True
    )
