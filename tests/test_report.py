import html
import json
import re
import shutil

import numpy as np
from helpers import call, clips_of, finetune_flags, pretrain_flags, refusal, texts_of
from PIL import Image

import evaluate
import finetune
import pretrain
from benchmarks import synthetic
from support.scoring.report import marked


def test_differences_are_marked():
    assert marked(["a", "x", "y", "c"], ["a", "b", "c"], " ") == {
        "Reference": [(True, "a"), (False, "b"), (True, "c")],
        "Translation": [(True, "a"), (False, "x y"), (True, "c")],
    }


def test_the_page_is_complete_self_contained_and_escaped(inputs, trained, out):
    data, hostile = (
        shutil.copytree(inputs / "data", out / "data"),
        "<script>alert(1)</script> 你好 {{7*7}} & more words",
    )
    shutil.copytree(data / "test1", data / '"><img onerror=x>')
    synthetic.write_table(
        data / "test.csv", [("test0", hostile), ('"><img onerror=x>', "rain"), ("gone", "snow")]
    )
    flags = [
        "--out",
        out,
        "--checkpoint",
        trained / "finetune/best.safetensors",
        "--data",
        data,
        "--max-new-tokens",
        6,
    ]
    assert "test.csv row 4" in refusal(evaluate, *flags)  # a test clip is never dropped silently
    call(evaluate, *flags, "--augmentation", "--skip-bad-clips")
    page, found = (
        (out / "eval/test.html").read_text("utf-8"),
        json.loads((out / "eval/test.json").read_text()),
    )
    assert found["skipped"] == ["gone"] and "1 unusable" in page
    assert (
        (out / "eval/test.ref.txt").read_text("utf-8").startswith(f"test0\t{hostile}\n")
    )  # not decoded token ids
    assert "<script" not in page and "<img onerror" not in page and html.escape(hostile) in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="(.*?)"', page))
    assert page.count("<polyline") == 8 and page.count("<td ") == 3 * 3
    assert texts_of(out, clips_of(inputs / "data", "test")[0])[0] in page
    assert all(
        part in page
        for part in ["Best", "Typical", "Worst", "augmentation", f"{found['rouge_l']:.2f}"]
    )


def test_a_damaged_stage_1_costs_only_its_curves(trained, out):
    shutil.copytree(trained, out, dirs_exist_ok=True)
    (out / "pretrain/last.safetensors").write_text("damaged")
    call(evaluate, "--out", out, "--max-new-tokens", 4)
    assert (out / "eval/test.html").read_text("utf-8").count("<polyline") == 4


def test_the_page_stays_small_for_1000_clips(trained, out):
    for name, T in (("long", 8), ("short", 1)):
        (out / name).mkdir()
        for t in range(T):  # noise, which no JPEG can compress
            Image.fromarray(
                np.random.default_rng(t).integers(256, size=(210, 210, 3), dtype=np.uint8)
            ).save(out / name / f"{t}.bmp")
    sentences = ["a rain in the north today snow wind south"] * 3 + ["x"] * 994 + ["x"] * 3
    names = ["long" if i < 3 or 498 <= i <= 500 or i >= 997 else "short" for i in range(1000)]
    for i, name in enumerate(names):
        (out / f"clip{i}").symlink_to(name)
    synthetic.write_table(out / "test.csv", [(f"clip{i}", sentences[i]) for i in range(1000)])
    flags = [
        "--checkpoint",
        trained / "finetune/best.safetensors",
        "--max-new-tokens",
        3,
        "--beams",
        1,
        "--augmentation",
    ]
    call(evaluate, "--out", out, "--data", out, *flags)
    page = (out / "eval/test.html").read_bytes()
    assert page.count(b"<img ") == (9 + 4) * 8 and len(page) < 5e6


def test_a_stage_1_that_stage_2_passed_by_has_no_curves(inputs, trained, out, capsys):
    source = ["--init-from", trained / "finetune/best.safetensors"]
    call(pretrain, *pretrain_flags(inputs, out), *source)
    data = ["--data", inputs / "data", "--lang", "de"]
    call(finetune, *finetune_flags(out), *data, *source)
    assert "pretrain is not used" in capsys.readouterr().err
    call(evaluate, "--out", out, "--max-new-tokens", 4)
    page = (out / "eval/test.html").read_text("utf-8")
    assert "<polyline" in page and "After stage 1" not in page

    # Nor can that run pass for one that began from this stage 1.
    assert "it began with --init-from" in refusal(finetune, *finetune_flags(out))
