"""Which slides a training holds out, and a model's answers for them as scores and as tables.

Calibration, the evaluation, `melapath calibrate` and `melapath fuse` share this.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from monai_apps.base.progress import track
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.cohort.seen import Seen
from monai_apps.evaluation.scores import Scores, cohort_scores
from monai_apps.pipeline.model import SlideModel
from monai_apps.results.prediction import Prediction
from monai_apps.results.tables import write_tables
from monai_apps.runtime import ranks
from monai_apps.tasks.task import Task
from monai_apps.training.tiles import CohortTiles

UNFITTED_SPLITS = ("calibration", "test")
"""The splits that no fold of an ensemble trains or validates on."""

Answers = Mapping[str, Prediction]
"""By slide id."""


class HeldOutSlide(NamedTuple):
    """A slide, and the fold of an ensemble that held it out. With None, the whole model scores it."""

    entry: SlideEntry
    fold: int | None


def held_out_slides(tiles: CohortTiles) -> list[HeldOutSlide]:
    """Return each fold's validation slides, and then the calibration and test slides."""
    cohort = tiles.cohort
    entries = [without_outlines(entry, cohort.tumornet) for entry in tiles.used_entries]
    slides = []
    for fold in cohort.fits:
        validated = [entry for entry in entries if cohort.role(entry, fold) == "val"]
        slides += [HeldOutSlide(replace(entry, split="val"), fold) for entry in validated]
    slides += [HeldOutSlide(entry, fold=None) for entry in entries if entry.split in UNFITTED_SPLITS]
    return slides


def without_outlines(entry: SlideEntry, has_tumornet: object) -> SlideEntry:
    """Return the slide as a hospital would have it: with no outlines, if a TumorNet can stand in for them."""
    return replace(entry, annotation=None) if has_tumornet else entry


def predict_all(
    model: SlideModel, slides: Sequence[tuple[SlideEntry, int | None]], activity: str
) -> dict[str, Prediction]:
    """Score each slide with the fold that stands beside it. The ranks share the work, and each gets every answer."""
    share = ranks.my_share(slides)
    answers = []
    for entry, fold in track(share, len(share), activity):
        answer = model.only(fold).predict(entry)
        if answer.scores and pools_tiles(model, entry):
            answer = replace(answer, scores=answer.scores.pooled())
        answers.append(answer)
    return {answer.slide_id: answer for answer in ranks.rejoin(answers)}


def pools_tiles(model: SlideModel, entry: SlideEntry) -> bool:
    """Return whether only the slide's pooled score is kept, and not that of each tile.

    A slide's label is no truth for a tile of any tissue, and imported tiles may be too many to keep.
    """
    return model.takes_features(entry) or model.on_tissue


def recalibrate_answers(answers: Answers, model: SlideModel) -> dict[str, Prediction]:
    """Return answers that were given before calibration as the calibrated model would give them."""
    recalibrated = {}
    for slide_id, answer in answers.items():
        probabilities = None if answer.score is None else model.rule.probabilities(answer.score)
        recalibrated[slide_id] = replace(answer, rule=model.rule, probabilities=probabilities)
    return recalibrated


def labelled_scores(
    task: Task, scored: Sequence[tuple[SlideEntry, np.ndarray | None]]
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the patients and labels of the slides that have a score, and those scores, as `fit_rule` takes them."""
    labels = []
    scores = []
    for entry, score in scored:
        if score is not None:
            labels.append((entry.patient, entry.label(task)))
            scores.append(score)
    return pd.DataFrame(labels, columns=["patient", "label"]), np.reshape(scores, (-1, len(task.classes)))


def as_scores(entries: Sequence[SlideEntry], answers: Answers, with_tiles: bool = True) -> list[Scores]:
    """Return the answers as the evaluation takes them: the whole model's scores, and then those of each variant."""
    task = answers[entries[0].slide_id].task
    rows = {slide_id: answer.row() for slide_id, answer in answers.items()}
    tiles = {slide_id: answer.scores for slide_id, answer in answers.items() if answer.scores and with_tiles}
    return cohort_scores(task, entries, rows, tiles)


def write_answers(out: Path, entries: Sequence[SlideEntry], answers: Answers, seen: Seen, **cells: Any) -> None:
    """Write the tables of slides and of patients, with each slide's split. `cells` replace fields of every answer."""
    rows = []
    for entry in entries:
        row = replace(answers[entry.slide_id], **cells).row()
        rows.append(row | {"patient": entry.patient, "seen": seen.verdict(entry), "split": entry.split})
    write_tables(out, rows)
