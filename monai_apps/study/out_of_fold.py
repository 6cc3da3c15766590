"""The folds' rows as one table, and as scores."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from monai_apps.cohort.seen import CROSSVAL
from monai_apps.evaluation.scores import Scores, cohort_scores
from monai_apps.results.prediction import Row, called
from monai_apps.results.tables import SlideFolder
from monai_apps.results.tile_scores import TileScores, as_matrix
from monai_apps.stats.calibration import DECIMALS
from monai_apps.stats.class_calibration import BAND_COLUMNS, rule_of
from monai_apps.study.plan import Plan
from monai_apps.tasks.task import Task

ByFold = Mapping[str, Sequence[Row]]


def pooled_rows(plan: Plan, by_fold: ByFold, version: str) -> dict[str, Row]:
    """By `slide_id`, in the manifest's order."""
    repeats = defaultdict(list)
    for name, rows in by_fold.items():
        for row in rows:
            repeats[row["slide_id"]].append(row | {"fold": name})
    study = {"model_version": version, "split": CROSSVAL}
    return {entry.slide_id: mean_row(plan.task, repeats[entry.slide_id]) | study for entry in plan.entries}


def mean_row(task: Task, rows: Sequence[Row]) -> Row:
    """Over repeats: the mean probability, called by the mean rule. A slide has an answer only if it always had one."""
    first = max(rows, key=lambda row: row["status"] != "ok") | {"fold": " ".join(row["fold"] for row in rows)}
    if len(rows) == 1 or first["status"] != "ok":
        return first
    names = [*task.columns(), *task.columns("threshold"), *task.columns(BAND_COLUMNS[0]), *BAND_COLUMNS, "score"]
    means = pd.DataFrame(rows)[[*dict.fromkeys(names)]].astype(float).mean(skipna=False).round(DECIMALS)
    row = first | {str(name): None if np.isnan(value) else value for name, value in means.items()}
    weakest = max((one["guarantee"] for one in rows), key=lambda words: words.startswith("no guarantee"))
    row |= {"guarantee": weakest, "score": row["score"] if task.is_binary else None}
    return row | called(task, rule_of(task, row), as_matrix(task, pd.DataFrame([row]))[0])


def study_scores(plan: Plan, rows: Mapping[str, Row], by_fold: ByFold, folds: Path) -> list[Scores]:
    """The study's own, and then as variants each fold's and each repeat's."""
    task, tiles = plan.task, {}
    for name, row in rows.items():
        if task.outlined and row["status"] == "ok":
            table = pd.read_csv(SlideFolder(folds / row["fold"] / "results", name, task.name).tiles)
            tiles[name] = TileScores.from_table(task, table)
    whole, parts = cohort_scores(task, plan.entries, rows, tiles)[0], defaultdict[str, list[Row]](list)
    for fold in plan.all_folds:
        for variant in (fold.name, *[f"repeat{fold.repeat}"] * (plan.repeats > 1)):
            parts[variant] += by_fold[fold.name]
    variants = []
    for variant, own in parts.items():
        by_id = {row["slide_id"]: row for row in own}
        entries = [replace(entry, site="") for entry in plan.entries if entry.slide_id in by_id]
        variants.append(replace(cohort_scores(task, entries, by_id, tiles)[0], variant=variant))
    return [whole, *variants]
