"""The docs cite only names, flags and files that exist."""

import ast
import importlib
import json
import re
import shlex
import textwrap

from helpers import ROOT

from support import cli
from support.reading import check
from tools import extract, table

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("course/*.md"))]
SCRIPTS = "data|demo|describe|pretrain|finetune|evaluate|translate"


def defined(body, prefix=""):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield prefix + node.name
            yield from defined(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.Assign):
            yield prefix + ast.unparse(node.targets[0])


def everywhere(pattern):
    return [
        (page, match)
        for page in PAGES
        for match in re.findall(pattern, page.read_text("utf-8"), re.MULTILINE)
    ]


def test_cited_names_exist():
    cited = everywhere(r"([\w/]+\.py)::([\w.]*\w)")
    assert len(cited) > 60
    for page, (file, name) in cited:
        assert name in set(defined(ast.parse((ROOT / file).read_text("utf-8")).body)), (
            f"{page.name}: {file}::{name}"
        )


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = everywhere(r"\]\(([\w./-]*)(?:#([\w-]+))?\)")
    assert links
    for page, (file, anchor) in links:
        target = page.parent / file if file else page
        assert target.exists(), f"{page.name}: {file}"
        assert not anchor or anchor in anchors_of(target), f"{page.name}: {file}#{anchor}"


def test_the_walkthrough_shows_the_code_as_it_is_now():
    """If not, run: jupyter nbconvert --execute --inplace docs/walkthrough.ipynb"""
    cells = json.loads((ROOT / "docs/walkthrough.ipynb").read_text("utf-8"))["cells"]
    code_cells = [cell for cell in cells if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code_cells] == [*range(1, len(code_cells) + 1)]

    outputs = [output for cell in code_cells for output in cell["outputs"]]
    markdown = "".join("".join(x.get("data", {}).get("text/markdown", [])) for x in outputs)
    shown = re.findall(r"(?s)`([\w.]+)`, in `([\w/.]+)`:\n\n```python\n(.*?)```", markdown)
    assert len(shown) > 10
    for name, file, code in shown:
        indent = "    " * name.count(".")
        assert textwrap.indent(code, indent) in (ROOT / file).read_text("utf-8"), name


def test_documented_commands_parse():
    commands = everywhere(rf"(?:`|python |_node \d )({SCRIPTS})\.py( [^`#\n]*)")
    assert len(commands) > 50
    for page, (script, flags) in commands:
        options = (check if script == "data" else importlib.import_module(script)).Options
        parse = cli.parse_with_paths if script == "translate" else cli.parse
        flags = flags.replace("$seed", "0").replace("$variant", "")  # of a shell loop
        try:
            parse(options, shlex.split(flags), None)
        except SystemExit as stop:
            assert stop.code == 0, f"{page.name}: {script}.py{flags}"  # --help


def test_documented_tools_parse():
    commands = everywhere(r"python -m tools\.(extract|table)( [^`#>\n]*)")
    assert len(commands) > 3
    for _, (tool, flags) in commands:
        if tool == "extract":
            cli.parse(extract.Options, shlex.split(flags), None).check()
        else:
            cli.parse_with_paths(table.Options, shlex.split(flags), None)
