"""`metrics.csv`, the site check and their plots, for training's `eval/` and for `melapath evaluate`."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from monai_apps.base.errors import UserError, remarks
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.evaluation.metrics import (
    CALLS,
    FIGURES,
    as_written,
    describe_auc,
    describe_count,
    describe_gaps,
    metrics_table,
    overall,
)
from monai_apps.evaluation.scores import LEVELS, Scores
from monai_apps.evaluation.site_check import site_table
from monai_apps.output.files import write_csv
from monai_apps.output.ownership import discard_matching
from monai_apps.reports.plots import plot_reliability, plot_roc

NAMED_VARIANTS = ("independent", "outlines", "image", "clinical")
STUDY_RECORD = ".study.json"
APART = "Apart, and no test, since the model was fitted, chosen or calibrated on these patients:"


def refuse_study(out: Path) -> None:
    """A study's tables have the names of a prediction's and an evaluation's, and must stay out of fold."""
    if (out / STUDY_RECORD).is_file():
        raise UserError(f"{out}: holds a cross-validation, whose tables would be replaced; choose another folder")


def evaluation_files(models: Iterable[str]) -> list[str]:
    plots = [f"{model}_{plot}.png" for model in models for plot in ("roc", "reliability")]
    return ["metrics.csv", "site_check.csv", *plots]


@dataclass(frozen=True)
class Evaluation:
    metrics: pd.DataFrame
    sites: pd.DataFrame
    files: list[Path]
    """None of them names a patient."""

    @property
    def headline(self) -> pd.DataFrame:
        """What the bundle predicts with, over all sites."""
        return overall(self.metrics).query("variant == ''")

    @property
    def warnings(self) -> list[str]:
        flagged = self.sites[self.sites.flagged.astype(bool)].drop_duplicates("model")
        return [f"{row.model}, {row.split or 'all'} patients: {row.note}" for row in flagged.itertuples()]

    def flat(self) -> dict[str, float]:
        return flat_metrics(self.metrics) | {"site_only_auc": float(self.sites.auc[self.sites.split == ""].max())}

    def summary(self, apart: Collection[str] = ()) -> str:
        """The splits `apart` come last, under a heading that says why they are no test."""
        is_apart = self.headline.split.isin(apart)
        lines = self.figures(self.headline[~is_apart], "the other patients" if is_apart.any() else "all")
        if is_apart.any():
            lines = lines or ["No patient here is new to the model, so there is no figure to report."]
            lines += ["", APART, *self.figures(self.headline[is_apart], "")]
        site_notes = set(self.sites.note)
        notes = dict.fromkeys(note for cell in self.headline.note for note in cell.split("; ") if note)
        lines += [f"Note: {note}" for note in notes if note not in site_notes]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])

    @staticmethod
    def figures(metrics: pd.DataFrame, unsplit: str) -> list[str]:
        lines = []
        for (model, split), own in metrics.groupby(["model", "split"], sort=False):
            rows = list(own.itertuples())
            lines.append(f"{model}, {split or unsplit} (slides: {describe_gaps(rows[0])})")
            for row in rows:
                calls = (
                    "" if pd.isna(row.wrong_calls) else f"; {row.wrong_calls} wrong, {row.indeterminate} indeterminate"
                )
                lines.append(f"  {describe_count(row)}: AUC {describe_auc(row)}{calls}")
        return lines


def write_evaluation(
    out: Path, all_scores: Sequence[Scores], entries: Sequence[SlideEntry], levels: Sequence[str] = LEVELS
) -> Evaluation:
    """`cases` is the whole cohort: a site that gives the label away does its harm in training."""
    metrics = metrics_table(all_scores, levels)
    sites = site_table(entries, [*dict.fromkeys(one.task for one in all_scores if not one.task.outlined)])
    for row in sites[sites.flagged.astype(bool)].drop_duplicates("model").itertuples():
        own = metrics.model == row.model
        metrics.loc[own, "note"] = [remarks(row.note, note) for note in metrics.note[own]]
    discard_matching(out, evaluation_files("*"))
    files = [out / "metrics.csv"]
    for scores in all_scores:
        if scores.variant == "":
            files += [out / f"{scores.model}_roc.png", out / f"{scores.model}_reliability.png"]
            plot_roc(files[-2], scores, metrics)
            plot_reliability(files[-1], scores)
    if len(sites):
        files.append(out / "site_check.csv")
        write_csv(files[-1], sites.round(6))
    write_csv(files[0], as_written(metrics).round(10))
    return Evaluation(metrics, sites, files)


def flat_metrics(metrics: pd.DataFrame, variant: str = "") -> dict[str, float]:
    """Names such as `test_patient_auc`, the same for every bundle. Named variants and classes add their name."""
    flat = {}
    for suffix in ("", *NAMED_VARIANTS):
        own = metrics[(metrics.variant == "_".join(filter(None, [variant, suffix]))) & (metrics.site == "")]
        for row in own.to_dict("records"):
            name = re.sub(r"[^\w.-]+", "_", row["class"])  # MLflow refuses other signs.
            for figure in ["auc"] if suffix else ["n", *FIGURES, *CALLS, "no_call", "failed"]:
                if pd.notna(row[figure]):
                    flat["_".join(filter(None, [row["split"], row["level"], figure, suffix, name]))] = row[figure]
    return flat
