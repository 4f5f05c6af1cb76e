"""The students' copy and the grader."""

import ast
import json
import re
import shutil
import pytest
from grade import PARTS
from handout import blank as without
from handout import body_lines
from helpers import ROOT, fork
from jobs import launch

NAMES = {part.check.__name__ for part in PARTS}


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    launch("tests/handout.py", folder := tmp_path_factory.mktemp("course") / "copy")
    return folder


def graded(script, results, *flags):
    """The total, and what is said of each part that lost its points."""
    launch(script, *flags, "--results", results)
    found = json.loads(results.read_text())
    assert found["score"] == sum(test["score"] for test in found["tests"])
    return found["score"], {x["name"][3:].replace(" ", "_"): x["output"] for x in found["tests"] if not x["score"]}


def test_the_copy_holds_no_solution_and_gets_no_points(blank, tmp_path):
    everything = "".join(file.read_text("utf-8") for file in blank.rglob("*") if file.is_file())
    for file, name in (function.split("::") for part in PARTS for function in part.functions):
        source = (ROOT / file).read_text("utf-8")
        body = [line.split("  #")[0].strip() for line in source.splitlines()[body_lines(source, name)[0]]]
        assert max(map(len, body)) > 30 and not [line for line in body if len(line) > 40 and line in everything]
        assert name in "".join(page.read_text("utf-8") for page in blank.glob("course/[1-5]*.md"))
        ast.parse((blank / file).read_text("utf-8"))
    total, lost = graded("tests/grade.py", tmp_path / "results.json", blank)
    assert total == 0 and lost.keys() == NAMES and all("NotImplementedError" in why for why in lost.values())


def test_the_real_code_gets_full_marks_in_a_students_copy(blank, tmp_path):
    copy = shutil.copytree(blank, tmp_path / "copy")
    for file in {function.split("::")[0] for part in PARTS for function in part.functions}:
        shutil.copy(ROOT / file, copy / file)
    assert graded(copy / "grade.py", tmp_path / "results.json") == (100, {})


# Each part is wrong in one copy and right in the other, so it depends on no other part that is in the first.
WRONG = [
    {
        "the_mlp": ("model.py", "nn.ReLU(), ", ""),
        "a_temporal_block": ("model.py", "[range(t - 4) for t in lengths]", "[range(2, t - 2) for t in lengths]"),
        "the_mapper_in_the_network": ("model.py", "in (V, D_hat) if", "in (D_hat, V) if"),
        "equation_2": ("pretrain.py", "(D_hat.float() - D).square().sum(1)", "(D_hat - D).square().mean(1)"),
        "gathering_from_two_ranks": ("support/ranks.py", "torch.cat(parts)", "torch.cat(parts[::-1])"),
        "lora": ("model.py", "update, alpha=self.scale", "update"),
        "corpus_bleu": ("evaluate.py", 'hyp_length, ref_length, "exp"', 'hyp_length, hyp_length, "exp"'),
    },
    {
        "average_pooling": ("model.py", "/ mask.sum(1, keepdim=True)", "/ mask.shape[1]"),
        "the_adapter": ("model.py", "range(-8, 4 * math.ceil(T / 4) + 8)", "range(4 * math.ceil(T / 4) + 16)"),
        "the_kl_variant": ("pretrain.py", "D.shape[1] * (D.softmax(1)", "(D.softmax(1)"),
        "equation_5": ("pretrain.py", "F.cross_entropy(logits.T, own)", "F.cross_entropy(logits, own)"),
        "the_gradient_of_gathering": ("support/ranks.py", "dist.all_reduce(grad)", "pass"),
        "equation_7": ("finetune.py", "(labels != IGNORE).sum()[None]", "torch.tensor([labels.numel()])"),
        "rouge": ("evaluate.py", "    for word in hypothesis:\n", "    while word := 'for ever':\n"),
        "the_permutation_test": ("evaluate.py", "abs(a[key] - b[key]) >=", "a[key] - b[key] >="),
    },
]


@pytest.mark.parametrize("wrong", WRONG)
def test_a_wrong_answer_loses_the_points_of_its_own_part(tmp_path, wrong):
    assert {*WRONG[0], *WRONG[1]} == NAMES
    copy = fork(tmp_path / "copy", *wrong.values())
    total, lost = graded("tests/grade.py", tmp_path / "results.json", copy, "--seed", 5, "--seconds", 10)
    assert lost.keys() == wrong.keys(), lost
    assert total == sum(part.points for part in PARTS if part.check.__name__ not in wrong)
    assert lost.get("rouge", "it took over 10 seconds") == "it took over 10 seconds"


def test_each_experiment_needs_only_the_assignments_so_far(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(inputs, "runs/demo")
    for n in (2, 3, 4):
        copy = without(fork(tmp_path / str(n)), [part for part in PARTS if part.assignment > n])
        page = next(ROOT.glob(f"course/{n}-*.md")).read_text("utf-8")
        if n < 4:
            [flags] = re.findall(r"(?m)^python pretrain.py (.*)", page)
            launch(copy / "pretrain.py", *flags.split(), "--epochs", 1, "--no-imagenet")
    (copy / "fit.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1].replace("range(60)", "range(2)"))
    assert len(launch(copy / "fit.py").stdout.splitlines()) == 3
