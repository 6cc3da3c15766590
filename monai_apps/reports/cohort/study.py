"""`study.html`: a cross-validation on one page that needs no other file."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.base.errors import without_folders
from monai_apps.base.version import code_version
from monai_apps.cohort.entry import SlideEntry
from monai_apps.evaluation.review import Questions
from monai_apps.output.files import write_text
from monai_apps.reports.cohort.evaluation import Evaluation
from monai_apps.reports.cohort.patient_tables import MIN_PATIENTS_TO_NAME, characteristics, patient_flow
from monai_apps.reports.cohort.review import GROUPING_TITLES, REVIEW_PLOTS, failed_promises, with_interval
from monai_apps.reports.templating import render, table_rows
from monai_apps.tasks.answer import Answer
from monai_apps.tasks.promise import Checked, PromiseKind
from monai_apps.tasks.task import Task

STUDY_PAGE = "study.html"


@dataclass(frozen=True)
class Design:
    """How a study was laid out, for its page's methods."""

    folds: int
    repeats: int
    seed: int
    sites_apart: bool
    trains_tumornet: bool
    label_source: str
    """How the label was found, in the user's words."""


def write_study(
    out: Path,
    *,
    task: Task,
    design: Design,
    settings: Mapping[str, Any],
    everyone: Sequence[SlideEntry],
    answers: Mapping[str, Answer],
    figures: Evaluation,
    tables: Mapping[str, pd.DataFrame],
    questions: Questions,
    caution: str,
) -> None:
    """Write the page. `everyone` is the whole manifest, and `answers` are those of its labelled slides, out of fold."""
    judge = task.judge
    metrics = figures.metrics[figures.metrics.level == judge.headline_level]
    of_model = metrics.variant == ""
    of_all_sites = metrics.site == ""
    of_all_classes = metrics["class"] == ""
    by_site = metrics[of_model & ~of_all_sites & of_all_classes]
    if "subgroups" in tables:
        tables = {**tables, "subgroups": shared_by_enough(tables["subgroups"])}
    labelled = [entry for entry in everyone if entry.slide_id in answers]
    promises = [answer.promise for answer in answers.values() if answer.promise]
    page = render(
        f"study/{judge.template}.html",
        task=task,
        judge=judge,
        design=design,
        settings=shown_settings(settings),
        manifest=everyone[0].manifest,
        answers=list(answers.values()),
        promises=list(dict.fromkeys(str(replace(promise, checked=Checked.NOT_YET)) for promise in promises)),
        withdrawn=sum(promise.is_withdrawn for promise in promises),
        failed_promises=failed_promises(tables),
        lacks_promise=any(promise.kind == PromiseKind.NONE for promise in promises),
        tumor_sources=Counter(answer.tumor_from for answer in answers.values() if answer.is_ok),
        flow=patient_flow(everyone, answers),
        characteristics=characteristics(task, labelled, questions.columns) if task.label_columns else None,
        overall=table_rows(metrics[of_model & of_all_sites]),
        by_site=table_rows(shared_by_enough(by_site)),
        has_hidden_sites=len(shared_by_enough(by_site)) < len(by_site),
        by_fold=table_rows(metrics[~of_model & of_all_sites & of_all_classes]),
        site_check=table_rows(figures.sites),
        tables={name: table_rows(table) for name, table in tables.items()},
        pictures=read_pictures(out, task),
        questions=questions,
        caution=caution,
        warnings=figures.warnings,
        groupings=GROUPING_TITLES,
        interval=with_interval,
        known=pd.notna,
        version=code_version(),
    )
    write_text(out / STUDY_PAGE, page)


def shared_by_enough(figures: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of sites or subgroups that are too large to point at one patient."""
    return figures[figures.patients >= MIN_PATIENTS_TO_NAME]


def shown_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    shown = {key: value for key, value in settings.items() if value is not None}
    return {key: without_folders(value) if isinstance(value, str) else value for key, value in shown.items()}


def read_pictures(out: Path, task: Task) -> dict[str, str]:
    """Return the study's plots in base 64, by their names."""
    pictures = {}
    for name in (*task.judge.plot_names, *REVIEW_PLOTS):
        file = out / f"{task.name}_{name}.png"
        if file.is_file():
            pictures[name] = base64.b64encode(file.read_bytes()).decode()
    return pictures
