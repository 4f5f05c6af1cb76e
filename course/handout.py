"""Make the students' copy from the real source.

    python course/handout.py FOLDER

Each function that the grader has a part for loses its body. The tests, benchmarks, docs and
history stay out.
"""

import ast
import json
import shutil
import sys
from pathlib import Path

import tyro
from grade import PUBLIC_SEED, answer
from grade_functions import find_function
from grade_parts import PARTS, Part

ROOT = Path(__file__).resolve().parent.parent


def body_lines(function: ast.FunctionDef) -> slice:
    """The lines after its signature and its docstring."""
    last_kept = function.body[0] if ast.get_docstring(function) else function.returns
    assert last_kept is not None
    return slice(last_kept.end_lineno, function.end_lineno)


def blank(folder: Path, parts: list[Part]) -> None:
    for part in parts:
        source = (folder / part.file).read_text("utf-8")
        function = find_function(source, part.function)

        indent = " " * function.body[0].col_offset
        task = f"assignment {part.assignment}: write {part.function} in {part.file}"
        lines = source.splitlines(keepends=True)
        lines[body_lines(function)] = [f'{indent}raise NotImplementedError("{task}")\n']
        (folder / part.file).write_text("".join(lines), "utf-8")


def main(folder: Path, /) -> None:
    if folder.exists():
        sys.exit("error: name a folder that does not exist yet, for the students' copy.")

    left_out = shutil.ignore_patterns("__pycache__", "teaching.md", "handout.py", "grade*.py")
    for name in ("support", "tools", "course"):
        shutil.copytree(ROOT / name, folder / name, ignore=left_out)
    setup = [ROOT / "requirements.txt", ROOT / ".python-version", ROOT / "LICENSE"]
    for file in [*ROOT.glob("*.py"), *ROOT.glob("course/grade*.py"), *setup]:
        shutil.copy(file, folder)
    (folder / "README.md").write_text("Start at [course/README.md](course/README.md).\n")
    blank(folder, PARTS)

    answers = {part.name: answer(part, ROOT, PUBLIC_SEED) for part in PARTS}
    (folder / "expected.json").write_text(json.dumps(answers))
    print(f"The students' copy is in {folder}. They start at course/README.md.")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
