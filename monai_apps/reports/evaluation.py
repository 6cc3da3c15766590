"""`metrics.csv` and its plots, for training's `eval/` and for `melapath evaluate`."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from monai_apps.files import write_csv
from monai_apps.reports.plots import plot_roc
from monai_apps.stats.metrics import FIGURES, describe_auc, describe_gaps, metrics_table
from monai_apps.stats.scores import Scores


def write_evaluation(out: Path, all_scores: Sequence[Scores]) -> pd.DataFrame:
    metrics = metrics_table(all_scores)
    for scores in all_scores:
        if scores.variant == "":
            plot_roc(out / f"{scores.model}_roc.png", scores, metrics)
    write_csv(out / "metrics.csv", metrics.round(10))
    return metrics


def headline(metrics: pd.DataFrame) -> pd.DataFrame:
    """What the bundle predicts with, over all sites."""
    return metrics[(metrics.variant == "") & (metrics.site == "")]


def summary(metrics: pd.DataFrame) -> str:
    lines = []
    for (model, split), own in headline(metrics).groupby(["model", "split"], sort=False):
        rows = list(own.itertuples())
        lines.append(f"{model}, {split or 'all'} (slides: {describe_gaps(rows[0])})")
        lines += [f"  {row.n} {row.level}s: AUC {describe_auc(row)}" for row in rows]
    notes = dict.fromkeys(note for cell in headline(metrics).note for note in cell.split("; ") if note)
    return "\n".join([*lines, *(f"Note: {note}" for note in notes)])


def flat_metrics(metrics: pd.DataFrame, variant: str = "") -> dict[str, float]:
    """Names such as `test_patient_auc`, the same for every bundle. Stages and `outlines` add their name."""
    flat = {}
    for suffix in ("", "independent", "outlines"):
        own = metrics[(metrics.variant == "_".join(filter(None, [variant, suffix]))) & (metrics.site == "")]
        for row in own.to_dict("records"):
            for figure in ["auc"] if suffix else ["n", *FIGURES, "no_call", "failed"]:
                flat["_".join(filter(None, [row["split"], row["level"], figure, suffix]))] = row[figure]
    return flat
