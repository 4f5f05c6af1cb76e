"""A table of results over seeds, with a test of each row against the first.

    python -m tools.table runs/base-* runs/idea-* --format latex

Each argument is the folder of a run that evaluate.py has scored, or the .json file of a result.
Runs that differ only in their seed make one row, which is labelled by the flags that set it apart.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from evaluate import all_counts, all_metrics
from support import cli
from support.console import say
from support.errors import UserError
from support.options import Flags
from support.scoring import seeds, significance
from support.scoring.results import METRICS
from support.scoring.text import convention_for, with_period
from support.splits import split_named
from support.tabulating import formats, variants
from support.tabulating.formats import Cell, Row
from support.tabulating.saved import Saved, check_comparable, notes_on, read_saved


@dataclass(frozen=True)
class Options(Flags):
    format: Literal["markdown", "csv", "latex"] = "markdown"
    """CSV has every digit, and the p-value of every score."""
    split: str = "test"
    """The split whose results to take from a run's folder."""
    metric: Literal["bleu1", "bleu2", "bleu3", "bleu4", "rouge_l", "chrf"] = "bleu4"
    """The score whose p-value Markdown and LaTeX show."""
    ignore: str = ""
    """Let the runs of one row also differ in these, such as code,data,precision."""


def counts_of(result: Saved) -> np.ndarray:
    """evaluate.py's counts for each sentence. They must still give the result's scores."""
    hypotheses = result.hypotheses
    references = result.references
    convention = convention_for(references, result.tokenize)
    if result.period:
        hypotheses = with_period(hypotheses)
        references = with_period(references)

    counts = all_counts(hypotheses, references, convention)
    for name, score in all_metrics(counts.sum(axis=0)).items():
        if not np.isclose(score, result.scores[name]):
            cause = f"the translations beside {result.path} do not give its {METRICS[name]}"
            raise UserError(f"{cause}; run evaluate.py again.")
    return counts


def scores_of(group: list[Saved]) -> dict[str, seeds.Runs]:
    """For each metric, the score of each run, on the split and on its bootstrap samples."""
    resampled = [significance.resampled(counts_of(result), all_metrics) for result in group]
    by_metric = {}
    for name in METRICS:
        scores = np.array([result.scores[name] for result in group])
        samples = np.array([each[name] for each in resampled])
        by_metric[name] = seeds.Runs(scores, samples)
    return by_metric


def rows_of(groups: dict[str, list[Saved]], sentences: int) -> list[Row]:
    scores = {label: scores_of(group) for label, group in groups.items()}
    first = next(iter(scores.values()))

    rows = []
    for label, by_metric in scores.items():
        count = len(groups[label])
        cells = {}
        for name, runs in by_metric.items():
            deviation = runs.scores.std(ddof=1) if count > 1 else None
            p = seeds.p_value(runs, first[name], sentences) if by_metric is not first else None
            cells[name] = Cell(runs.scores.mean(), deviation, p)
        rows.append(Row(label, count, cells))
    return rows


@cli.command
def main(argv: list[str]) -> None:
    args, names = cli.parse_with_paths(Options, argv, __doc__)
    if not names:
        raise UserError("name the folders of the runs.")

    split = split_named(args.split, "--split")
    results = [read_saved(Path(name), split) for name in names]
    check_comparable(results)

    groups = variants.group(results, args.ignore)
    rows = rows_of(groups, sentences=len(results[0].references))
    notes = notes_on(groups)
    if any(row.seeds == 1 for row in rows):
        notes.append("A p-value needs at least two seeds in its row, and in the first.")

    if args.format == "csv":
        print(formats.as_csv(rows), end="")
        say("\n".join(notes))
    elif args.format == "latex":
        print(formats.as_latex(rows, args.metric, notes))
    else:
        print(formats.as_markdown(rows, args.metric, notes))


if __name__ == "__main__":
    main()
