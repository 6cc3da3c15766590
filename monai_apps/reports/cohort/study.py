"""`study.html`: a cross-validation on one page that needs no other file."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.base.version import code_version
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.cohort.outcomes import as_groups, as_measurements, columns_of, is_missing
from monai_apps.evaluation.review import NOT_STATED, Questions
from monai_apps.evaluation.score_tables import STATUSES
from monai_apps.evaluation.scores import Scores
from monai_apps.output.files import write_text
from monai_apps.reports.cohort.evaluation import Evaluation
from monai_apps.reports.cohort.review import TITLES, with_interval
from monai_apps.reports.templating import render
from monai_apps.results.prediction import Row
from monai_apps.tasks.task import Task, name_for

STUDY_PAGE = "study.html"
MAX_CATEGORIES = 12
MIN_NAMED = 3
"""A value that fewer patients share may name one of them."""


@dataclass(frozen=True)
class Design:
    folds: int
    repeats: int
    seed: int
    sites_apart: bool
    trains_tumornet: bool
    label_source: str


def flow(everyone: Sequence[SlideEntry], rows: Mapping[str, Row]) -> list[tuple[str, int, int]]:
    """Each step with its patients and slides. A patient leaves only with the last of their slides."""

    def count(name: str, entries: Sequence[SlideEntry], staying: Sequence[SlideEntry] = ()) -> tuple[str, int, int]:
        patients = {entry.patient_or_slide for entry in entries} - {entry.patient_or_slide for entry in staying}
        return name, len(patients), len(entries)

    labelled = [entry for entry in everyone if entry.slide_id in rows]
    by_status = {name: [entry for entry in labelled if rows[entry.slide_id]["status"] == name] for name in STATUSES}
    return [
        count("In the manifest", everyone),
        count("Left out: no label", [entry for entry in everyone if entry.slide_id not in rows], labelled),
        count("Cross-validated", labelled),
        count("Left out: could not be used", by_status["failed"], [*by_status["ok"], *by_status["no_call"]]),
        count("Left out: no call", by_status["no_call"], by_status["ok"]),
        count("In the results", by_status["ok"]),
    ]


def characteristics(task: Task, entries: Sequence[SlideEntry], time: str) -> list[list[str]]:
    """For each clinical column, by the patient's first slide: a name, and a cell for each class."""
    first = {entry.patient: entry for entry in reversed(entries)}
    table = pd.DataFrame({patient: columns_of(entry) for patient, entry in first.items()}).T.fillna("")
    labels = pd.Series({patient: entry.labels[task.name] for patient, entry in first.items()})
    members = [labels.index[labels == name] for name in task.classes]
    skipped = {name_for(name).casefold() for name in (task.name, time)}  # Censored times have no plain median.
    lines = [["Patients", *(str(len(own)) for own in members)]]
    for column in (str(column) for column in table if name_for(column) not in skipped):
        values = table[column][~table[column].map(is_missing)]
        if values.empty or (values.is_unique and values.str.fullmatch(r"\d{5,}").all()):  # Record numbers.
            continue
        if (numbers := as_measurements(values)) is not None:
            quartiles = [numbers.reindex(own).quantile([0.5, 0.25, 0.75]) for own in members]
            cells = ["" if own.isna().any() else "{:g} ({:g} to {:g})".format(*own) for own in quartiles]
            lines.append([f"{column}: median (quartiles)", *cells])
        else:
            sizes = (groups := as_groups(values)).value_counts()
            if not (shown := [*sizes.index[sizes >= MIN_NAMED][:MAX_CATEGORIES]]):
                continue
            parts = {value: groups == value for value in shown} | {"any other": ~groups.isin(shown)}
            for value, among in ((value, among) for value, among in parts.items() if among.any()):
                counts = [(among.reindex(own, fill_value=False).sum(), len(own)) for own in members]
                lines.append([f"{column}: {value}", *(f"{part} ({part / whole:.0%})" for part, whole in counts)])
        if len(values) < len(first):
            lines.append([f"{column}: {NOT_STATED}", *(str(len(own.difference(values.index))) for own in members)])
    return lines


def records(table: pd.DataFrame) -> list[Any]:
    return list(table.rename(columns={"class": "name"}).itertuples())


def write_study(
    out: Path,
    design: Design,
    settings: Mapping[str, Any],
    everyone: Sequence[SlideEntry],
    scores: Scores,
    rows: Mapping[str, Row],
    figures: Evaluation,
    tables: Mapping[str, pd.DataFrame],
    questions: Questions,
    caution: str,
) -> None:
    task = scores.task
    metrics = figures.metrics[figures.metrics.level == ("tile" if task.outlined else "patient")]
    own, plots = metrics[metrics.variant == ""], ("roc", "reliability", "decision_curve", "survival")
    pictures = {name: file for name in plots if (file := out / f"{task.name}_{name}.png").is_file()}
    labelled = [entry for entry in everyone if entry.slide_id in rows]
    page = render(
        STUDY_PAGE,
        task=task,
        design=design,
        settings={key: value for key, value in settings.items() if value is not None},
        manifest=everyone[0].manifest,
        rows=list(rows.values()),
        guarantees=[name for name, _ in Counter(row["guarantee"] for row in rows.values()).most_common() if name],
        sources=Counter(row["tumor_from"] for row in rows.values() if row["status"] == "ok"),
        flow=flow(everyone, rows),
        characteristics=[] if task.outlined else characteristics(task, labelled, questions.time),
        overall=records(own[own.site == ""]),
        by_site=records(own[(own.site != "") & (own["class"] == "")]),
        by_fold=records(metrics[(metrics.variant != "") & (metrics.site == "") & (metrics["class"] == "")]),
        site_check=records(figures.sites),
        tables={name: records(table) for name, table in tables.items()},
        pictures={name: base64.b64encode(file.read_bytes()).decode() for name, file in pictures.items()},
        questions=questions,
        caution=caution,
        warnings=figures.warnings,
        groupings=TITLES,
        interval=with_interval,
        known=pd.notna,
        version=code_version(),
    )
    write_text(out / STUDY_PAGE, page)
