"""The students' copy and the grader."""

import ast
import json
import re
import shutil
import textwrap

import pytest
from answers import OTHER_BODIES, OTHER_EDITS, WRONG
from grade import find_copy
from grade_functions import find_function
from grade_parts import PARTS
from grade_processes import NoAnswer
from handout import blank as without
from handout import body_lines
from helpers import ROOT, fork
from jobs import launch

NAMES = {part.name for part in PARTS}


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("course") / "copy"
    launch("course/handout.py", folder)
    return folder


def graded(script, results, *flags):
    """The total, and what is said of each part that lost its points."""
    job = launch(script, *flags, "--results", results)
    assert len(job.stdout + job.stderr) < 20_000
    found = json.loads(results.read_text())
    assert found["score"] == sum(test["score"] for test in found["tests"])
    lost = {}
    for test in found["tests"]:
        if not test["score"]:
            lost[test["name"][3:].replace(" ", "_")] = test["output"]
    return found["score"], lost


def test_the_copy_holds_no_solution_and_gets_no_points(blank, tmp_path):
    everything = "".join(file.read_text("utf-8") for file in blank.rglob("*") if file.is_file())
    pages = "".join(page.read_text("utf-8") for page in blank.glob("course/[1-5]*.md"))
    for part in PARTS:
        source = (ROOT / part.file).read_text("utf-8")
        body = source.splitlines()[body_lines(find_function(source, part.function))]
        code = [line.split("  #")[0].strip() for line in body]
        telling = [line for line in code if len(line) > 20]
        assert sum(line in everything for line in telling) <= len(telling) / 3, part.function
        assert part.function in pages
        ast.parse((blank / part.file).read_text("utf-8"))

    total, lost = graded("course/grade.py", tmp_path / "results.json", blank)
    assert total == 0 and lost.keys() == NAMES
    for part in PARTS:
        assert f"write {part.function}" in lost[part.name]


def test_answers_in_another_style_get_full_marks_in_a_students_copy(blank, tmp_path):
    """The marks come from the real code's answers, so that gets full marks too."""
    copy = shutil.copytree(blank, tmp_path / "copy")
    for part in PARTS:
        source = (copy / part.file).read_text("utf-8")
        function = find_function(source, part.function)
        indent = " " * function.body[0].col_offset
        lines = source.splitlines(keepends=True)
        body = textwrap.dedent(OTHER_BODIES[part.name])
        lines[body_lines(function)] = [textwrap.indent(body, indent)]
        (copy / part.file).write_text("".join(lines), "utf-8")
    for file, old, new in OTHER_EDITS:
        (copy / file).write_text((copy / file).read_text("utf-8").replace(old, new), "utf-8")

    assert graded(copy / "grade.py", tmp_path / "results.json") == (100, {})


def test_no_wrong_answer_that_a_page_warns_of_gets_points():
    assert launch("tests/answers.py", 5).stdout == ""


def test_a_mistake_costs_only_its_own_part_even_if_others_build_on_it(tmp_path):
    wrong = {part.name: part for later in PARTS for part in later.builds_on}
    del wrong["the_adapter"]
    edits = [(part.file, *next(iter(WRONG[part.name].values()))) for part in wrong.values()]
    edits.append(("evaluate.py", "for word in hypothesis:", "while word := print('on') or 'a':"))
    fork(tmp_path / "submission/hand-in/copy", *edits)

    flags = [tmp_path / "submission", "--seed", 5, "--seconds", 6]
    total, lost = graded("course/grade.py", tmp_path / "results.json", *flags)
    assert lost.keys() == {*wrong, "rouge"}, lost
    assert total == sum(part.points for part in PARTS if part.name not in lost)
    assert lost["rouge"] == "it took over 6 seconds"


def test_a_submission_without_one_copy_gets_results_that_say_so(tmp_path):
    job = launch("course/grade.py", tmp_path, "--results", tmp_path / "results.json", check=False)
    found = json.loads((tmp_path / "results.json").read_text())
    assert job.codes() == [1] and found["score"] == 0 and "no pretrain.py" in found["output"]

    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "pretrain.py").touch()
    with pytest.raises(NoAnswer, match="several copies, such as new and old"):
        find_copy(tmp_path)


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
