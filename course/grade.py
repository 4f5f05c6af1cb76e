"""The course's grader. It compares the results of a student's functions with the right ones.

python grade.py [--assignment 1]                      in a student's copy, on the public inputs
python course/grade.py COPY --results results.json    in the project, on new inputs
"""

import importlib
import json
import secrets
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from grade_functions import replace_function
from grade_parts import PARTS, Part
from grade_processes import NoAnswer, Numbers, run

HERE = Path(__file__).resolve().parent
PUBLIC_ANSWERS = HERE / "expected.json"  # only a student's copy has it
PUBLIC_SEED = 0
REAL_CODE_SECONDS = 60
MAX_DEPTH = 3  # of the folders around a student's copy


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


def answer(
    part: Part,
    source: Path,
    seed: int,
    seconds: float = REAL_CODE_SECONDS,
    lent: Sequence[Part] = (),
) -> Numbers:
    """The numbers that the code in `source` gives, with the real functions of the `lent` parts."""

    def work() -> Numbers:
        for other in lent:
            real_source = (HERE.parent / other.file).read_text("utf-8")
            replace_function(other.file, other.function, real_source)
        return part.check(np.random.default_rng([seed, PARTS.index(part)]))

    return run(work, source, seconds)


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


def attempts(part: Part, copy: Path, seed: int, seconds: float) -> list[Numbers | NoAnswer]:
    """What the student's code gives, first as it is, and then with the real functions that the
    part builds on. So a mistake in one of those costs only its own points."""
    loans: list[Sequence[Part]] = [()]
    if part.builds_on and not PUBLIC_ANSWERS.exists():  # a student's copy has none to lend
        loans.append(part.builds_on)

    results: list[Numbers | NoAnswer] = []
    for lent in loans:
        try:
            results.append(answer(part, copy, seed, seconds, lent))
        except NoAnswer as error:
            results.append(error)
    return results


def mark_for(part: Part, results: list[Numbers | NoAnswer], seed: int) -> Mark:
    """Full points if any attempt is right."""
    title = f"{part.assignment}. {part.name.replace('_', ' ')}"
    for result in results:
        try:
            if isinstance(result, NoAnswer):
                raise result
            compare(result, right_answer(part, seed), part.tolerance)
            return Mark(title, part.points, part.points, "")
        except (NoAnswer, Mistake) as error:
            why = str(error)

    if part.builds_on and PUBLIC_ANSWERS.exists():
        why += f" (this also runs your {', '.join(other.function for other in part.builds_on)})"
    return Mark(title, 0, part.points, why)


def grade(parts: list[Part], copy: Path, seed: int, seconds: float) -> list[Mark]:
    results = {part: attempts(part, copy, seed, seconds) for part in parts}
    # Only now, so that the right answers were never in a process that ran the student's code.
    return [mark_for(part, results[part], seed) for part in parts]


def find_copy(submission: Path) -> Path:
    """The folder with the student's code. A zip file often puts further folders around it."""
    for depth in range(MAX_DEPTH + 1):
        found = sorted(file.parent for file in submission.glob("*/" * depth + "pretrain.py"))
        if len(found) > 1:
            names = " and ".join(str(folder.relative_to(submission)) for folder in found[:2])
            raise NoAnswer(f"{submission} holds several copies, such as {names}; keep one.")
        if found:
            return found[0].resolve()
    raise NoAnswer(f"{submission} has no pretrain.py; it must hold the whole of a student's copy.")


def write_results(file: Path | None, marks: list[Mark], seed: int, message: str = "") -> None:
    results = {
        "score": sum(mark.score for mark in marks),
        "output": message,
        "output_format": "text",
        "tests": [asdict(mark) for mark in marks],
        "test_output_format": "text",
        "extra_data": {"seed": seed},
    }
    if file is not None:
        file.write_text(json.dumps(results, indent=2) + "\n")


def main() -> None:
    args = tyro.cli(Options, description=__doc__, config=(tyro.conf.DisallowNone,))
    seed = args.seed
    if PUBLIC_ANSWERS.exists():
        seed = PUBLIC_SEED
    elif seed is None:
        seed = 1 + secrets.randbelow(10**9)

    try:
        copy = find_copy(args.copy)
    except NoAnswer as error:
        write_results(args.results, [], seed, str(error))
        sys.exit(f"error: {error}")
    importlib.import_module("torchvision")  # once, here, and not within each part's time

    parts = [part for part in PARTS if args.assignment in (None, part.assignment)]
    marks = grade(parts, copy, seed, args.seconds)
    for mark in marks:
        print(f"{mark.score:3} / {mark.max_score:<3}{mark.name:33}{mark.output}".rstrip())
    total = sum(mark.score for mark in marks)
    print(f"{total:3} / {sum(part.points for part in parts)}")
    write_results(args.results, marks, seed)


if __name__ == "__main__":
    main()
