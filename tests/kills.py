"""Kill the stages at random moments, rerun each, and compare with a run that was left alone.

python tests/kills.py [--kills 30] [--ranks 2] [--seed 0]
"""

import argparse
import random
import shutil
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from helpers import (
    describe_flags,
    differing,
    finetune_flags,
    pretrain_flags,
    saved,
    write_inputs,
)
from jobs import Job

from support.files import read_log


def attempt(line, kill_after=None, rng=None, **options):
    """Run a command, and perhaps SIGKILL it at work. Returns its seconds, or None if killed."""
    with Job(*line, CUDA_VISIBLE_DEVICES="", **options) as job:
        job.wait("Starting from", "describing")
        started = time.monotonic()
        if not job.wait(seconds=kill_after or 900):
            everything = job.everything()
            ranks = everything[:-1] if job.real else everything
            job.kill(
                [rng.choice(ranks)] if len(ranks) > 1 and rng.random() < 0.5 else everything
            )  # a rank, or all
            assert job.wait(seconds=120)
            return None if any(job.codes()) else time.monotonic() - started
        assert not any(job.codes()), job.stderr
    return time.monotonic() - started


def result(out, stage):
    if stage == "describe":
        with closing(sqlite3.connect(out / "descriptions/descriptions.sqlite")) as db:
            return [
                db.execute(f"SELECT * FROM {table} ORDER BY 1").fetchall()
                for table in ("frames", "features", "clips")
            ]
    log = [
        {key: value for key, value in row.items() if key != "train_seconds"}
        for row in read_log(out / stage)
    ]
    dev = [
        (row["step"], [value for key, value in row.items() if key.startswith("dev")]) for row in log
    ]
    return dev, saved(out, stage).header.score


def assert_kills_change_nothing(
    inputs,
    folder,
    kills,
    ranks,
    seed,
    epochs,
    stages=("describe", "pretrain", "finetune"),
    real=True,
):
    """Each stage is killed at least once while it runs, and must end as if it had not been."""
    rng, hits, run = random.Random(seed), 0, partial(attempt, ranks=ranks, real=real)
    for stage in stages:
        lines = []
        for out in (folder / "calm", folder / "killed"):
            training = ["--epochs", epochs, "--save-minutes", 0.005]
            flags = {
                "describe": [
                    *describe_flags(inputs, out),
                    "--batch-size",
                    2,
                    "--max-new-tokens",
                    4 * epochs,
                ],
                "pretrain": [
                    *pretrain_flags(inputs, out),
                    *training,
                    *["--descriptions-from", inputs] * ("describe" not in stages),
                ],
                "finetune": [*finetune_flags(out), *training],
            }
            lines.append([f"{stage}.py", *flags[stage]])
        seconds, each = run(lines[0]), kills // len(stages)
        if each:
            # A busy machine may have slowed the calm run, so that this one ends before its kill.
            while took := run(lines[1], rng.uniform(0, 1.3 * seconds / (each + 1)), rng):
                seconds = took
                shutil.rmtree(folder / "killed" / stage.replace("describe", "descriptions"))
            hits += 1
        for _ in range(each - 1):
            hits += run(lines[1], rng.uniform(0, 1.3 * seconds / (each + 1)), rng) is None
        run(lines[1])
        assert result(folder / "calm", stage) == result(folder / "killed", stage)
        for name in ("best", "last") if stage != "describe" else ():
            assert not differing(
                *(saved(folder / out, stage, name).tensors for out in ("calm", "killed"))
            )
        print(f"{stage}: identical after {hits} kills so far")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"kills": 30, "ranks": 1, "seed": 0, "epochs": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as name:
        write_inputs(Path(name))
        assert_kills_change_nothing(Path(name), Path(name), **vars(parser.parse_args()))
