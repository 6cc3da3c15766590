"""A finished bundle's model card, and its record in MLflow. Nothing that names a patient or shows a slide is sent."""

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.bundle.sharing import shareable_files
from monai_apps.bundle.trained import caution_of, read_summary, read_trained
from monai_apps.evaluation.metrics import as_written
from monai_apps.evaluation.pairing import PAIRED_SCORES
from monai_apps.output.files import write_csv
from monai_apps.reports.cohort.evaluation import Evaluation
from monai_apps.reports.cohort.model_card import write_model_card
from monai_apps.reports.plots import plot_learning_curves
from monai_apps.tracking.runs import RESULTS_ARTIFACT, Run
from monai_apps.training.folder import Progress


def record_bundle(root: Path, run: Run, settings: Mapping[str, Any], splits: pd.DataFrame, figures: Evaluation) -> None:
    trained = read_trained(root)
    write_model_card(
        root / "docs/README.md", trained, settings, splits, figures, caution_of(trained, read_summary(root))
    )
    run.log(metrics=figures.flat())
    for file in (*figures.files, root / "eval" / PAIRED_SCORES):
        if file.name == "metrics.csv" and trained.fusion and "site" in trained.fusion.categories:
            unsited = as_written(figures.metrics[figures.metrics.site == ""]).to_csv(
                index=False
            )  # Sites are its categories.
            run.send(partial(run.client.log_text, run.id, unsited, f"{RESULTS_ARTIFACT}/{file.name}"))
        else:
            run.upload(file, RESULTS_ARTIFACT)
    for name, content in shareable_files(root):
        run.send(partial(run.put_in_bundle, name, content))


def record_curves(root: Path, progress: Progress, run: Run) -> None:
    trained, table, plot = read_trained(root), root / "eval/curves.csv", root / "eval/learning_curves.png"
    curves = pd.DataFrame([row for fitted in progress.fitted.values() for row in fitted["curves"]])
    write_csv(table, curves.astype({"fold": "Int64"}))
    plot_learning_curves(plot, curves, trained.model, trained.note)
    for file in (table, plot):
        run.upload(file, RESULTS_ARTIFACT)


def closing_words(root: Path, figures: Evaluation, apart: Collection[str]) -> str:
    """A finished bundle's figures, with what its calls promise."""
    trained = read_trained(root)
    notes = {"Calls": trained.calibration and trained.calibration.guarantee}
    notes |= {"Caution": caution_of(trained, read_summary(root)), "Trained bundle": str(root)}
    return "\n".join([figures.summary(apart), *(f"{name}: {text}" for name, text in notes.items() if text)])
