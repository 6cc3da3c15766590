"""Writes the ranking of runs and their paired tests, and words them for the terminal."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import pandas as pd

from monai_apps.base.errors import remarks
from monai_apps.cohort.seen import CROSSVAL
from monai_apps.evaluation.comparison import RunResults, compared_splits, paired_tests, rank
from monai_apps.output.files import write_csv
from monai_apps.tasks.judge import describe_figure, describe_gaps

RANKING = "ranking.csv"
PAIRED_TESTS = "paired_tests.csv"
COMPARISON_FILES = (RANKING, PAIRED_TESTS)


def write_comparison(out: Path, runs: Sequence[RunResults]) -> str:
    """Write both tables, and return them in words."""
    ranking = rank(runs)
    ranked_runs = [runs[place] for place in ranking.index]
    tests = paired_tests(ranked_runs)
    write_csv(out / RANKING, ranking)
    write_csv(out / PAIRED_TESTS, tests)

    splits = compared_splits(runs)
    if splits == [CROSSVAL]:
        lines = ["Ranked by the AUC out of fold. Choosing the best of several makes its figure optimistic:"]
    else:
        lines = ["Ranked by the AUC of validation patients:"]
    for run, row in zip(ranked_runs, ranking.itertuples(), strict=True):
        figures = [describe_split(run, split) for split in splits]
        lines.append(f"  {row.rank}. {run.name}: {remarks(*figures, row.note)}")

    lines.append("Paired DeLong tests against the first:")
    for test in tests[tests["first"] == ranked_runs[0].name].itertuples():
        result = "" if pd.isna(test.p) else f"AUC difference {test.auc_difference:+.3f}, p = {test.p:.3g}"
        lines.append(f"  {test.split}, {test.second}: {remarks(result, test.note)}")
    return "\n".join(lines)


def describe_split(run: RunResults, split: str) -> str:
    """Return a run's AUC on the patients of one split. It is empty if the run has no such split."""
    figures = run.figures(split, "patient")
    if not figures:
        return ""
    row = SimpleNamespace(**figures)
    return f"{split} {describe_figure(row, 'auc')}, {row.patients} patients, slides: {describe_gaps(row)}"
