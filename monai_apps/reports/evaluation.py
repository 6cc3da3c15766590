"""`metrics.csv`, the site check and their plots, for training's `eval/` and for `melapath evaluate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from monai_apps.cohort.labels import BIOMARKERS
from monai_apps.cohort.manifest import Case
from monai_apps.errors import remarks
from monai_apps.files import write_csv
from monai_apps.reports.plots import plot_reliability, plot_roc
from monai_apps.stats.metrics import CALLS, FIGURES, describe_auc, describe_count, describe_gaps, metrics_table
from monai_apps.stats.scores import LEVELS, Scores
from monai_apps.stats.site_check import site_table

NAMED_VARIANTS = ("independent", "outlines", "image", "clinical")


@dataclass(frozen=True)
class Evaluation:
    metrics: pd.DataFrame
    sites: pd.DataFrame
    files: list[Path]
    """None of them names a patient."""

    @property
    def headline(self) -> pd.DataFrame:
        """What the bundle predicts with, over all sites."""
        return self.metrics[(self.metrics.variant == "") & (self.metrics.site == "")]

    @property
    def warnings(self) -> list[str]:
        flagged = self.sites[self.sites.flagged.astype(bool)].drop_duplicates("model")
        return [f"{row.model}, {row.split or 'all'} patients: {row.note}" for row in flagged.itertuples()]

    def flat(self) -> dict[str, float]:
        return flat_metrics(self.metrics) | {"site_only_auc": float(self.sites.auc[self.sites.split == ""].max())}

    def summary(self) -> str:
        lines = []
        for (model, split), own in self.headline.groupby(["model", "split"], sort=False):
            rows = list(own.itertuples())
            lines.append(f"{model}, {split or 'all'} (slides: {describe_gaps(rows[0])})")
            for row in rows:
                calls = (
                    "" if pd.isna(row.wrong_calls) else f"; {row.wrong_calls} wrong, {row.indeterminate} indeterminate"
                )
                lines.append(f"  {describe_count(row)}: AUC {describe_auc(row)}{calls}")
        site_notes = set(self.sites.note)
        notes = dict.fromkeys(note for cell in self.headline.note for note in cell.split("; ") if note)
        lines += [f"Note: {note}" for note in notes if note not in site_notes]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def write_evaluation(
    out: Path, all_scores: Sequence[Scores], cases: Sequence[Case], levels: Sequence[str] = LEVELS
) -> Evaluation:
    """`cases` is the whole cohort: a site that gives the label away does its harm in training."""
    metrics = metrics_table(all_scores, levels)
    sites = site_table(cases, [model for model in BIOMARKERS if model in set(metrics.model)])
    for row in sites[sites.flagged.astype(bool)].drop_duplicates("model").itertuples():
        own = metrics.model == row.model
        metrics.loc[own, "note"] = [remarks(row.note, note) for note in metrics.note[own]]
    files = [out / "metrics.csv"]
    for scores in all_scores:
        if scores.variant == "":
            files += [out / f"{scores.model}_roc.png", out / f"{scores.model}_reliability.png"]
            plot_roc(files[-2], scores, metrics)
            plot_reliability(files[-1], scores)
    if len(sites):
        files.append(out / "site_check.csv")
        write_csv(files[-1], sites.round(6))
    write_csv(files[0], metrics.round(10))
    return Evaluation(metrics, sites, files)


def flat_metrics(metrics: pd.DataFrame, variant: str = "") -> dict[str, float]:
    """Names such as `test_patient_auc`, the same for every bundle. Named variants add their name."""
    flat = {}
    for suffix in ("", *NAMED_VARIANTS):
        own = metrics[(metrics.variant == "_".join(filter(None, [variant, suffix]))) & (metrics.site == "")]
        for row in own.to_dict("records"):
            for figure in ["auc"] if suffix else ["n", *FIGURES, *CALLS, "no_call", "failed"]:
                if pd.notna(row[figure]):
                    flat["_".join(filter(None, [row["split"], row["level"], figure, suffix]))] = row[figure]
    return flat
