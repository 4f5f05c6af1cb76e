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
from grade_parts import PARTS, Part

ROOT = Path(__file__).resolve().parent.parent


def find_function(source: str, name: str) -> ast.FunctionDef:
    """`name` is that of a function, or Class.method."""
    node: ast.AST = ast.parse(source)
    for word in name.split("."):
        children = ast.iter_child_nodes(node)
        [node] = [child for child in children if getattr(child, "name", None) == word]
    assert isinstance(node, ast.FunctionDef) and node.returns is not None
    return node


def body_lines(function: ast.FunctionDef) -> slice:
    """The lines after its signature and its docstring."""
    last_kept = function.body[0] if ast.get_docstring(function) else function.returns
    assert last_kept is not None
    return slice(last_kept.end_lineno, function.end_lineno)


def blank(folder: Path, parts: list[Part]) -> None:
    for part in parts:
        file, name = part.function.split("::")
        source = (folder / file).read_text("utf-8")
        function = find_function(source, name)

        indent = " " * function.body[0].col_offset
        task = f"assignment {part.assignment}: write {name} in {file}"
        lines = source.splitlines(keepends=True)
        lines[body_lines(function)] = [f'{indent}raise NotImplementedError("{task}")\n']
        (folder / file).write_text("".join(lines), "utf-8")


def main(folder: Path, /) -> None:
    if folder.exists():
        sys.exit("error: name a folder that does not exist yet, for the students' copy.")

    left_out = shutil.ignore_patterns("__pycache__", "teaching.md", "handout.py", "grade*.py")
    for name in ("support", "tools", "course"):
        shutil.copytree(ROOT / name, folder / name, ignore=left_out)
    setup = [ROOT / "requirements.txt", ROOT / ".python-version"]
    for file in [*ROOT.glob("*.py"), *ROOT.glob("course/grade*.py"), *setup]:
        shutil.copy(file, folder)
    blank(folder, PARTS)

    answers = {part.name: answer(part, ROOT, PUBLIC_SEED) for part in PARTS}
    (folder / "expected.json").write_text(json.dumps(answers))
    print(f"The students' copy is in {folder}. They start at course/README.md.")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
