"""The table and figures that every experiment ends with."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.evaluation.comparison import RunResults
from monai_apps.evaluation.metrics import as_written, describe_auc, describe_gaps
from monai_apps.evaluation.scores import Scores
from monai_apps.output.files import write_csv
from monai_apps.reports.cohort.comparison import write_comparison
from monai_apps.reports.plots import draw_curves, draw_roc, new_figure, save_figure

SPLITS = ("val", "test", "external")
MAX_BANDS = 3


@dataclass(frozen=True, kw_only=True)
class MemberResults:
    name: str
    folder: Path
    settings: dict[str, Any]
    """What was really used, since an overlay may change the backbone under a member's name."""
    scores: list[Scores]
    metrics: pd.DataFrame

    def row(self, split: str, level: str, variant: str = "") -> Any:
        own = self.metrics.query("variant == @variant and site == '' and split == @split and level == @level")
        return next(own.itertuples(), None)

    def units(self, split: str, level: str, variant: str = "") -> pd.DataFrame:
        scores = next(s for s in self.scores if s.variant == variant and (s.slides.split == split).any())
        return scores.rows(level, scores.slides[scores.slides.split == split])

    @property
    def title(self) -> str:
        return f"{self.scores[0].task.title}, {self.name}"

    @property
    def note(self) -> str:
        return self.scores[0].note


def auc_cell(row: Any) -> str:
    """Slides with no answer stand beside the figure that they are missing from."""
    if row is None:
        return ""
    return describe_auc(row) + (f"; slides: {describe_gaps(row)}" if row.no_call + row.failed + row.missing else "")


def write_overview(out: Path, title: str, members: Sequence[MemberResults], failures: dict[str, str]) -> list[Path]:
    splits = [split for split in SPLITS if any(member.row(split, "patient") for member in members)]
    records = []
    for member in members:
        record = {"member": member.name, "status": "finished", **member.settings}
        for split in splits:
            record |= {f"{split}_{level}_auc": auc_cell(member.row(split, level)) for level in ("patient", "tile")}
            record[f"{split}_patients"] = getattr(member.row(split, "patient"), "patients", None)
        if by_outlines := member.row("test", "patient", "outlines"):
            record["test_patient_auc_by_outlines"] = auc_cell(by_outlines)
        records.append(record | {"note": member.note})
    records += [{"member": name, "status": "failed"} for name in failures]
    write_csv(out / "table.csv", pd.DataFrame(records).convert_dtypes())
    if not members:
        return [out / "table.csv"]
    long = pd.concat([member.metrics.assign(member=member.name) for member in members])
    write_csv(out / "metrics.csv", as_written(long[["member", *members[0].metrics.columns]]))
    write_comparison(out, [RunResults.read(member.name, member.folder / "eval") for member in members])
    plot_rocs(out / "roc.png", title, members, splits)
    plot_curves(out / "learning_curves.png", title, members)
    names = ("table.csv", "metrics.csv", "ranking.csv", "paired_tests.csv", "roc.png", "learning_curves.png")
    return [out / name for name in names]


def plot_rocs(path: Path, title: str, members: Sequence[MemberResults], splits: Sequence[str]) -> None:
    side = 4.6 if len(members) <= 5 else 6.4
    figure, grid = new_figure(2, len(splits), (side, side))
    for panels, level in zip(grid, ("patient", "tile"), strict=True):
        for axes, split in zip(panels, splits, strict=True):
            axes.set_title(f"{level.capitalize()}s, {split}")
            for member in members:
                if row := member.row(split, level):
                    draw_roc(axes, member.units(split, level), row, member.name, band=len(members) <= MAX_BANDS)
    save_figure(figure, path, title, members[0].note)


def plot_curves(path: Path, title: str, members: Sequence[MemberResults]) -> None:
    figure, (panels,) = new_figure(1, 2, (5.5, 4.4))
    for member in members:
        curves = pd.read_csv(member.folder / "eval/curves.csv").query("stage == 'tile'")
        draw_curves(panels, curves.groupby("epoch", as_index=False).mean(numeric_only=True), member.name)
    save_figure(figure, path, f"{title}: learning curves", members[0].note)
