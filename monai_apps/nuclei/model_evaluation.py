"""Evaluating a model of nuclear features as any other model is evaluated, and logging it in MLflow."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from monai_apps.base.digests import digest
from monai_apps.base.errors import Status
from monai_apps.base.progress import say
from monai_apps.cohort.entry import SlideEntry
from monai_apps.evaluation.pairing import PAIRED_SCORES, nameless_scores
from monai_apps.nuclei.cohort_statistics import FOLDS, UNFITTED_SPLITS
from monai_apps.output.files import write_csv
from monai_apps.reports.cohort.evaluation import evaluation_files, write_evaluation
from monai_apps.stats.calibration import Calibration
from monai_apps.tasks.catalog import BIOMARKERS
from monai_apps.tasks.scores import Scores, empty_tile_table
from monai_apps.tracking.runs import RESULTS_ARTIFACT, Run

MODEL_FILES = [*evaluation_files(BIOMARKERS), "patients.csv", PAIRED_SCORES]
"""All that may be written into a model's folder."""


class CohortSlide(NamedTuple):
    """A slide of the cohort, and how its measurement ended."""

    entry: SlideEntry
    status: str


def model_folder(biomarker: str, model: str) -> str:
    return f"models/{biomarker}_{model}"


def patient_scores(biomarker: str, slides: Sequence[CohortSlide], probabilities: pd.Series, note: str) -> Scores:
    """Return the scores to evaluate, in which every slide has the probability of its patient."""
    task = BIOMARKERS[biomarker]
    rows = []
    for entry, status in slides:
        is_unscored = status == Status.OK and entry.patient not in probabilities
        rows.append(
            {
                "slide_id": entry.slide_id,
                "patient": entry.patient,
                "split": entry.split if entry.split in UNFITTED_SPLITS else "val",
                "site": entry.site,
                "status": Status.NO_CALL if is_unscored else status,
                "label": entry.label(task),
                "probability": probabilities.get(entry.patient, np.nan),
            }
        )
    table = pd.DataFrame(rows)
    # These probabilities follow the share of positive patients, so at that share both classes weigh the same.
    share = table[table.split == "val"].dropna(subset="probability").drop_duplicates("patient").label.mean()
    return Scores(
        task=task,
        variant="",
        slides=table,
        tiles=empty_tile_table(task),
        rule=Calibration(threshold=float(share)),
        note=note,
    )


def evaluate_model(
    out: Path,
    model: str,
    scores: Scores,
    *,
    entries: Sequence[SlideEntry],
    method: Mapping[str, str | float | None],
    cohort_files: Sequence[Path],
) -> None:
    """Write the model's folder, and log a run with its files, the `cohort_files`, and the `method` of segmenting."""
    folder = out / model_folder(scores.model, model)
    figures = write_evaluation(folder, [scores], entries, levels=["patient"])
    patients = scores.slides.dropna(subset="probability").drop_duplicates("patient")
    write_csv(folder / "patients.csv", patients[["patient", "split", "probability"]])
    write_csv(folder / PAIRED_SCORES, nameless_scores(scores))
    say(f"{model}: {figures.summary()}")

    cohort = sorted((entry.patient, entry.split, entry.labels[scores.model]) for entry in entries)
    params = {"model": scores.model, "backbone": f"nuclei {model}", "folds": FOLDS, "cohort_digest": digest(cohort)}
    run = Run.start(f"{scores.model} nuclei {model}")
    run.log(params={**params, **method}, tags={"model": scores.model}, metrics=figures.flat())
    for file in (*figures.files, folder / PAIRED_SCORES, *cohort_files):
        run.upload(file, RESULTS_ARTIFACT)
    run.end()
