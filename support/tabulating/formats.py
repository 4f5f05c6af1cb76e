"""A table of results as Markdown, CSV or LaTeX. In each, a label stays plain text."""

import csv
import io
import re
from dataclasses import dataclass

from support.scoring.results import METRICS

LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, these two would be taken for part of the \\ before them
    "*": "{*}",
    "ψ": r"$\psi$",
}


@dataclass(frozen=True)
class Cell:
    mean: float
    deviation: float | None  # None for a single seed
    p: float | None  # against the first row


@dataclass(frozen=True)
class Row:
    label: str
    seeds: int
    cells: dict[str, Cell]  # by metric


def titles(metric: str) -> list[str]:
    return ["Run", "Seeds", *METRICS.values(), f"p ({METRICS[metric]})"]


def figures(row: Row, metric: str) -> list[str]:
    """All of a row but its label."""
    texts = [str(row.seeds)]
    for cell in row.cells.values():
        spread = "" if cell.deviation is None else f" ± {cell.deviation:.2f}"
        texts.append(f"{cell.mean:.2f}{spread}")

    p = row.cells[metric].p
    if p is None:
        return [*texts, ""]
    return [*texts, "< 0.001" if p < 0.001 else f"{p:.3f}"]


def as_markdown(rows: list[Row], metric: str, notes: list[str]) -> str:
    table = [titles(metric)]
    table.append(["---"] + ["--:"] * (len(table[0]) - 1))
    table += [[markdown_text(row.label), *figures(row, metric)] for row in rows]
    lines = [f"| {' | '.join(cells)} |" for cells in table]
    return "\n".join([*lines, "", *(markdown_text(note) for note in notes)])


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))


def as_latex(rows: list[Row], metric: str, notes: list[str]) -> str:
    """A table with its caption. It needs no package."""
    lines = []
    for row in rows:
        cells = [text.replace("±", r"$\pm$").replace("<", "$<$") for text in figures(row, metric)]
        lines.append(" & ".join([latex_text(row.label), *cells]) + r" \\")

    columns = titles(metric)
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering\footnotesize",
            rf"\caption{{{latex_text(' '.join(notes))}}}",
            r"\label{tab:results}",
            r"\setlength{\tabcolsep}{3pt}",
            rf"\begin{{tabular}}{{l{'r' * (len(columns) - 1)}}}",
            r"\hline",
            " & ".join(columns) + r" \\",
            r"\hline",
            *lines,
            r"\hline",
            r"\end{tabular}",
            r"\end{table}",
        ]
    )


def latex_text(text: str) -> str:
    characters = [LATEX_ESCAPES.get(character, character) for character in " ".join(text.split())]
    return re.sub("-(?=-)", "-{}", "".join(characters))  # two hyphens would become a dash


def as_csv(rows: list[Row]) -> str:
    content = io.StringIO()
    writer = csv.writer(content, lineterminator="\n")
    columns = [f"{name}_{figure}" for name in METRICS for figure in ("mean", "std", "p")]
    writer.writerow(["run", "seeds", *columns])
    for row in rows:
        numbers: list[float | None] = []
        for cell in row.cells.values():
            numbers += [cell.mean, cell.deviation, cell.p]
        writer.writerow([spreadsheet_text(row.label), row.seeds, *numbers])
    return content.getvalue()


def spreadsheet_text(text: str) -> str:
    """A spreadsheet would take a cell such as --no-mapper for a formula."""
    text = " ".join(text.split())
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
