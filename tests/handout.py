"""Make the students' copy from the real source: python tests/handout.py FOLDER

The functions that grade.py has a part for lose their bodies. The tests, benchmarks, docs and history stay out.
"""

import ast
import json
import shutil
import sys
from pathlib import Path
from grade import PARTS, answers

ROOT = Path(__file__).resolve().parent.parent


def body_lines(source, name):
    """The lines of a function after its signature and docstring, as a slice, and their indent."""
    node = ast.parse(source)
    for word in name.split("."):
        [node] = [child for child in node.body if getattr(child, "name", None) == word]
    start = node.body[0].end_lineno if ast.get_docstring(node) else node.returns.end_lineno
    return slice(start, node.end_lineno), " " * node.body[0].col_offset


def blank(folder, parts):
    for function, assignment in {name: part.assignment for part in parts for name in part.functions}.items():
        file, name = function.split("::")
        lines = (source := (folder / file).read_text("utf-8")).splitlines(keepends=True)
        body, indent = body_lines(source, name)
        lines[body] = [f'{indent}raise NotImplementedError("assignment {assignment}: write {name} in {file}")\n']
        (folder / file).write_text("".join(lines), "utf-8")
    return folder


def make(folder):
    shutil.copytree(ROOT / "support", folder / "support", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "course", folder / "course", ignore=shutil.ignore_patterns("teaching.md"))
    for file in [*ROOT.glob("*.py"), ROOT / "requirements.txt", ROOT / "tests/grade.py"]:
        shutil.copy(file, folder)
    blank(folder, PARTS)
    (folder / "expected.json").write_text(json.dumps(answers(ROOT, PARTS, seed=0)))


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-") or Path(sys.argv[1]).exists():
        sys.exit("error: name one folder that does not exist yet, for the students' copy.")
    make(Path(sys.argv[1]))
    print(f"The students' copy is in {sys.argv[1]}. They start at course/README.md.")
