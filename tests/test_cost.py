"""What makes a run cheaper, and what a trial says of the full run. Nothing is timed."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    ROOT,
    call,
    describe_flags,
    differing,
    finetune_flags,
    pretrain_flags,
    refusal,
    saved,
)

import describe
import evaluate
import finetune
import pretrain
from benchmarks import synthetic
from support import cli, projection
from support.errors import UserError
from support.files import read_log
from support.runs import state
from translate import Translator


def test_eval_every_scores_fewer_epochs_and_trains_the_same(inputs, out, monkeypatch):
    call(pretrain, *pretrain_flags(inputs, out))
    stage_1 = ["--checkpoint", out / "pretrain/best.safetensors", "--epochs", 3]
    call(finetune, *finetune_flags(out / "always"), *stage_1)

    def stop(*args):
        raise UserError("stopped")

    flags = [*finetune_flags(out), *stage_1, "--eval-every", 2]
    with monkeypatch.context() as patch:  # so that it must resume before it has a best epoch
        patch.setattr(finetune, "validate", stop)
        refusal(finetune, *flags)
    call(finetune, *flags)

    assert ["dev_bleu4" in row for row in read_log(out / "finetune")] == [False, True, True]
    ours, theirs = (saved(folder, "finetune", "last") for folder in (out, out / "always"))
    assert not differing(ours.tensors, theirs.tensors)
    call(evaluate, "--out", out, "--max-new-tokens", 4)


def test_a_trial_projects_the_time_of_a_data_set_of_longer_clips(inputs, out, capsys, monkeypatch):
    """On a clock that advances by a minute for each frame that goes through the network."""
    lengths = {"train": [2] * 4 + [5, 7] * 6, "dev": [1] * 4 + [3] * 4}
    synthetic.write_dataset(out / "data", lengths, shape=(16, 16))
    for split in lengths:
        table = out / f"data/{split}.csv"
        table.write_text(re.sub(r",w\d.*", ",rain", table.read_text()))

    clock = SimpleNamespace(now=0.0)
    forward = pretrain.MMLP.forward

    def slow_forward(self, batch):
        clock.now += 60 * len(batch.frames)
        return forward(self, batch)

    monkeypatch.setattr(pretrain.MMLP, "forward", slow_forward)
    monkeypatch.setattr(state, "time", SimpleNamespace(monotonic=lambda: clock.now))
    flags = [*pretrain_flags(inputs, out), "--data", out / "data", "--no-descriptions"]
    call(pretrain, *flags, "--epochs", 2, "--limit", 4)
    said = capsys.readouterr().err

    clock.now = 0
    call(pretrain, *flags, "--epochs", 2)
    assert clock.now == 3.2 * 3600 and "Projected" not in capsys.readouterr().err
    assert "3.2 hours for --epochs 2, and 130 hours for the default 80" in said

    [megabytes] = re.findall(r"disk: ([\d.]+) MB", said)
    written = projection.bytes_in(out / "pretrain")
    assert written < 1e6 * float(megabytes) < 2 * written


def test_the_other_commands_project_too(inputs, trained, out, capsys):
    call(describe, *describe_flags(inputs, out / "new"), "--limit", 1)
    assert "Projected for all 14 clips" in capsys.readouterr().err
    shutil.copytree(trained / "finetune", out / "finetune")
    call(evaluate, "--out", out, "--limit", 1, "--max-new-tokens", 4)
    assert "Projected for all 3 clips" in capsys.readouterr().err


@pytest.mark.parametrize(
    "seconds, text", [(7.26, "7.3 seconds"), (600, "10 minutes"), (3600 * 1234, "1200 hours")]
)
def test_a_duration_has_two_digits(seconds, text):
    assert projection.duration(seconds) == text


def test_a_language_model_is_the_same_in_16_bits(inputs, trained, out, capsys):
    flags = [*pretrain_flags(inputs, out), "--init-from", trained / "finetune/best.safetensors"]
    call(pretrain, *flags, "--lm-bf16", "--limit", 2, "--batch-size", 2)
    assert "New: nothing" in capsys.readouterr().err


def test_frozen_weights_in_16_bits(inputs, out):
    flags = [*pretrain_flags(inputs, out), "--no-video", "--no-mapper", "--lm-bf16"]
    assert "leave out --precision" in refusal(pretrain, *flags, "--precision", "fp32")
    call(pretrain, *flags)
    call(finetune, *finetune_flags(out))
    call(evaluate, "--out", out, "--max-new-tokens", 4)

    lm = Translator.load(out / "finetune/best.safetensors").model.lm
    for name, weight in lm.named_parameters():
        assert weight.dtype == (torch.float32 if "lora_" in name else torch.bfloat16), name
        assert weight.any() or "lora_" not in name


@pytest.fixture
def shell(tmp_path):
    """Starts a script of tools/, with a `python` and an `scontrol` that note their calls."""
    for name in ("python", "scontrol"):
        (tmp_path / name).write_text(
            f"""#!/bin/bash
