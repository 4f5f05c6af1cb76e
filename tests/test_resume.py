"""Nothing is lost: not to a signal, a second job, other settings, a full disk or a diverging loss."""

import errno
import os
import shutil
import signal
import subprocess

import pytest
import torch
from helpers import call, command_line, differing, finetune_flags, pretrain_flags, refusal, saved
from kills import survive

import finetune
import pretrain
from support import checkpoint, files
from support.files import read_log
from support.state import State


def interrupt(monkeypatch, step, action):
    """Call `action(state)` once, when that step has changed the weights."""
    record, fired = State.record, []

    def then(state, losses):
        if state.step + 1 == step and not fired:
            fired.append(step)
            action(state)
        record(state, losses)

    monkeypatch.setattr(State, "record", then)


def crash(run):
    raise ZeroDivisionError


def test_sigkill_changes_nothing(inputs, out):
    assert survive(inputs, out, kills=3, ranks=1, seed=1, epochs=2) >= 2


def test_sigkill_changes_nothing_on_two_ranks(inputs, out):
    assert survive(inputs, out, kills=1, ranks=2, seed=2, epochs=3, stages=["pretrain"]) == 1


@pytest.mark.parametrize("number, step", [(signal.SIGTERM, 1), (signal.SIGINT, 3), (signal.SIGTERM, 2)])
def test_a_signal_saves_and_stops(inputs, trained, out, monkeypatch, number, step):
    flags = [*pretrain_flags(inputs, out), "--epochs", 2]
    interrupt(monkeypatch, step, lambda run: signal.raise_signal(number))
    with pytest.raises(SystemExit, match=str(128 + number)):
        call(pretrain, *flags)
    assert saved(out, "pretrain", "last").info["step"] == step
    if step == 3:
        assert "1 of its 2 epochs" in refusal(finetune, *finetune_flags(out))
    call(pretrain, *flags)
    for name in ("best", "last"):
        assert not differing(saved(out, "pretrain", name).tensors, saved(trained, "pretrain", name).tensors)
    assert [row["loss"] for row in read_log(out / "pretrain")] == [
        row["loss"] for row in read_log(trained / "pretrain")
    ]


def test_ctrl_c_reaches_the_workers_too_and_a_second_job_is_refused(inputs, out):
    flags = [*pretrain_flags(inputs, out), "--epochs", 500, "--workers", 2]
    job = subprocess.Popen(
        command_line("pretrain.py", *flags), stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    try:
        next(line for line in job.stderr if "epoch 1:" in line)
        assert "another job is writing" in refusal(pretrain, *flags)
        os.killpg(job.pid, signal.SIGINT)
        log = job.communicate(timeout=60)[1]
    finally:
        job.kill()
    assert job.returncode == 130 and "Stopped" in log and "Traceback" not in log
    assert saved(out, "pretrain", "last").info["step"] >= 2


def test_saves_come_by_time(inputs, out, monkeypatch):
    interrupt(monkeypatch, 3, crash)
    with pytest.raises(ZeroDivisionError):
        call(pretrain, *pretrain_flags(inputs, out), "--batch-size", 2, "--save-minutes", 0)
    assert saved(out, "pretrain", "last").info["step"] == 2  # of the 4 in an epoch


def test_a_finished_run_is_never_overwritten(inputs, trained, tmp_path):
    def state():
        return {path: path.stat().st_mtime_ns for path in trained.glob("*/*.safetensors")}

    before, flags = state(), [*pretrain_flags(inputs, trained), "--epochs", 2]
    call(pretrain, *flags)
    assert "lr was 0.001, now 0.01" in refusal(pretrain, *flags, "--lr", 0.01)
    assert "epochs was 2, now 1" in refusal(finetune, *finetune_flags(trained))
    data = shutil.copytree(inputs / "data", tmp_path / "data")
    call(pretrain, *flags, "--data", data)  # the same data in another place
    (data / "train.csv").write_text((data / "train.csv").read_text().replace("rain ", "snow "))
    assert "data's checksum" in refusal(pretrain, *flags, "--data", data)
    assert state() == before


@pytest.mark.parametrize("trouble, cause", [("disk", "No space left"), ("nan", "not finite")])
def test_trouble_leaves_the_last_good_checkpoint(inputs, trained, out, monkeypatch, trouble, cause):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    flags = [*pretrain_flags(inputs, out), "--epochs", 2]
    with monkeypatch.context() as patch:
        actions = {
            "disk": lambda run: patch.setattr(os, "fsync", full),
            "nan": lambda run: run.model.log_tau.data.fill_(torch.nan),
        }
        interrupt(patch, 3, actions[trouble])
        assert cause in refusal(pretrain, *flags)
    assert saved(out, "pretrain", "last").info["step"] == 2 and not list(out.glob("*/.*.partial"))
    call(pretrain, *flags)
    assert not differing(saved(out, "pretrain", "last").tensors, saved(trained, "pretrain", "last").tensors)


def test_a_write_is_whole_or_not_at_all(tmp_path, monkeypatch):
    files.write(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", crash)
    with pytest.raises(ZeroDivisionError):
        files.write(tmp_path / "file", "new")
    assert (tmp_path / "file").read_text() == "old"


def test_stage_2_notices_that_stage_1_was_redone(trained, out):
    shutil.copytree(trained / "finetune", out / "finetune")
    first = saved(trained, "pretrain")
    first.tensors["log_tau"] += 1
    info = {key: first.info[key] for key in ("stage", "identity", "lm", "parts")} | {"ancestors": [1]}
    checkpoint.write(out / "pretrain/best.safetensors", first.tensors, first.settings, **info)
    assert "stage 1's weights" in refusal(finetune, *finetune_flags(out), "--epochs", 2)
