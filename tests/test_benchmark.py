"""The benchmark runs, at toy size. Nothing here looks at a time."""

import json

import numpy as np
import pytest
from jobs import launch

from benchmarks import run, switches, synthetic
from benchmarks.measure import Bench


def test_the_command_prints_a_ratio():
    job = launch("benchmarks/run.py", "--tiny", "--json", "--only", "load", "--rounds", 1)
    found = json.loads(job.stdout)["load"]
    assert found["ratio"] == pytest.approx(found["ours"] / found["baseline"])


def test_both_sides_of_every_row_do_the_same_work(tmp_path, monkeypatch):
    (tmp_path / "plan.json").write_text(
        json.dumps({"image_size": 32, "mllm": "tiny", "precision": "auto"})
    )
    synthetic.write_mbart(
        tmp_path / "lm",
        {"d_model": 32, "layers": 1, "attention_heads": 2, "ffn_dim": 32, "vocab": 2400},
    )
    monkeypatch.setattr(
        run,
        "measure",
        lambda folder, key, side, *share: Bench(folder, key, side == "ours", *share).run(),
    )
    rows = {}
    for key, (lengths, *_) in run.workloads(tiny=True).items():
        if not key.startswith("load") and not key.endswith(("16gb", "long")):
            synthetic.write_dataset(tmp_path / key, {"train": lengths, "dev": [2, 3]}, (32, 32))
            rows |= run.rows_for(
                tmp_path, key, lengths, {"float32": 1e12, "mixed": 1e12}, 1 + (key == "evaluate")
            )
    assert rows["evaluate"]["same_tokens"] and all(
        f"`{key}`" in run.table(rows, "CPU") for key in rows
    )
    hours = run.projected_hours(rows)["finetune"]["ours"]
    assert (
        hours > 200 * 827_354 / rows["finetune"]["ours"] / 3600
    )  # the dev passes and saves come on top
    ours, theirs = (Bench(tmp_path, "describe", side).run()["tokens"] for side in (True, False))
    assert ours == theirs != []

    tokens = {"describe": ours, "evaluate": Bench(tmp_path, "evaluate", True).run()["tokens"]}
    for name, trick in switches.TRICKS.items():  # each switch finds its name, and changes no token
        with switches.without(name):
            if trick.row in tokens:
                assert Bench(tmp_path, trick.row, True).run()["tokens"] == tokens[trick.row]


def test_lengths_follow_the_seed_and_the_real_distribution():
    draws = [run.workloads(False, seed)["pretrain"][0] for seed in range(60)]
    assert draws[0] == run.workloads(False, 0)["pretrain"][0] != draws[1]
    assert (
        np.mean(draws) == pytest.approx(103.7, abs=2)
        and np.min(draws) >= 16
        and 200 < np.max(draws) <= 272
    )


def test_the_ratio_is_over_all_rounds_and_the_spread_of_each():
    ours, theirs = (
        [{"frames": n, "seconds": s} for s in times] for n, times in ((8, [1, 3]), (4, [2, 4]))
    )
    assert run.compare(ours, theirs) == {
        "ours": 4,
        "baseline": 8 / 6,
        "ratio": 3,
        "spread": [8 / 3, 4],
    }
