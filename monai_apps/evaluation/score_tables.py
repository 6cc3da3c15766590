"""A table of predictions that a user gives to be judged. It may be another tool's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from monai_apps.base.cells import as_number, column_name
from monai_apps.base.errors import Problem, Status, UserError, listed, some
from monai_apps.base.progress import say
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.tables import read_table
from monai_apps.evaluation.scores import cohort_scores
from monai_apps.results.slide_files import SlideFiles
from monai_apps.results.tile_scores import TileScores
from monai_apps.tasks.catalog import BIOMARKERS, BUILT_IN, name_for, task_in_row
from monai_apps.tasks.scores import Scores
from monai_apps.tasks.task import Task
from monai_apps.tiling.selection import TumorSource

KNOWN_COLUMNS = ("slide_id", "probability", "model", "status", "threshold", "patient", "split")
NO_PROBABILITY = ["", "na", "nan", "n/a"]
Row = dict[str, Any]


def read_scores(path: Path, entries: Sequence[SlideEntry]) -> list[Scores]:
    return PredictionsFile.read(path).scores(entries)


@dataclass(frozen=True)
class PredictionsFile:
    """The table's cells, as text. It has a `status` for each row, and a `model` only if the file names any."""

    path: Path
    table: pd.DataFrame

    @classmethod
    def read(cls, path: Path) -> Self:
        table = read_table(path, ["slide_id", "probability"], known=KNOWN_COLUMNS)
        if table.empty:
            raise UserError("no predictions", "add one row for each slide", path)
        if any(table.get("model", [])):
            names = table.model.map(name_for)
            table["model"] = names.groupby(names.str.casefold()).transform("first")
        else:
            table = table.drop(columns="model", errors="ignore")
        if "status" not in table:
            is_empty = table.probability.str.casefold().isin(NO_PROBABILITY)
            table["status"] = np.where(is_empty, "no_call", "ok")
        return cls(path, table.assign(status=table.status.str.casefold()))

    @property
    def tasks(self) -> dict[str, Task]:
        """The tasks that the table names, by their models' names."""
        if "model" not in self.table:
            return {}
        tasks: dict[str, Task] = {}
        first_rows = self.table[~self.table.filter(["model", "classes", "task"]).duplicated()]
        for number, row in first_rows.to_dict("index").items():
            if row["model"] not in BUILT_IN and not row.get("classes") and not row.get("task"):
                raise UserError(
                    f"row {number}: the model must be one of {', '.join(BUILT_IN)}, or else a column 'classes' must "
                    "list its classes, as in wildtype|mutant",
                    path=self.path,
                )
            task = task_in_row(row)
            if tasks.setdefault(row["model"], task) != task:
                raise UserError(f"{task.name} stands with different classes", "predict with one bundle", self.path)
        return tasks

    def scores(self, entries: Sequence[SlideEntry]) -> list[Scores]:
        """Return the scores of each model in the table. The entries must have been read with the labels of `tasks`."""
        table = self.table
        tasks = self.tasks
        if not tasks:
            task = self.only_labelled_biomarker(entries)
            tasks = {task.name: task}
            table = table.assign(model=task.name)
        rows = self.rows_with_numbers(table, tasks)

        all_scores = []
        for model, model_rows in self.within_cohort(table, entries).groupby("model"):
            self.require_one_bundle(model, model_rows)
            by_slide = {slide_id: rows[number] for number, slide_id in model_rows.slide_id.items()}
            all_scores += self.model_scores(tasks[model], by_slide, entries)
        if not all_scores:
            columns = " or ".join(task.label_source for task in tasks.values())
            raise UserError("the manifest labels none of these slides", f"fill in its {columns} column", self.path)
        return all_scores

    def only_labelled_biomarker(self, entries: Sequence[SlideEntry]) -> Task:
        """Return the task of a table with no model column, if the manifest leaves no doubt about it."""
        labelled = [task for task in BIOMARKERS.values() if any(entry.has_label(task) for entry in entries)]
        if len(labelled) != 1 or "classes" in self.table:
            raise UserError("no model column", "add one that names the label's column, such as braf", self.path)
        return labelled[0]

    def rows_with_numbers(self, table: pd.DataFrame, tasks: dict[str, Task]) -> dict[int, Row]:
        """Return the rows by their places in the file, with their numbers parsed. An unreadable row is refused."""
        rows = {}
        problems = []
        is_repeated = table.duplicated(["slide_id", "model"])
        for number, cells in table.to_dict("index").items():
            where = f"row {number}"
            if cells["status"] not in list(Status):
                problems.append(Problem(f"the status must be one of {', '.join(Status)}", path=where))
            if is_repeated[number]:
                problems.append(Problem("this slide and model stand twice", "keep one row", where))
            numbers, causes = read_numbers(tasks[cells["model"]], cells)
            problems += [Problem(cause, path=where) for cause in causes]
            rows[number] = cells | numbers
        if problems:
            raise UserError(listed(problems), path=self.path)
        return rows

    def within_cohort(self, table: pd.DataFrame, entries: Sequence[SlideEntry]) -> pd.DataFrame:
        """Return the rows of the manifest's slides.

        A results folder may hold several cohorts. In another tool's table, other slides are more likely misspelt.
        """
        is_known = table.slide_id.isin([entry.slide_id for entry in entries])
        unknown = sorted(set(table.slide_id[~is_known]))
        if not unknown:
            return table
        if "model_version" not in table or not is_known.any():
            remedy = "give the manifest that these slides are in"
            raise UserError(f"{some(unknown)} not in the manifest", remedy, self.path)
        say(f"{self.path}: {len(unknown)} slides are not in the manifest and are left out: {some(unknown)}")
        return table[is_known]

    def require_one_bundle(self, model: str, rows: pd.DataFrame) -> None:
        versions = set(rows[rows.status == Status.OK].get("model_version", [])) - {""}
        if len(versions) > 1:
            cause = f"{len(versions)} different {model} bundles scored these slides"
            raise UserError(cause, "predict with one", self.path)

    def model_scores(self, task: Task, rows: dict[str, Row], entries: Sequence[SlideEntry]) -> list[Scores]:
        labelled = [entry for entry in entries if entry.has_label(task)]
        unlabelled = rows.keys() - {entry.slide_id for entry in labelled}
        if unlabelled:
            say(f"{task.name}: {len(unlabelled)} of {len(rows)} slides have no label in the manifest and are left out")
        rows = {slide_id: row for slide_id, row in rows.items() if slide_id not in unlabelled}
        return cohort_scores(task, labelled, rows, self.read_tiles(task, rows)) if rows else []

    def read_tiles(self, task: Task, rows: dict[str, Row]) -> dict[str, TileScores]:
        """Return the tile tables that lie beside the predictions, by their slides' ids."""
        tiles = {}
        for slide_id, row in rows.items():
            # A slide's label is no truth for its stroma, so tiles of all tissue are not judged.
            if row["status"] != Status.OK or row.get("tumor_from") == TumorSource.TISSUE:
                continue
            path = SlideFiles(self.path.parent, slide_id, task.name).tiles
            if path.is_file():
                tiles[slide_id] = TileScores.from_table(task, pd.read_csv(path))
            elif task.finds_tumor:
                remedy = "TumorNet is judged on its tiles, so keep them beside the predictions"
                raise UserError("no such file", remedy, path)
        return tiles


def read_numbers(task: Task, cells: Row) -> tuple[dict[str, float], list[str]]:
    """Return a row's score, estimate and rule as numbers, and what is wrong with them. NaN stands for an empty cell."""
    rule_columns = sorted(task.rule_cells(task.plain_rule()))
    needs_estimate = cells["status"] == Status.OK and not task.finds_tumor
    numbers = {}
    causes = []
    for column in ("score", *task.estimate_columns, *rule_columns):
        cell = cells.get(column_name(column), "")
        number = as_number(cell)
        if task.gives_probabilities and not 0 <= number <= 1:
            number = np.nan
        numbers[column] = number
        is_needed = (needs_estimate and column in task.estimate_columns) or (cell != "" and column in rule_columns)
        if is_needed and np.isnan(number):
            wanted = "a number from 0 to 1" if task.gives_probabilities else "a number"
            causes.append(f"the {column} must be {wanted}")
    return numbers, causes
