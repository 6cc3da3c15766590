"""Fitting a fusion on slides that the network did not train on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from monai_apps.base.errors import NoCall, SlideError, UserError, some
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.cohort.splits import draw_folds
from monai_apps.nuclei.objects import Segmenter
from monai_apps.pipeline.decision import fusion_facts
from monai_apps.pipeline.model import SlideModel
from monai_apps.results.prediction import Prediction
from monai_apps.stats.calibration import MIN_PATIENTS_PER_CLASS, fit_calibration
from monai_apps.stats.fusion import IMAGE, NUCLEAR_PREFIX, Design, Fusion, known
from monai_apps.tasks.task import Task

FOLDS = 5


@dataclass(frozen=True)
class HeldOut:
    """A slide that the network did not train on. Its split is `val` if the fusion is fitted on it."""

    entry: SlideEntry
    label: int
    image: Prediction
    facts: dict[str, object]


def score_slide(entry: SlideEntry, model: SlideModel, columns: list[str], segmenter: Segmenter) -> HeldOut:
    image, facts = model.predict(entry), {}
    if image.scores and image.score is not None:
        try:
            everything = fusion_facts(entry, None, image.scores, image.score, columns, segmenter)
            facts = {name: everything[name] for name in (IMAGE, *columns)}
        except SlideError as error:
            image = image.without_answer(error)
    return HeldOut(entry, entry.label(model.task), image, facts)


def require_enough(patients: pd.Series, labels: np.ndarray, what: str) -> None:
    counts = [patients[labels == label].nunique() for label in (0, 1)]
    if min(counts) < MIN_PATIENTS_PER_CLASS:
        raise UserError(
            f"only {counts[0]} and {counts[1]} patients of the two classes have {what}, and are "
            f"outside the network's train and test splits; a fusion takes {MIN_PATIENTS_PER_CLASS} of each"
        )


def check_columns(entries: Sequence[SlideEntry], task: Task, columns: list[str]) -> None:
    """What the manifest alone shows, before hours of scoring."""
    clinical = [column for column in columns if not column.startswith(NUCLEAR_PREFIX)]
    own = [
        entry for entry in entries if entry.split == "val" and all(known(entry.facts[column]) for column in clinical)
    ]
    labels = np.array([entry.label(task) for entry in own], int)
    require_enough(pd.Series([entry.patient for entry in own]), labels, f"a value for {some(clinical) or task.name}")
    if clinical:
        Design(pd.DataFrame([entry.facts for entry in own])[clinical])


def fit(slides: Sequence[HeldOut], columns: list[str]) -> tuple[Fusion, dict[str, Fusion]]:
    """The fusion of all `val` patients, and for each of them one that was fitted without them."""
    own = [one for one in slides if one.entry.split == "val" and one.facts and all(map(known, one.facts.values()))]
    patients, labels = pd.Series([one.entry.patient for one in own]), np.array([one.label for one in own], int)
    require_enough(patients, labels, "a score and every value")
    design = Design(pd.DataFrame([one.facts for one in own])[columns])
    weights = 1 / patients.map(patients.value_counts()).to_numpy()
    folds = draw_folds(dict(zip(patients, labels.astype(str), strict=True)), FOLDS, seed=0)
    without = [design.fit(labels, weights, patients.map(folds).to_numpy() != fold) for fold in range(FOLDS)]
    return design.fit(labels, weights), {patient: without[fold] for patient, fold in folds.items()}


def fused(slides: Sequence[HeldOut], columns: list[str], error_rate: float) -> tuple[Fusion, list[Prediction]]:
    """The fusion to store, and each slide's calibrated answer from one that was fitted without its patient."""
    whole, without = fit(slides, columns)
    evidence: dict[str, float] = {}
    answers = []
    for one in slides:
        answers.append(one.image)
        try:
            if one.facts:
                evidence[one.entry.slide_id] = without.get(one.entry.patient, whole).score(one.facts)
        except NoCall as error:
            answers[-1] = one.image.without_answer(error)
    basis = "calibration" if any(one.entry.split == "calibration" for one in slides) else "val"
    scores = [
        (one.entry.patient, one.label, evidence.get(one.entry.slide_id)) for one in slides if one.entry.split == basis
    ]
    table = pd.DataFrame(scores, columns=["patient", "label", "score"]).dropna().astype({"score": float})
    calibration = fit_calibration(table, error_rate, "validation" if basis == "val" else basis)
    probabilities = {name: calibration.probabilities(np.array([1 - own, own])) for name, own in evidence.items()}
    return whole, [replace(one, rule=calibration, probabilities=probabilities.get(one.slide_id)) for one in answers]
