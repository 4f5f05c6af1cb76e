"""Nothing is lost: not to a signal, a second job, other settings, a full disk or a NaN."""

import errno
import os
import shutil
import signal
import time

import pytest
import torch
from helpers import (
    batches,
    call,
    clips_of,
    differing,
    finetune_flags,
    fork,
    pretrain_flags,
    refusal,
    saved,
)
from jobs import Job
from kills import assert_kills_change_nothing

import finetune
import pretrain
from model import Config
from support import files
from support.files import read_log
from support.reading import workers
from support.runs.state import State


def interrupt(monkeypatch, step, action):
    """Call `action(state)` once, when that step has changed the weights."""
    record, fired = State.end_step, []

    def then(state, *args):
        if state.step + 1 == step and not fired:
            fired.append(step)
            action(state)
        record(state, *args)

    monkeypatch.setattr(State, "end_step", then)


def crash(run):
    raise ZeroDivisionError


def test_sigkill_changes_nothing(inputs, out):
    assert_kills_change_nothing(inputs, out, kills=3, ranks=1, seed=1, epochs=2, real=False)


def test_sigkill_changes_nothing_on_two_ranks(inputs, out):
    assert_kills_change_nothing(
        inputs, out, kills=1, ranks=2, seed=2, epochs=3, stages=["pretrain"], real=False
    )


@pytest.mark.parametrize(
    "number, step", [(signal.SIGTERM, 1), (signal.SIGINT, 3), (signal.SIGTERM, 2)]
)
def test_a_signal_saves_and_stops(inputs, trained, out, monkeypatch, number, step):
    flags = [*pretrain_flags(inputs, out), "--epochs", 2]
    interrupt(monkeypatch, step, lambda run: signal.raise_signal(number))
    with pytest.raises(SystemExit, match=str(128 + number)):
        call(pretrain, *flags)
    assert saved(out, "pretrain", "last").header.progress.step == step
    if step == 3:
        assert "1 of its 2 epochs" in refusal(finetune, *finetune_flags(out))
    call(pretrain, *flags)
    for name in ("best", "last"):
        assert not differing(
            saved(out, "pretrain", name).tensors, saved(trained, "pretrain", name).tensors
        )
    assert [row["loss"] for row in read_log(out / "pretrain")] == [
        row["loss"] for row in read_log(trained / "pretrain")
    ]


@pytest.mark.parametrize("ranks, real", [(1, False), (2, False), (2, True)])
def test_a_signal_to_ranks_and_workers_is_saved_in_time_and_a_second_job_refused(
    inputs, out, ranks, real
):
    """Slurm signals every process. torchrun passes it on, and kills its ranks 30 seconds later."""
    flags = [
        *pretrain_flags(inputs, out),
        "--epochs",
        500,
        "--batch-size",
        2,
        "--image-size",
        64,
        "--workers",
        2,
    ]
    with Job("pretrain.py", *flags, ranks=ranks, real=real) as job:
        job.wait("Starting from")
        while (
            len(job.everything()) < 3 * ranks + real and None in job.codes()
        ):  # until the workers run
            time.sleep(0.01)
        time.sleep(0.1)
        job.kill(
            job.everything()[-1:] if real else job.everything(),
            signal.SIGTERM if ranks > 1 else signal.SIGINT,
        )
        assert job.wait(seconds=29)
    assert job.codes() == ([1] if real else [143] * 2 if ranks > 1 else [130])
    assert "Stopped" in job.stderr and (
        "SignalException" in job.stderr if real else "Traceback" not in job.stderr
    )
    assert saved(out, "pretrain", "last").header.progress.step >= 1
    if ranks == 1:
        with Job("pretrain.py", *flags) as job:
            job.wait("Starting from")
            assert "another job is writing" in refusal(pretrain, *flags)


def test_a_worker_outlasts_a_signal_that_comes_as_it_starts(inputs, monkeypatch):
    ignore_signals = workers.ignore_signals

    def too_late(worker_id):
        os.kill(os.getpid(), signal.SIGTERM)
        ignore_signals(worker_id)

    monkeypatch.setattr(workers, "ignore_signals", too_late)
    [batch] = batches(clips_of(inputs / "data"), 8, Config(image_size=32), workers=1)
    assert len(batch.lengths) == 8


def test_a_signal_in_the_dev_pass_on_two_ranks_keeps_the_epoch(trained, out):
    """The first rank has the signal while it waits for the second, whose share takes minutes."""
    slow = "        import sys, time\n"
    slow += "        time.sleep(ranks.RANK and sys.stderr.write('waiting\\n') * 30)\n"
    source = fork(
        out / "fork",
        ("translate.py", "        results: dict[Entry", slow + "        results: dict[Entry"),
    )
    flags = [
        *finetune_flags(out),
        "--checkpoint",
        trained / "pretrain/best.safetensors",
        "--workers",
        2,
    ]
    with Job(source / "finetune.py", *flags, ranks=2) as job:
        job.wait("waiting")
        time.sleep(1)
        job.kill(job.everything(), signal.SIGTERM)
        assert job.wait(seconds=29)
    stopped = saved(out, "finetune", "last")
    assert job.codes() == [143, 143] and (stopped.header.progress.step, stopped.header.epoch) == (
        2,
        0,
    ), job.stderr
    call(finetune, *flags)
    assert (
        not differing(stopped.tensors, saved(out, "finetune", "last").tensors)
        and read_log(out / "finetune")[0]["lr"] < 1e-3
    )


def test_saves_come_by_time(inputs, out, monkeypatch):
    interrupt(monkeypatch, 3, crash)
    with pytest.raises(ZeroDivisionError):
        call(pretrain, *pretrain_flags(inputs, out), "--batch-size", 2, "--save-minutes", 0)
    assert saved(out, "pretrain", "last").header.progress.step == 2  # of the 4 in an epoch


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
    assert saved(out, "pretrain", "last").header.progress.step == 2 and not list(
        out.glob("*/.*.partial")
    )
    call(pretrain, *flags)
    assert not differing(
        saved(out, "pretrain", "last").tensors, saved(trained, "pretrain", "last").tensors
    )


def test_a_write_is_whole_or_not_at_all(tmp_path, monkeypatch):
    files.write(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", crash)
    with pytest.raises(ZeroDivisionError):
        files.write(tmp_path / "file", "new")
    assert (tmp_path / "file").read_text() == "old"
