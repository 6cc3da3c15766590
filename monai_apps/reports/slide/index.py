"""The page of a batch: `index.html`, and the same page in the viewer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from monai_apps.reports.slide.cards import cause_and_step, headline_of, kind_of, percent
from monai_apps.reports.slide.page import REPORT
from monai_apps.reports.templating import render
from monai_apps.results.prediction import Row, shown_in
from monai_apps.tasks.task import INDETERMINATE, task_of

# Shapes, so that colour is never the only difference.
CLASS_MARKS = "○●◆▲■▼◇△□▽"
MARKS = {INDETERMINATE: "≈", "no_call": "–", "failed": "✕", "area": ""}
GROUPS = {"no_call": "no call", "area": "measured"}


def cell_of(row: Row) -> dict[str, Any]:
    task, kind = task_of(row), kind_of(row)
    cell = {"kind": kind, "group": GROUPS.get(kind, kind), "mark": MARKS.get(kind), "finding": False}
    if row["status"] != "ok":
        cause = cause_and_step(row["reason"])[0]
        return cell | {"words": cell["group"], "more": cause, "order": -1 - (kind == "failed")}
    if task.outlined:
        return cell | {"words": headline_of(row), "more": row["reason"], "order": row["tumor_mm2"]}
    if kind != INDETERMINATE:
        place = task.classes.index(row["call"])
        mark = CLASS_MARKS[(place + (not task.is_binary)) % len(CLASS_MARKS)]
        cell |= {"group": row["call"], "mark": mark, "finding": task.is_binary and place == 1}
    chance = f"{percent(row['probability'])} for {task.classes[shown_in(row)]}"
    order = row["probability"] + (0 if task.is_binary else shown_in(row))
    return cell | {"words": cell["group"], "more": "; ".join(filter(None, [chance, row["reason"]])), "order": order}


def index_page(
    rows: Sequence[Row],
    has_page: Callable[[str], bool],
    unscored: Mapping[str, str] | None = None,
    notes: Mapping[str, str] | None = None,
) -> str:
    """The viewer gives `unscored`, the patient of each further slide, and `notes` on the drawn ones."""
    patients = {row["slide_id"]: row["patient"] for row in rows}
    patients |= {name: patient for name, patient in (unscored or {}).items() if name not in patients}
    slides: dict[str, dict[str, Any]] = {
        name: {"patient": patient, "link": f"{quote(name, safe='')}/{REPORT}" * has_page(name), "cells": {}}
        for name, patient in patients.items()
    }
    counts: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    cautions: dict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        cell = slides[row["slide_id"]]["cells"][row["model"]] = cell_of(row)
        counts[row["model"]][cell["mark"], cell["group"]] += 1
        if cell["kind"] == "unproven" or row["caution"]:
            cautions[row["model"]][row["caution"] or "it is not known how often this model is wrong"] = None
    titles = {row["model"]: task_of(row).title for row in rows}
    return render(
        "index.html", slides=slides, titles=titles, counts=counts, cautions=cautions, rows=rows, notes=notes or {}
    )
