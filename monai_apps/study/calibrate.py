"""`melapath calibrate`: the same weights, with a decision that is fitted on another hospital's patients."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from monai_apps.base.digests import digest
from monai_apps.base.errors import UserError, some
from monai_apps.base.progress import say
from monai_apps.bundle.loading import load_model
from monai_apps.bundle.trained import SUMMARY, bundle_parts, read_finished
from monai_apps.cohort.entry import SlideEntry, inputs_of
from monai_apps.cohort.identity import require_patients
from monai_apps.cohort.seen import FITTED_SPLITS, SPLITS_FILE, Seen, refuse_copies
from monai_apps.evaluation.pairing import PAIRED_SCORES, nameless_scores
from monai_apps.output.files import write_csv, write_text
from monai_apps.output.ownership import claim, discard
from monai_apps.pipeline.predictor import SlidePredictor
from monai_apps.reports.cohort.evaluation import write_evaluation
from monai_apps.reports.cohort.model_card import write_summary
from monai_apps.stats.calibration import MIN_PATIENTS_PER_CLASS, Calibration, FittedOn
from monai_apps.stats.screen import as_screen
from monai_apps.study.derived import extended_splits, inherited_settings, refuse_finished, write_derived
from monai_apps.tasks.scores import Level
from monai_apps.tasks.task import Rule, Task
from monai_apps.tracking.runs import Run
from monai_apps.training.folder import BUNDLE_FILES
from monai_apps.training.held_out import (
    Predictions,
    as_scores,
    labelled_scores,
    predict_all,
    published_fields,
    without_outlines,
    write_held_out_tables,
)
from monai_apps.training.record import closing_words, record_bundle

UNFINISHED = ".calibrating"
CALIBRATION = FittedOn.CALIBRATION.value
"""The split of the patients who fit the new decision."""
TO_CONFIRM = "this is a screen, whose positive call is only a reason to test"


def calibrate(
    root: Path, entries: Sequence[SlideEntry], out: Path, sensitivity: float | None, independent: bool
) -> int:
    """Write a copy of the bundle `root` into `out`, calibrated on these slides. Return the exit status."""
    task = read_finished(root).task
    if task.finds_tumor:
        raise UserError("TumorNet makes no call", "give a biomarker's bundle", root)
    check_sensitivity(task, sensitivity)
    refuse_finished(out, UNFINISHED)
    slides = slides_of_new_patients(root, task, entries, independent)
    require_enough(task, slides, "are new to the model")
    model = load_model(root)
    if model.changes:
        raise UserError(model.changes.cause, "calibrate it as its training left it", root)

    with claim(out, [*BUNDLE_FILES, UNFINISHED], [*inputs_of(entries), *bundle_parts([root])]):
        slides = [without_outlines(entry, model.finder) for entry in slides]
        rule, predictions = fit_decision(model, slides, sensitivity)
        with Run.start(out.resolve().name) as run:
            return write_calibrated(model, rule, slides, predictions, out, run, sensitivity)


def check_sensitivity(task: Task, sensitivity: float | None) -> None:
    if sensitivity is None:
        return
    if not 0.5 <= sensitivity < 1:
        raise UserError(f"--sensitivity {sensitivity:g}: give a share from 0.5 to below 1, such as 0.95")
    if not isinstance(task.plain_rule(), Calibration):
        raise UserError(f"a sensitivity is of one finding, and {task.name} has more classes", "leave it out")


def slides_of_new_patients(
    root: Path, task: Task, entries: Sequence[SlideEntry], independent: bool
) -> list[SlideEntry]:
    """Return the labelled slides of patients that the model was not fitted on.

    Those that the manifest marks `test` will check the new decision, and the others will fit it.
    """
    labelled = [entry for entry in entries if entry.has_label(task)]
    require_patients(labelled)
    refuse_copies(labelled)
    if len(labelled) < len(entries):
        say(f"{len(entries) - len(labelled)} slides have no label for {task.name}, and are left out")

    seen = Seen.read([root])
    if independent:
        seen = Seen(seen.scans)
    elif not seen.has_names:
        say(f"{root} has no {SPLITS_FILE}, so its own slides are recognised, but not other slides of its patients")
    fitted = sorted({entry.patient for entry in labelled if seen.split_of(entry) in FITTED_SPLITS})
    if fitted:
        say(f"Left out, since the model was fitted on them: {some(fitted)}. If these are namesakes, give --independent")
    new = [entry for entry in labelled if entry.patient not in fitted]
    return [entry if entry.split == "test" else replace(entry, split=CALIBRATION) for entry in new]


def require_enough(task: Task, entries: Sequence[SlideEntry], condition: str) -> None:
    """Refuse if a class has too few patients to calibrate on. `condition` says how these slides were chosen."""
    strata = task.patient_strata({entry.patient: entry for entry in entries if entry.split == CALIBRATION})
    for name in task.required_strata:
        count = list(strata.values()).count(name)
        if count < MIN_PATIENTS_PER_CLASS:
            raise UserError(
                f"too few patients: {count} with '{name}' {condition}, outside the test split",
                f"a calibration takes {MIN_PATIENTS_PER_CLASS} of each class",
            )


def fit_decision(
    model: SlidePredictor, slides: Sequence[SlideEntry], sensitivity: float | None
) -> tuple[Rule, Predictions]:
    """Score the slides and fit a new rule. Return it, and the predictions under it."""
    task = model.task
    error_rate = model.rule.error_rate
    # Under the plain rule, an estimate is what a calibration starts from, also where the model is fused.
    model.decision = replace(model.decision, calibration=task.plain_rule(), threshold=None)
    predictions = predict_all(model, [(entry, None) for entry in slides], "Scoring")
    uncalibrated = {}
    for slide_id, prediction in predictions.items():
        answer = prediction.answer
        if answer.is_ok:
            uncalibrated[slide_id] = np.array(answer.estimate)[: len(task.output_names)]
        else:
            say(f"{slide_id}: {answer.status}: {answer.reason}")
    require_enough(task, [entry for entry in slides if entry.slide_id in uncalibrated], "got an answer")

    fitting = [(entry, uncalibrated.get(entry.slide_id)) for entry in slides if entry.split == CALIBRATION]
    labels, scores = labelled_scores(task, fitting)
    rule = task.fit_rule(labels, scores, CALIBRATION, error_rate)
    if sensitivity:
        rule = as_screen(rule, labels.assign(score=scores[:, 1]), sensitivity, task.output_names)
    return rule, {
        slide_id: prediction.decided(rule, calibrated_from=uncalibrated.get(slide_id))
        for slide_id, prediction in predictions.items()
    }


def write_calibrated(
    model: SlidePredictor,
    rule: Rule,
    entries: Sequence[SlideEntry],
    predictions: Predictions,
    out: Path,
    run: Run,
    sensitivity: float | None,
) -> int:
    """Write the new bundle with its evaluation, record it in MLflow, and print its figures."""
    write_text(out / UNFINISHED, "")
    scores = as_scores(entries, predictions, with_tiles=False)[0]
    figures = write_evaluation(out / "eval", [scores], entries, levels=(Level.SLIDE, Level.PATIENT))
    write_csv(out / "eval" / PAIRED_SCORES, nameless_scores(scores))
    # Without the first bundle's table, a new one would pass for that of everyone whom the model has seen.
    if Seen.read([model.root]).has_names:
        write_csv(out / SPLITS_FILE, extended_splits(model.root, entries))

    caution = TO_CONFIRM if sensitivity else ""
    write_derived(model, out, entries, rule, mlflow_run=run.id, caution=caution, settings_digest=digest(model.identity))
    settings = inherited_settings(model)
    settings |= {"model": model.name, "calibrated_from": model.trained.version, "sensitivity": sensitivity}
    new_splits = pd.DataFrame(
        [{"slide_id": entry.slide_id, "patient": entry.patient, "split": entry.split} for entry in entries]
    ).assign(left_out="")
    write_summary(out / SUMMARY, model.task, settings, new_splits, figures)
    write_held_out_tables(out / "eval", entries, predictions, Seen.read([out]), **published_fields(out))

    run.log(params={key: value for key, value in settings.items() if value is not None}, tags={"model": model.name})
    record_bundle(out, run, settings, new_splits, figures)
    discard([out / UNFINISHED])
    print(closing_words(out, figures, seen_splits=[CALIBRATION]))
    return int(figures.metrics.failed.any())