trap 'echo saved >>{tmp_path}/calls; exit 143' TERM
printf '%q ' "$@" >>{tmp_path}/calls; echo >>{tmp_path}/calls
while [[ $1 == "$SLOW" ]]; do sleep 0.02; done
[[ $1 != "$FAILS" ]]"""
        )
        (tmp_path / name).chmod(0o755)
    (tmp_path / "calls").touch()

    def start(script, *flags, **variables):
        variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        command = ["bash", f"tools/{script}", *flags]
        return subprocess.Popen(command, cwd=ROOT, env=os.environ | variables)

    def calls():
        return [shlex.split(line) for line in (tmp_path / "calls").read_text().splitlines()]

    return start, calls


def test_the_loop_and_the_job_array_run_table_3(shell):
    start, calls = shell
    assert start("table3.sh", "--data", "my features", FINETUNE="--epochs 2").wait() == 0
    in_the_loop = calls()
    for job in range(15):
        variables = {"SLURM_ARRAY_TASK_ID": str(job), "FINETUNE": "--epochs 2"}
        start("table3.sh", "--data", "my features", **variables).wait()
    assert calls() == 2 * in_the_loop

    assert start("table3.sh", FAILS="pretrain.py").wait() == 1
    assert [words[0] for words in calls()[2 * len(in_the_loop) :]].count("evaluate.py") == 6

    runs = set()
    for script, *flags in in_the_loop:
        if "--seed" in flags:
            module = pretrain if script == "pretrain.py" else finetune
            args = cli.parse(module.Options, flags, None)
            args.check()
            aligns = getattr(args, "align", "none") != "none"
            has_mapper = args.descriptions and args.mapper
            runs.add((args.descriptions, aligns, has_mapper, args.seed, args.data))
    rows = [(0, 0, 0), (1, 0, 0), (1, 0, 1), (1, 1, 0), (1, 1, 1)]
    assert runs == {(*row, seed, "my features") for row in rows for seed in range(3)}


def test_the_demos_table_gives_every_row_the_same_training(shell):
    start, calls = shell
    assert start("demo_table.sh").wait() == 0

    epochs = Counter()
    rows = set()
    for script, *flags in calls():
        if script in ("pretrain.py", "finetune.py"):
            module = pretrain if script == "pretrain.py" else finetune
            args = cli.parse(module.Options, flags, None)
            epochs[args.out] += args.epochs
            if "--seed" in flags:
                rows.add((args.descriptions, args.mapper, getattr(args, "align", None), args.seed))
    assert len(rows) == len(epochs) == 6 * 3 and set(epochs.values()) == {20}
    assert (False, True, "encoder", 0) in rows  # alignment without descriptions


def test_the_job_for_one_gpu_saves_and_requeues_but_not_after_a_failure(shell):
    start, calls = shell
    job = start("one_gpu.sh", SLOW="finetune.py", SLURM_JOB_ID="7")
    while len(calls()) < 3:
        time.sleep(0.02)
    job.send_signal(signal.SIGUSR1)
    job.wait()
    stages = ["describe.py", "pretrain.py", "finetune.py"]
    assert [words[0] for words in calls()] == [*stages, "saved", "requeue"]

    assert start("one_gpu.sh", FAILS="pretrain.py", DESCRIBE="no").wait() == 1
    assert calls()[5:] == [["pretrain.py", "--out", "runs/mmslt"]]
