"""Predictions from a file, which may be another tool's, with the tile tables beside it if there are any."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.base.cells import as_number, column_name
from monai_apps.base.errors import UserError, listed, some
from monai_apps.base.progress import say
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.cohort.tables import read_table
from monai_apps.evaluation.scores import Scores, cohort_scores
from monai_apps.results.tile_scores import TileScores
from monai_apps.stats.class_calibration import BAND_COLUMNS
from monai_apps.tasks.task import BIOMARKERS, BUILT_IN, Task, name_for, task_of
from monai_apps.tiling.selection import TISSUE

STATUSES = ("ok", "no_call", "failed")
KNOWN_COLUMNS = ("slide_id", "probability", "model", "status", "threshold", "patient", "split")
Row = dict[str, Any]


def as_probability(cell: str) -> float:
    return value if 0 <= (value := as_number(cell)) <= 1 else np.nan


@dataclass(frozen=True)
class PredictionsFile:
    path: Path
    table: pd.DataFrame
    """As text."""

    @classmethod
    def read(cls, path: Path) -> "PredictionsFile":
        table = read_table(path, ["slide_id", "probability"], known=KNOWN_COLUMNS)
        if table.empty:
            raise UserError(f"{path}: no predictions; add one row for each slide")
        if any(table.get("model", [])):
            names = table.model.map(name_for)
            table["model"] = names.groupby(names.str.casefold()).transform("first")
        else:
            table = table.drop(columns="model", errors="ignore")
        if "status" not in table:
            empty = table.probability.str.casefold().isin(["", "na", "nan", "n/a"])
            table["status"] = np.where(empty, "no_call", "ok")
        return cls(path, table.assign(status=table.status.str.casefold()))

    @property
    def tasks(self) -> dict[str, Task]:
        """By the models' names. Nothing for a table with no model column."""
        tasks: dict[str, Task] = {}
        named = self.table.filter(["model", "classes"]).drop_duplicates() if "model" in self.table else pd.DataFrame()
        for number, row in named.to_dict("index").items():
            if row["model"] not in BUILT_IN and not row.get("classes"):
                raise UserError(
                    f"{self.path}: row {number}: the model must be one of {', '.join(BUILT_IN)}, or else a column "
                    "'classes' must list its classes, as in wildtype|mutant"
                )
            if tasks.setdefault(row["model"], task := task_of(row)) != task:
                raise UserError(f"{self.path}: {task.name} stands with different classes; predict with one bundle")
        return tasks

    def scores(self, entries: Sequence[SlideEntry]) -> list[Scores]:
        """`cases` have the labels of `targets`."""
        path, table, tasks = self.path, self.table, self.tasks
        if "model" not in table:
            tasks = {name: one for name, one in BIOMARKERS.items() if any(entry.has_label(one) for entry in entries)}
            if len(tasks) != 1 or "classes" in table:
                raise UserError(f"{path}: no model column; add one that names the label's column, such as braf")
            table = table.assign(model=next(iter(tasks)))
        parsed = self.parsed(table, tasks)
        if strangers := sorted(set(table.slide_id) - (known := {entry.slide_id for entry in entries})):
            # A results folder may hold several cohorts. In another tool's table, these are more likely misspelt.
            if "model_version" not in table or (table := table[table.slide_id.isin(known)]).empty:
                raise UserError(
                    f"{path}: {some(strangers)} not in the manifest; give the manifest that these slides are in"
                )
            say(f"{path}: {len(strangers)} slides are not in the manifest and are left out: {some(strangers)}")
        scores = []
        for model, rows in table.groupby("model"):
            if len(versions := set(rows[rows.status == "ok"].get("model_version", [])) - {""}) > 1:
                raise UserError(
                    f"{path}: {len(versions)} different {model} bundles scored these slides; predict with one"
                )
            labelled = [entry for entry in entries if entry.has_label(tasks[model])]
            if unlabelled := set(rows.slide_id) - {entry.slide_id for entry in labelled}:
                say(f"{model}: {len(unlabelled)} of {len(rows)} slides have no label in the manifest and are left out")
            own = {name: parsed[number] for number, name in rows.slide_id.items() if name not in unlabelled}
            if own:
                scores += cohort_scores(tasks[model], labelled, own, self.tiles(tasks[model], own))
        if not scores:
            columns = ["annotation" if one.outlined else name for name, one in tasks.items()]
            raise UserError(
                f"{path}: the manifest labels none of these slides; fill in its {' or '.join(columns)} column"
            )
        return scores

    def parsed(self, table: pd.DataFrame, tasks: dict[str, Task]) -> dict[int, Row]:
        """The rows by their numbers, with figures for text."""
        rows, problems, twice = {}, [], table.duplicated(["slide_id", "model"])
        for number, row in table.to_dict("index").items():
            task = tasks[row["model"]]
            rule = {*task.columns("threshold"), *task.columns(BAND_COLUMNS[0]), *BAND_COLUMNS}
            cells = {name: row.get(column_name(name), "") for name in ("score", *task.columns(), *sorted(rule))}
            rows[number] = row | {name: as_probability(cell) for name, cell in cells.items()}
            needed = task.columns() if row["status"] == "ok" and not task.outlined else []
            checks = {
                f"the status must be one of {', '.join(STATUSES)}": row["status"] not in STATUSES,
                "this slide and model stand twice; keep one row": twice[number],
            } | {
                f"the {name} must be a number from 0 to 1": np.isnan(rows[number][name])
                for name, cell in cells.items()
                if name in needed or (cell and name in rule)
            }
            problems += [f"row {number}: {check}" for check, broken in checks.items() if broken]
        if problems:
            raise UserError(f"{self.path}: {listed(problems)}")
        return rows

    def tiles(self, task: Task, rows: dict[str, Row]) -> dict[str, TileScores]:
        found = {}
        for slide_id, row in rows.items():
            if row["status"] != "ok" or row.get("tumor_from") == TISSUE:  # A slide's label is no truth for its stroma.
                continue
            if (path := self.path.parent / slide_id / f"{task.name}_tiles.csv").is_file():
                found[slide_id] = TileScores.from_table(task, pd.read_csv(path))
            elif task.outlined:
                raise UserError(
                    f"{path}: no such file; TumorNet is judged on its tiles, so keep them beside the predictions"
                )
        return found


def read_scores(path: Path, entries: Sequence[SlideEntry]) -> list[Scores]:
    return PredictionsFile.read(path).scores(entries)
