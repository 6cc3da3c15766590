"""The table and the figures that every experiment ends with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.evaluation.comparison import RunResults
from monai_apps.evaluation.metrics import as_written
from monai_apps.output.figures import new_figure
from monai_apps.output.files import write_csv
from monai_apps.reports.cohort.comparison import COMPARISON_FILES, write_comparison
from monai_apps.reports.plots import draw_curves, save_figure
from monai_apps.tasks.classes.plots import draw_roc
from monai_apps.tasks.judge import describe_figure, describe_gaps
from monai_apps.tasks.scores import Scores

SPLITS = ("val", "test", "external")
MAX_MEMBERS_WITH_BANDS = 3
OVERVIEW_FILES = ("table.csv", "metrics.csv", *COMPARISON_FILES, "roc.png", "learning_curves.png")


@dataclass(frozen=True, kw_only=True)
class MemberResults:
    """One finished training of an experiment."""

    name: str
    folder: Path
    settings: dict[str, Any]
    """What was really used, since an overlay may change the backbone under a member's name."""
    scores: list[Scores]
    metrics: pd.DataFrame

    @property
    def title(self) -> str:
        return f"{self.scores[0].task.title}, {self.name}"

    @property
    def note(self) -> str:
        return self.scores[0].note

    def row(self, split: str, level: str, variant: str = "") -> Any:
        """Return one row of its metrics, over all sites, or None if that was not measured."""
        rows = self.metrics.query("variant == @variant and site == '' and split == @split and level == @level")
        return next(rows.itertuples(), None)

    def units(self, split: str, level: str, variant: str = "") -> pd.DataFrame:
        """Return the labels and the probabilities behind that row."""
        scores = next(scores for scores in self.scores if scores.variant == variant and len(scores.of_split(split)))
        return scores.units(level, scores.of_split(split))


def auc_cell(row: Any) -> str:
    """Return a row's AUC in words. Any slides with no answer stand beside the figure that they are missing from."""
    if row is None:
        return ""
    auc = describe_figure(row, "auc")
    return f"{auc}; slides: {describe_gaps(row)}" if row.no_call or row.failed or row.missing else auc


def write_overview(out: Path, title: str, members: Sequence[MemberResults], failures: Mapping[str, str]) -> list[Path]:
    """Write the files, and return them. None names a patient."""
    splits = [split for split in SPLITS if any(member.row(split, "patient") for member in members)]
    rows = [overview_row(member, splits) for member in members]
    rows += [{"member": name, "status": "failed"} for name in failures]
    write_csv(out / "table.csv", pd.DataFrame(rows).convert_dtypes())
    if not members:
        return [out / "table.csv"]

    all_metrics = pd.concat([member.metrics.assign(member=member.name) for member in members])
    write_csv(out / "metrics.csv", as_written(all_metrics[["member", *members[0].metrics.columns]]))
    write_comparison(out, [RunResults.read(member.name, member.folder / "eval") for member in members])
    plot_rocs(out / "roc.png", title, members, splits)
    plot_curves(out / "learning_curves.png", title, members)
    return [out / name for name in OVERVIEW_FILES]


def overview_row(member: MemberResults, splits: Sequence[str]) -> dict[str, Any]:
    row = {"member": member.name, "status": "finished", **member.settings}
    for split in splits:
        by_patient = member.row(split, "patient")
        row[f"{split}_patient_auc"] = auc_cell(by_patient)
        row[f"{split}_tile_auc"] = auc_cell(member.row(split, "tile"))
        row[f"{split}_patients"] = by_patient.patients if by_patient else None
    if by_outlines := member.row("test", "patient", "outlines"):
        row["test_patient_auc_by_outlines"] = auc_cell(by_outlines)
    return row | {"note": member.note}


def plot_rocs(path: Path, title: str, members: Sequence[MemberResults], splits: Sequence[str]) -> None:
    side = 4.6 if len(members) <= 5 else 6.4  # A longer legend needs a larger panel.
    with_bands = len(members) <= MAX_MEMBERS_WITH_BANDS
    figure, grid = new_figure(2, len(splits), (side, side))
    for panels, level in zip(grid, ("patient", "tile"), strict=True):
        for axes, split in zip(panels, splits, strict=True):
            axes.set_title(f"{level.capitalize()}s, {split}")
            for member in members:
                if row := member.row(split, level):
                    draw_roc(axes, member.units(split, level), row, member.name, band=with_bands)
    save_figure(figure, path, title, members[0].note)


def plot_curves(path: Path, title: str, members: Sequence[MemberResults]) -> None:
    """Draw the learning curves of each member's tile network, as the mean over its folds."""
    figure, grid = new_figure(1, 2, (5.5, 4.4))
    for member in members:
        curves = pd.read_csv(member.folder / "eval/curves.csv").query("stage == 'tile'")
        draw_curves(grid[0], curves.groupby("epoch", as_index=False).mean(numeric_only=True), member.name)
    save_figure(figure, path, f"{title}: learning curves", members[0].note)
