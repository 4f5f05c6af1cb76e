"""The benchmark runs, at toy size. Nothing here looks at a time."""

import json
import pytest
from jobs import launch
from benchmarks import run, synthetic
from benchmarks.measure import Bench


def test_the_command_prints_a_ratio():
    found = json.loads(launch("benchmarks/run.py", "--tiny", "--json", "--only", "load", real=True).stdout)["load"]
    assert found["ratio"] == pytest.approx(found["ours"] / found["baseline"])


def test_both_sides_of_every_row_do_the_same_work(tmp_path, monkeypatch):
    (tmp_path / "plan.json").write_text(json.dumps({"image_size": 32, "mllm": "tiny"}))
    synthetic.write_mbart(
        tmp_path / "lm", {"d_model": 32, "layers": 1, "attention_heads": 2, "ffn_dim": 32, "vocab": 2400}
    )
    monkeypatch.setattr(run, "measure", lambda folder, key, side: Bench(folder, key, side == "ours").run())
    rows = {}
    for key, (lengths, *_) in run.workloads(tiny=True).items():
        if not key.startswith("load") and not key.endswith("16gb"):
            synthetic.write_dataset(tmp_path / key, {"train": lengths, "dev": [2, 3]}, (32, 32))
            rows[key] = run.row(tmp_path, key, lengths, {"float32": 1e12, "mixed": 1e12})
    assert rows["evaluate"]["same_tokens"] and all(f"`{key}`" in run.table(rows) for key in rows)
