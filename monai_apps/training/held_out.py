"""`eval/`: the stored bundle, run on held-out slides exactly as `melapath predict` would run it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.base.errors import SlideError
from monai_apps.base.progress import track
from monai_apps.bundle.trained import SUMMARY, caution_of, read_summary
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.cohort.seen import Seen
from monai_apps.evaluation.pairing import PAIRED_SCORES, nameless_scores
from monai_apps.evaluation.scores import LEVELS, Scores, cohort_scores
from monai_apps.output.files import write_csv
from monai_apps.pipeline.model import SlideModel
from monai_apps.reports.cohort.evaluation import Evaluation, write_evaluation
from monai_apps.reports.cohort.model_card import write_summary
from monai_apps.reports.slide.writers import WriteDicom
from monai_apps.results.prediction import Prediction
from monai_apps.results.tables import SlideFolder, write_tables
from monai_apps.runtime import ranks
from monai_apps.tasks.task import Task
from monai_apps.training.tiles import CohortTiles

BY_OUTLINES = "outlines"
Work = Sequence[tuple[SlideEntry, int | None]]
"""Slides, each with the fold that held it out, or with None for the whole model."""
Answers = Mapping[str, Prediction]


def without_outlines(entry: SlideEntry, has_tumornet: object) -> SlideEntry:
    """Without its outlines, if TumorNet can stand in for them."""
    return replace(entry, annotation=None) if has_tumornet else entry


def held_out(tiles: CohortTiles) -> Work:
    cohort, entries = tiles.cohort, [without_outlines(entry, tiles.cohort.tumornet) for entry in tiles.used_entries]
    pairs = ((entry, fold) for fold in cohort.fits for entry in entries)
    validated = [(replace(entry, split="val"), fold) for entry, fold in pairs if cohort.role(entry, fold) == "val"]
    return [*validated, *((entry, None) for entry in entries if entry.split in ("calibration", "test"))]


def predict_all(model: SlideModel, work: Work, what: str) -> dict[str, Prediction]:
    def predict(entry: SlideEntry, fold: int | None) -> Prediction:
        answer = model.only(fold).predict(entry)
        return replace(answer, scores=answer.scores.pooled()) if answer.scores and pools(model, entry) else answer

    mine = ranks.my_share(work)
    answers = ranks.rejoin([predict(*one) for one in track(mine, len(mine), what)])
    return {answer.slide_id: answer for answer in answers}


def pools(model: SlideModel, entry: SlideEntry) -> bool:
    """A slide's label is no truth for a tile of any tissue, and imported tiles may be too many to keep."""
    return model.takes_features(entry) or model.on_tissue


def labelled_scores(
    task: Task, scored: Sequence[tuple[SlideEntry, np.ndarray | None]]
) -> tuple[pd.DataFrame, np.ndarray]:
    """Those slides that have a score, as `fit_rule` takes them."""
    called = [(entry, score) for entry, score in scored if score is not None]
    slides = pd.DataFrame([(entry.patient, entry.label(task)) for entry, _ in called], columns=["patient", "label"])
    return slides, np.reshape([score for _, score in called], (-1, len(task.classes)))


def as_scores(entries: Sequence[SlideEntry], answers: Answers, with_tiles: bool = True) -> list[Scores]:
    rows = {name: one.row() for name, one in answers.items()}
    tiles = {name: one.scores for name, one in answers.items() if one.scores and with_tiles}
    return cohort_scores(answers[entries[0].slide_id].task, entries, rows, tiles)


def write_answers(out: Path, entries: Sequence[SlideEntry], answers: Answers, seen: Seen, **cells: Any) -> None:
    rows = [replace(answers[entry.slide_id], **cells).row() for entry in entries]
    about = [{"patient": entry.patient, "seen": seen.verdict(entry), "split": entry.split} for entry in entries]
    write_tables(out, [row | own for row, own in zip(rows, about, strict=True)])


def evaluate_held_out(
    model: SlideModel,
    tiles: CohortTiles,
    calibrating: Answers,
    parameters: dict[str, Any],
    splits: pd.DataFrame,
    crossval: pd.DataFrame | None = None,
) -> Evaluation | None:
    """Returns the figures to the rank that writes. The slides that were `calibrating` are not scored again.

    `crossval` is the metrics of the study that this model ends, which its card and its reports then give.
    """
    root, work, rule, figures = model.root, held_out(tiles), model.rule, None
    answers = predict_all(model, [one for one in work if one[0].slide_id not in calibrating], "Evaluating")
    for name, one in calibrating.items():
        probabilities = None if one.score is None else rule.probabilities(one.score)
        answers[name] = replace(one, rule=rule, probabilities=probabilities)
    groups = {root / "eval": ([entry for entry, _ in work], answers)}
    tested = [entry for entry in tiles.used_entries if entry.split in ("calibration", "test") and entry.annotation]
    if tested and model.finder:
        groups[root / "eval" / BY_OUTLINES] = (
            tested,
            predict_all(model, [(entry, None) for entry in tested], "Outlines"),
        )
    if ranks.is_writer():
        scores, *others = [as_scores(*group) for group in groups.values()]
        write_csv(root / "eval" / PAIRED_SCORES, nameless_scores(scores[0]))
        scores += [replace(own[0], variant=BY_OUTLINES) for own in others]
        levels = LEVELS[any(pools(model, entry) for entry, _ in work) :]
        figures = write_evaluation(root / "eval", scores, tiles.entries_with_sites, levels)
        figures = replace(figures, metrics=pd.concat([crossval, figures.metrics], ignore_index=True))
        write_summary(root / SUMMARY, model.task, parameters, splits, figures)
    ranks.wait_for_all()
    # Only now is it known what must stand beside each call.
    cells: dict[str, Any] = {"caution": caution_of(model.trained, read_summary(root)), "version": model.version}
    seen, writers = Seen.by([root]), [one for one in model.writers if not isinstance(one, WriteDicom)]
    fold_of = {entry.slide_id: fold for entry, fold in work}
    for out, (entries, own) in groups.items():
        for entry in ranks.my_share([entry for entry in entries if entry.has_pixels]):
            with suppress(SlideError):  # Its row says so.
                answer, survey = own[entry.slide_id], entry.survey()
                if pools(model, entry):
                    answer = model.only(fold_of.get(entry.slide_id)).predict(entry, survey)
                SlideFolder(out, entry.slide_id, model.name).write(replace(answer, **cells), survey, "", writers)
        if ranks.is_writer():
            write_answers(out, entries, own, seen, **cells)
    ranks.wait_for_all()
    return figures
