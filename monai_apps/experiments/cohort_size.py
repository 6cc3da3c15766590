"""The test AUC against the size of the training set, and where a power law says that it leads."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from monai_apps.cohort.manifest import SlideEntry
from monai_apps.experiments.overview import MemberResults
from monai_apps.output.files import write_csv
from monai_apps.reports.plots import new_figure, save_figure
from monai_apps.stats.power_law import MIN_SIZES, PowerLaw, fit_power_law

TARGETS = (0.8, 0.9)


def write_cohort_size_report(out: Path, members: Sequence[MemberResults], entries: Sequence[SlideEntry]) -> list[Path]:
    measured = [(m.settings["train_slides"], row) for m in members if (row := m.row("test", "patient"))]
    points = pd.DataFrame(
        [(size, row.auc, row.auc_low, row.auc_high, row.no_call + row.failed) for size, row in measured],
        columns=["slides", "auc", "low", "high", "unanswered"],
        dtype=float,
    ).dropna(subset="auc")
    law = fit_power_law(points.slides.to_numpy(), points.auc.to_numpy())
    answers = [{"target_auc": target} | needed(law, target, points) for target in TARGETS]
    note = members[0].note if members else ""
    table = pd.DataFrame(answers).assign(**vars(law) if law else {}, note=note)
    write_csv(out / "power_law.csv", table.astype({"training_slides": "Int64"}))

    figure, ((axes,),) = new_figure(1, 1, (7.5, 5.2))
    axes.vlines(points.slides, points.low, points.high, color="C0", alpha=0.5)
    label = (
        f"measured, with 95% intervals; at most {points.unanswered.max() if len(points) else 0:g} slides had no answer"
    )
    axes.plot(points.slides, points.auc, "o", label=label)
    if law:
        smallest, largest = points.slides.min(), points.slides.max()
        furthest = max([largest * 2, *table.training_slides.dropna()])
        for span, style, name in (((smallest, largest), "-", "fit"), ((largest, furthest), "--", "extrapolation")):
            sizes = np.geomspace(*span)
            axes.plot(sizes, law.auc_at(sizes).clip(max=1), style, color="C1", label=name)
    for answer in answers:
        slides = f"{answer['training_slides']} slides, " if answer["training_slides"] else ""
        axes.axhline(
            answer["target_auc"], color="0.7", linewidth=0.8, label=f"{answer['target_auc']}: {slides}{answer['basis']}"
        )
    axes.set(xscale="log", xlabel="Training slides", ylabel="AUC of test patients", ylim=(0, 1.02))
    axes.legend(fontsize=8)
    save_figure(figure, out / "cohort_size.png", "AUC by the size of the training set", note)
    return [out / "power_law.csv", out / "cohort_size.png"]


def needed(law: PowerLaw | None, target: float, points: pd.DataFrame) -> dict[str, float | str | None]:
    size = law and law.size_for(target)
    if law is None:
        basis = f"no answer: a fit takes {MIN_SIZES} different sizes"
    elif size is None:
        basis = "no answer: the AUC does not rise with the cohort, or hardly"
    elif points.slides.min() <= size <= points.slides.max():
        basis = "within the measured range"
    else:
        basis = "extrapolation, not a measurement"
    return {"training_slides": math.ceil(size) if size else None, "basis": basis}
