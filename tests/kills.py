"""Kill the three stages at random moments, rerun each command, and compare with a run that was left alone.

python tests/kills.py [--kills 30] [--ranks 2] [--seed 0]
"""

import argparse
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from helpers import command_line, describe_flags, differing, finetune_flags, pretrain_flags, saved, write_inputs  # noqa: E402

from support.files import read_log  # noqa: E402


def attempt(line, kill_after=None, rng=None):
    """Run a command, and perhaps SIGKILL it some seconds into its work. Returns its seconds, or None if killed."""
    process = subprocess.Popen(line, stderr=subprocess.PIPE, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    log = b""
    while not (b"Starting from" in log or b"describing" in log) and (more := process.stderr.read1()):
        log += more
    started = time.monotonic()
    try:
        log += process.communicate(timeout=kill_after)[1]
    except subprocess.TimeoutExpired:
        ranks = psutil.Process(process.pid).children() if "torch.distributed.run" in line else []
        everything = [*ranks, psutil.Process(process.pid)]
        for victim in [rng.choice(ranks)] if ranks and rng.random() < 0.5 else everything:  # one rank, or the whole job
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        process.communicate(timeout=120)  # returns once every rank has ended
        return None if process.returncode else time.monotonic() - started
    assert process.returncode == 0, log.decode()
    return time.monotonic() - started


def result(out, stage):
    if stage == "describe":
        with closing(sqlite3.connect(out / "descriptions/descriptions.sqlite")) as db:
            return [
                db.execute(f"SELECT * FROM {table} ORDER BY 1").fetchall() for table in ("frames", "features", "clips")
            ]
    log = [{key: value for key, value in row.items() if key != "train_seconds"} for row in read_log(out / stage)]
    dev = [(row["step"], [value for key, value in row.items() if key.startswith("dev")]) for row in log]
    return dev, saved(out, stage).info["score"]


def survive(inputs, folder, kills, ranks, seed, epochs, stages=("describe", "pretrain", "finetune")):
    """Returns how many kills hit a running stage."""
    rng, hits = random.Random(seed), 0
    for stage in stages:
        lines = []
        for out in (folder / "calm", folder / "killed"):
            training = ["--epochs", epochs, "--save-minutes", 0.005]
            flags = {
                "describe": [*describe_flags(inputs, out), "--batch-size", 2, "--max-new-tokens", 4 * epochs],
                "pretrain": [
                    *pretrain_flags(inputs, out),
                    *training,
                    *["--descriptions-from", inputs] * ("describe" not in stages),
                ],
                "finetune": [*finetune_flags(out), *training],
            }
            lines.append(command_line(f"{stage}.py", *flags[stage], ranks=ranks))
        seconds, each = attempt(lines[0]), kills // len(stages)
        for _ in range(each):
            hits += attempt(lines[1], rng.uniform(0, 1.3 * seconds / (each + 1)), rng) is None
        attempt(lines[1])
        assert result(folder / "calm", stage) == result(folder / "killed", stage)
        for name in ("best", "last") if stage != "describe" else ():
            assert not differing(*(saved(folder / run, stage, name).tensors for run in ("calm", "killed")))
        print(f"{stage}: identical after {hits} kills so far")
    return hits


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"kills": 30, "ranks": 1, "seed": 0, "epochs": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as name:
        write_inputs(Path(name))
        survive(Path(name), Path(name), **vars(parser.parse_args()))
