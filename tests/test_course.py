"""The students' copy and the grader."""

import ast
import json
import re
import shutil

import pytest
from grade_parts import PARTS
from handout import blank as without
from handout import body_lines, find_function
from helpers import ROOT, fork
from jobs import launch

NAMES = {part.check.__name__ for part in PARTS}


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    launch("course/handout.py", folder := tmp_path_factory.mktemp("course") / "copy")
    return folder


def graded(script, results, *flags):
    """The total, and what is said of each part that lost its points."""
    launch(script, *flags, "--results", results)
    found = json.loads(results.read_text())
    assert found["score"] == sum(test["score"] for test in found["tests"])
    return found["score"], {
        x["name"][3:].replace(" ", "_"): x["output"] for x in found["tests"] if not x["score"]
    }


def test_the_copy_holds_no_solution_and_gets_no_points(blank, tmp_path):
    everything = "".join(file.read_text("utf-8") for file in blank.rglob("*") if file.is_file())
    for file, name in (part.function.split("::") for part in PARTS):
        source = (ROOT / file).read_text("utf-8")
        body = [
            line.split("  #")[0].strip()
            for line in source.splitlines()[body_lines(find_function(source, name))]
        ]
        telling = [line for line in body if len(line) > 20]
        assert sum(line in everything for line in telling) <= len(telling) / 3, name
        assert name in "".join(page.read_text("utf-8") for page in blank.glob("course/[1-5]*.md"))
        ast.parse((blank / file).read_text("utf-8"))
    total, lost = graded("course/grade.py", tmp_path / "results.json", blank)
    assert (
        total == 0
        and lost.keys() == NAMES
        and all("NotImplementedError" in why for why in lost.values())
    )


def test_the_real_code_gets_full_marks_in_a_students_copy(blank, tmp_path):
    copy = shutil.copytree(blank, tmp_path / "copy")
    for file in {part.function.split("::")[0] for part in PARTS}:
        shutil.copy(ROOT / file, copy / file)
    assert graded(copy / "grade.py", tmp_path / "results.json") == (100, {})


# Each part is wrong in one copy and right in the other. So it depends on no part beside it.
WRONG = [
    {
        "the_mlp": ("model.py", "nn.ReLU(),", ""),
        "a_temporal_block": ("model.py", "F.max_pool1d", "F.avg_pool1d"),
        "the_mapper_in_the_network": (
            "model.py",
            "torch.cat(features,",
            "torch.cat(features[::-1],",
        ),
        "equation_2": ("pretrain.py", "square().sum(dim=1)", "square().mean(dim=1)"),
        "gathering_from_two_ranks": (
            "support/ranks.py",
            "cat(rows_by_rank)",
            "cat(rows_by_rank[::-1])",
        ),
        "lora": ("course/lora.py", "self.scale * ", ""),
        "corpus_bleu": ("evaluate.py", "round(reference_length)", "round(hypothesis_length)"),
    },
    {
        "average_pooling": ("model.py", "total / real_steps", "total / mask.shape[1]"),
        "the_adapter": ("model.py", "[repeat_edges(clip) for", "[repeat_edges(clip.flip(0)) for"),
        "the_kl_variant": ("pretrain.py", "D.shape[1] * divergences", "divergences"),
        "equation_5": ("pretrain.py", "cross_entropy(logits.T, own)", "cross_entropy(logits, own)"),
        "the_gradient_of_gathering": ("support/ranks.py", "dist.all_reduce(total)", "pass"),
        "equation_7": ("finetune.py", "(labels != IGNORE).sum()", "torch.tensor(labels.numel())"),
        "rouge": ("evaluate.py", "    for word in hypothesis:", "    while word := 'for ever':"),
        "the_permutation_test": (
            "support/scoring/significance.py",
            "abs(first[name] - second[name])",
            "first[name] - second[name]",
        ),
    },
]


@pytest.mark.parametrize("wrong", WRONG)
def test_a_wrong_answer_loses_the_points_of_its_own_part(tmp_path, wrong):
    assert {*WRONG[0], *WRONG[1]} == NAMES
    copy = fork(tmp_path / "copy", *wrong.values())
    total, lost = graded(
        "course/grade.py", tmp_path / "results.json", copy, "--seed", 5, "--seconds", 10
    )
    assert lost.keys() == wrong.keys(), lost
    assert total == sum(part.points for part in PARTS if part.check.__name__ not in wrong)
    assert lost.get("rouge", "it took over 10 seconds") == "it took over 10 seconds"


def test_each_experiment_needs_only_the_assignments_so_far(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(inputs, "runs/demo")
    for n in (2, 3, 4):
        copy = fork(tmp_path / str(n))
        without(copy, [part for part in PARTS if part.assignment > n])
        page = next(ROOT.glob(f"course/{n}-*.md")).read_text("utf-8")
        if n < 4:
            [flags] = re.findall(r"(?m)^python pretrain.py (.*)", page)
            launch(copy / "pretrain.py", *flags.split(), "--epochs", 1, "--no-imagenet")
    (copy / "fit.py").write_text(
        re.search(r"(?s)```python\n(.*?)```", page)[1].replace("range(60)", "range(2)")
    )
    assert len(launch(copy / "fit.py").stdout.splitlines()) == 3
