"""The course's grader. It compares the results of a student's functions with the right ones.

python grade.py [--assignment 1]                      in a student's copy, on the public inputs
python course/grade.py COPY --results results.json    in the project, on new inputs
"""

import functools
import importlib
import json
import secrets
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from grade_parts import PARTS, Part
from grade_processes import NoAnswer, Numbers, run

HERE = Path(__file__).resolve().parent
PUBLIC_ANSWERS = HERE / "expected.json"  # only a student's copy has it
PUBLIC_SEED = 0
REAL_CODE_SECONDS = 60


@dataclass(frozen=True)
class Options:
    copy: tyro.conf.Positional[Path] = HERE
    """The folder of a student's copy."""
    assignment: Literal[1, 2, 3, 4, 5] | None = None
    """Grade only this one."""
    seconds: float = 30.0
    """The time limit of each part."""
    seed: int | None = None
    """Repeat the grading that had this seed."""
    results: Path | None = None
    """Write Gradescope's JSON to this file."""


@dataclass(frozen=True)
class Mark:
    """One of the "tests" of Gradescope's JSON."""

    name: str
    score: int
    max_score: int
    output: str


class Mistake(Exception):
    """The student's numbers differ from the right ones."""


def answer(part: Part, source: Path, seed: int, seconds: float = REAL_CODE_SECONDS) -> Numbers:
    """The numbers that the code in `source` gives for a part."""
    rng = np.random.default_rng([seed, PARTS.index(part)])
    return run(functools.partial(part.check, rng), source, seconds)


def right_answer(part: Part, seed: int) -> Numbers:
    if PUBLIC_ANSWERS.exists():
        return json.loads(PUBLIC_ANSWERS.read_text())[part.name]
    try:
        return answer(part, HERE.parent, seed)
    except NoAnswer as error:
        sys.exit(f"error: the real code fails {part.name} ({error}), so nothing was graded.")


def compare(found: Numbers, right: Numbers, tolerance: float) -> None:
    """Raise the first difference."""
    for name in right:
        shape = np.shape(found.get(name))
        if name not in found or shape != np.shape(right[name]):
            raise Mistake(f"{name}: expected the shape {np.shape(right[name])}, not {shape}")
        if not np.allclose(found[name], right[name], rtol=1e-3, atol=tolerance):
            largest = np.abs(np.subtract(found[name], right[name])).max()
            raise Mistake(f"{name}: off by up to {largest:.3g}")


def grade(parts: list[Part], copy: Path, seed: int, seconds: float) -> list[Mark]:
    found: dict[Part, Numbers] = {}
    failures: dict[Part, Exception] = {}
    for part in parts:
        try:
            found[part] = answer(part, copy, seed, seconds)
        except NoAnswer as error:
            failures[part] = error

    # Only now, so that the right answers were never in a process that ran the student's code.
    for part in found:
        try:
            compare(found[part], right_answer(part, seed), part.tolerance)
        except Mistake as error:
            failures[part] = error

    marks = []
    for part in parts:
        title = f"{part.assignment}. {part.name.replace('_', ' ')}"
        score = 0 if part in failures else part.points
        marks.append(Mark(title, score, part.points, str(failures.get(part, ""))))
    return marks


def main() -> None:
    args = tyro.cli(Options, description=__doc__, config=(tyro.conf.DisallowNone,))
    if not (args.copy / "model.py").is_file():
        sys.exit(f"error: {args.copy} has no model.py; name the folder of a student's copy.")
    importlib.import_module("torchvision")  # once, here, and not within each part's time

    seed = args.seed
    if PUBLIC_ANSWERS.exists():
        seed = PUBLIC_SEED
    elif seed is None:
        seed = 1 + secrets.randbelow(10**9)

    parts = [part for part in PARTS if args.assignment in (None, part.assignment)]
    marks = grade(parts, args.copy.resolve(), seed, args.seconds)
    for mark in marks:
        print(f"{mark.score:3} / {mark.max_score:<3}{mark.name:33}{mark.output}".rstrip())
    total = sum(mark.score for mark in marks)
    print(f"{total:3} / {sum(part.points for part in parts)}")

    if args.results:
        results = {
            "score": total,
            "tests": [asdict(mark) for mark in marks],
            "test_output_format": "text",
            "extra_data": {"seed": seed},
        }
        args.results.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
