"""The test AUC against the size of the training set, and where a power law says that it leads."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from monai_apps.cohort.entry import SlideEntry
from monai_apps.experiments.overview import MemberResults
from monai_apps.output.figures import new_figure
from monai_apps.output.files import write_csv
from monai_apps.reports.plots import save_figure
from monai_apps.stats.power_law import MIN_SIZES, PowerLaw, fit_power_law

TARGET_AUCS = (0.8, 0.9)


@dataclass(frozen=True)
class Need:
    """How many training slides one AUC would take. The fields are columns of power_law.csv."""

    target_auc: float
    training_slides: int | None
    basis: str


def write_cohort_size_report(out: Path, members: Sequence[MemberResults], entries: Sequence[SlideEntry]) -> list[Path]:
    """Write the table and the plot, and return them."""
    points = measured_points(members)
    law = fit_power_law(points.slides.to_numpy(), points.auc.to_numpy())
    needs = [slides_needed(law, target, points.slides) for target in TARGET_AUCS]
    note = members[0].note if members else ""

    law_columns = asdict(law) if law else {}
    table = pd.DataFrame(needs).assign(**law_columns, note=note)
    write_csv(out / "power_law.csv", table.astype({"training_slides": "Int64"}))
    plot_cohort_size(out / "cohort_size.png", points, law, needs, note)
    return [out / "power_law.csv", out / "cohort_size.png"]


def measured_points(members: Sequence[MemberResults]) -> pd.DataFrame:
    points = []
    for member in members:
        if row := member.row("test", "patient"):
            points.append(
                (member.settings["train_slides"], row.auc, row.auc_low, row.auc_high, row.no_call + row.failed)
            )
    table = pd.DataFrame(points, columns=["slides", "auc", "low", "high", "unanswered"], dtype=float)
    return table.dropna(subset="auc")


def slides_needed(law: PowerLaw | None, target: float, measured_sizes: pd.Series) -> Need:
    if law is None:
        return Need(target, None, f"no answer: a fit takes {MIN_SIZES} different sizes")
    size = law.size_for(target)
    if size is None:
        return Need(target, None, "no answer: the AUC does not rise with the cohort, or hardly")
    is_within = measured_sizes.min() <= size <= measured_sizes.max()
    basis = "within the measured range" if is_within else "extrapolation, not a measurement"
    return Need(target, math.ceil(size) or None, basis)


def plot_cohort_size(path: Path, points: pd.DataFrame, law: PowerLaw | None, needs: Sequence[Need], note: str) -> None:
    figure, grid = new_figure(1, 1, (7.5, 5.2))
    axes = grid[0, 0]
    most_unanswered = points.unanswered.max() if len(points) else 0
    legend = f"measured, with 95% intervals; at most {most_unanswered:g} slides had no answer"
    axes.vlines(points.slides, points.low, points.high, color="C0", alpha=0.5)
    axes.plot(points.slides, points.auc, "o", label=legend)
    if law:
        largest = points.slides.max()
        furthest = max([2 * largest, *(need.training_slides for need in needs if need.training_slides)])
        measured = np.geomspace(points.slides.min(), largest)
        beyond = np.geomspace(largest, furthest)
        axes.plot(measured, law.auc_at(measured).clip(max=1), "-", color="C1", label="fit")
        axes.plot(beyond, law.auc_at(beyond).clip(max=1), "--", color="C1", label="extrapolation")
    for need in needs:
        slides = f"{need.training_slides} slides, " if need.training_slides else ""
        axes.axhline(need.target_auc, color="0.7", linewidth=0.8, label=f"{need.target_auc}: {slides}{need.basis}")
    axes.set(xscale="log", xlabel="Training slides", ylabel="AUC of test patients", ylim=(0, 1.02))
    axes.legend(fontsize=8)
    save_figure(figure, path, "AUC by the size of the training set", note)
