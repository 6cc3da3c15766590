"""The ranking of runs and their paired tests, as tables and in words."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import pandas as pd

from monai_apps.base.errors import remarks
from monai_apps.cohort.seen import CROSSVAL
from monai_apps.evaluation.comparison import RunResults, paired_tests, rank, splits_of
from monai_apps.evaluation.metrics import describe_auc, describe_gaps
from monai_apps.output.files import write_csv

COMPARISON_FILES = ("ranking.csv", "paired_tests.csv")


def write_comparison(out: Path, runs: Sequence[RunResults]) -> str:
    ranking = rank(runs)
    ranked = [runs[place] for place in ranking.index]
    tests = paired_tests(ranked)
    write_csv(out / "ranking.csv", ranking)
    write_csv(out / "paired_tests.csv", tests)
    splits = splits_of(runs)
    lines = ["Ranked by the AUC of validation patients:"]
    if splits == [CROSSVAL]:
        lines = ["Ranked by the AUC out of fold. Choosing the best of several makes its figure optimistic:"]
    for run, row in zip(ranked, ranking.itertuples(), strict=True):
        figures = [
            f"{split} {describe_auc(own)}, {own.patients} patients, slides: {describe_gaps(own)}"
            for split in splits
            if vars(own := SimpleNamespace(**run.row(split, "patient")))
        ]
        lines.append(f"  {row.rank}. {run.name}: " + remarks(*figures, row.note))
    lines.append("Paired DeLong tests against the first:")
    for row in tests[tests["first"] == ranked[0].name].itertuples():
        result = "" if pd.isna(row.p) else f"AUC difference {row.auc_difference:+.3f}, p = {row.p:.3g}"
        lines.append(f"  {row.split}, {row.second}: " + remarks(result, row.note))
    return "\n".join(lines)
