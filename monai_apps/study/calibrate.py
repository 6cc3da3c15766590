"""`melapath calibrate`: the same weights, with a decision that is fitted on another hospital's patients."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from monai_apps.base.digests import digest
from monai_apps.base.errors import UserError, some
from monai_apps.base.progress import say
from monai_apps.bundle.loading import load_model
from monai_apps.bundle.trained import SUMMARY, bundle_parts, caution_of, read_finished, read_summary
from monai_apps.cohort.manifest import SlideEntry, inputs_of, require_patients
from monai_apps.cohort.seen import FITTED_SPLITS, SPLITS_FILE, Seen, refuse_copies
from monai_apps.evaluation.pairing import PAIRED_SCORES, nameless_scores
from monai_apps.evaluation.scores import LEVELS
from monai_apps.output.files import write_csv, write_text
from monai_apps.output.ownership import claim, discard
from monai_apps.pipeline.model import SlidePredictor
from monai_apps.reports.cohort.evaluation import write_evaluation
from monai_apps.reports.cohort.model_card import write_summary
from monai_apps.results.prediction import Prediction
from monai_apps.stats.calibration import MIN_PATIENTS_PER_CLASS, Calibration, as_screen
from monai_apps.stats.class_calibration import Rule, fit_rule, plain_rule
from monai_apps.study.derived import inherited_settings, refuse_finished, write_derived
from monai_apps.study.fuse import splits_table
from monai_apps.tasks.task import Task
from monai_apps.tracking.runs import Run
from monai_apps.training.folder import BUNDLE_FILES
from monai_apps.training.held_out import as_scores, labelled_scores, predict_all, without_outlines, write_answers
from monai_apps.training.record import closing_words, record_bundle

UNFINISHED = ".calibrating"
CALIBRATION = "calibration"
TO_CONFIRM = "this is a screen, whose positive call is only a reason to test"


def new_patients(root: Path, task: Task, entries: Sequence[SlideEntry], independent: bool) -> list[SlideEntry]:
    """Those marked `test` check the new decision, and the others fit it."""
    labelled, seen = [entry for entry in entries if entry.has_label(task)], Seen.by([root])
    require_patients(labelled)
    refuse_copies(labelled)
    if len(labelled) < len(entries):
        say(f"{len(entries) - len(labelled)} slides have no label for {task.name}, and are left out")
    if not seen.has_names and not independent:
        say(f"{root} has no {SPLITS_FILE}, so its own slides are recognised, but not other slides of its patients")
    seen = Seen(seen.scans) if independent else seen
    if known := sorted({entry.patient for entry in labelled if seen.split_of(entry) in FITTED_SPLITS}):
        say(f"Left out, since the model was fitted on them: {some(known)}. If these are namesakes, give --independent")
    own = [entry for entry in labelled if entry.patient not in known]
    return [replace(entry, split="test" if entry.split == "test" else CALIBRATION) for entry in own]


def require_enough(task: Task, entries: Sequence[SlideEntry], what: str) -> None:
    for name in task.classes:
        own = {entry.patient for entry in entries if entry.split == CALIBRATION and entry.labels[task.name] == name}
        if len(own) < MIN_PATIENTS_PER_CLASS:
            raise UserError(
                f"too few patients: {len(own)} with '{name}' {what}, outside the test split; "
                f"a calibration takes {MIN_PATIENTS_PER_CLASS} of each class"
            )


def calibrate(
    root: Path, entries: Sequence[SlideEntry], out: Path, sensitivity: float | None, independent: bool
) -> int:
    task = read_finished(root).task
    if task.outlined:
        raise UserError(f"{root}: TumorNet makes no call; give a biomarker's bundle")
    if sensitivity is not None and not 0.5 <= sensitivity < 1:
        raise UserError(f"--sensitivity {sensitivity:g}: give a share from 0.5 to below 1, such as 0.95")
    if sensitivity and not task.is_binary:
        raise UserError(f"a sensitivity is of one finding, and {task.name} has more classes; leave it out")
    refuse_finished(out, UNFINISHED)
    own = new_patients(root, task, entries, independent)
    require_enough(task, own, "are new to the model")
    model = load_model(root)
    if model.changes:
        raise UserError(f"{root}: {model.changes}; calibrate it as its training left it")
    with claim(out, [*BUNDLE_FILES, UNFINISHED], [*inputs_of(entries), *bundle_parts([root])]):
        error_rate, own = model.rule.error_rate, [without_outlines(entry, model.finder) for entry in own]
        # Under the plain rule the probabilities are what a calibration starts from, a fusion's included.
        model.decision = replace(model.decision, calibration=plain_rule(len(task.classes)), threshold=None)
        answers = predict_all(model, [(entry, None) for entry in own], "Scoring")
        for answer in (answer for answer in answers.values() if answer.status != "ok"):
            say(f"{answer.slide_id}: {answer.status}: {answer.reason}")
        require_enough(task, [entry for entry in own if answers[entry.slide_id].status == "ok"], "got an answer")
        fitting = [(entry, answers[entry.slide_id].probabilities) for entry in own if entry.split == CALIBRATION]
        slides, scores = labelled_scores(task, fitting)
        rule = fit_rule(slides, scores, CALIBRATION, error_rate)
        if sensitivity and isinstance(rule, Calibration):
            rule = as_screen(rule, slides.assign(score=scores[:, 1]), sensitivity, task.classes)
        for name, one in answers.items():
            probabilities = None if one.probabilities is None else rule.probabilities(one.probabilities)
            answers[name] = replace(one, rule=rule, probabilities=probabilities)
        with Run.start(out.resolve().name) as run:
            return write_calibrated(model, rule, own, answers, out, run, sensitivity)


def write_calibrated(
    model: SlidePredictor,
    rule: Rule,
    entries: Sequence[SlideEntry],
    answers: dict[str, Prediction],
    out: Path,
    run: Run,
    sensitivity: float | None,
) -> int:
    write_text(out / UNFINISHED, "")
    scores = as_scores(entries, answers, with_tiles=False)[0]
    figures = write_evaluation(out / "eval", [scores], entries, LEVELS[1:])
    write_csv(out / "eval" / PAIRED_SCORES, nameless_scores(scores))
    if Seen.by([model.root]).has_names:  # Or the table would pass for that of everyone whom the model has seen.
        write_csv(out / SPLITS_FILE, splits_table(model.root, entries))
    changes = {"caution": TO_CONFIRM if sensitivity else "", "settings_digest": digest(model.identity)}
    trained = write_derived(model, out, entries, rule, mlflow_run=run.id, **changes)
    settings = inherited_settings(model)
    settings |= {"model": model.name, "calibrated_from": model.trained.version, "sensitivity": sensitivity}
    here = pd.DataFrame(
        [(c.slide_id, c.patient, c.split, "") for c in entries], columns=["slide_id", "patient", "split", "left_out"]
    )
    write_summary(out / SUMMARY, model.task, settings, here, figures)
    caution = caution_of(trained, read_summary(out))
    write_answers(out / "eval", entries, answers, Seen.by([out]), caution=caution, version=trained.version)
    run.log(params={key: value for key, value in settings.items() if value is not None}, tags={"model": model.name})
    record_bundle(out, run, settings, here, figures)
    discard([out / UNFINISHED])
    print(closing_words(out, figures, [CALIBRATION]))
    return int(figures.metrics.failed.any())
