"""One model's answer for one slide."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import shapely

from monai_apps.base.errors import NoCall, SlideError, remarks
from monai_apps.results.tile_scores import PLACES, TileScores, as_columns, as_matrix
from monai_apps.stats.class_calibration import BAND_COLUMNS, Rule, rule_of
from monai_apps.tasks.task import INDETERMINATE, Task, task_of
from monai_apps.tiling.selection import TISSUE

SYNTHETIC_NOTE = "trained on synthetic data: not for real slides"
Row = dict[str, Any]


def shown_class(task: Task, rule: Rule, probabilities: np.ndarray | None) -> int:
    """The class that `probability` and the heat map are of: the finding, or of more classes the leading one."""
    return 1 if task.is_binary or probabilities is None else int(rule.lead(probabilities))


def called(task: Task, rule: Rule, probabilities: np.ndarray | None) -> Row:
    """The cells that hold a call."""
    if probabilities is None:
        return {"call": ""} | dict.fromkeys(["probability", *task.columns()])
    call = INDETERMINATE if rule.is_close(probabilities) else task.classes[rule.lead(probabilities)]
    cells = {"probability": probabilities[shown_class(task, rule, probabilities)]} | as_columns(task, probabilities)
    return {"call": call} | {name: float(value) for name, value in cells.items()}


@dataclass(frozen=True, kw_only=True)
class Prediction:
    slide_id: str
    task: Task
    tile_um: float | None
    """None where the tiles are another tool's, and so off our grid."""
    rule: Rule
    """For the slide's probabilities or, where the target is outlined, for each tile's."""
    note: str
    version: str = ""
    caution: str = ""
    """What must stand beside every call of this model."""
    status: str = "ok"
    reason: str = ""
    scores: TileScores | None = None
    score: np.ndarray | None = None
    """For each class, the mean over the tumour tiles, before calibration."""
    probabilities: np.ndarray | None = None
    tumor_mm2: float | None = None
    tumor_from: str = ""
    region: shapely.Geometry | None = None
    """The tumour that a biomarker's tiles were chosen in."""
    left_out: pd.DataFrame | None = None
    """Tiles that were not fit to score, each with its `reason`."""
    mpp: float | None = None
    file_mpp: float | None = None

    @property
    def model(self) -> str:
        return self.task.name

    @property
    def shown(self) -> int:
        return shown_class(self.task, self.rule, self.probabilities)

    @cached_property
    def tiles(self) -> pd.DataFrame:
        """The tile table, of tiles whose places are known."""
        if not self.scores or "x" not in self.scores.places:
            return pd.DataFrame(columns=[*PLACES, "probability"])
        return self.scores.table(self.task, self.shown)

    @property
    def in_tumor(self) -> np.ndarray:
        """Which of the tiles: those that TumorNet finds, or all that a biomarker scored as tumour."""
        if self.scores and self.task.outlined:
            return self.rule.lead(self.scores.probabilities) == 1
        return np.full(len(self.tiles), self.tumor_from != TISSUE)

    def without_answer(self, error: SlideError | NoCall) -> "Prediction":
        return replace(self, status=error.status, reason=str(error), score=None, probabilities=None)

    def row(self) -> Row:
        row = {
            "slide_id": self.slide_id,
            "model": self.model,
            "status": self.status,
            "reason": self.reason,
            **dict.fromkeys(["call", "probability"]),
            "tiles": len(self.scores or ()),
            "tumor_mm2": self.tumor_mm2,
            "score": None if self.score is None else float(self.score[self.shown]),
            "tumor_from": self.tumor_from,
            **dict.fromkeys(["threshold", *BAND_COLUMNS]),
            "guarantee": "" if self.task.outlined else self.rule.guarantee,
            "note": self.note,
            "caution": self.caution if self.probabilities is not None else "",
            "mpp": self.mpp,
            "file_mpp": self.file_mpp,
            "model_version": self.version,
            "classes": "|".join(self.task.classes),
        }
        return row | called(self.task, self.rule, self.probabilities) | self.rule.cells(self.task)


def shown_in(row: Row) -> int:
    task = task_of(row)
    probabilities = None if row["probability"] is None else as_matrix(task, pd.DataFrame([row]))[0]
    return shown_class(task, rule_of(task, row), probabilities)


def in_words(row: Row) -> str:
    if row["status"] != "ok":
        return f"{row['status'].replace('_', ' ')}: {row['reason']}"
    remark, task = f"; {row['reason']}" if row["reason"] else "", task_of(row)
    if task.outlined:
        return f"{row['tumor_mm2']:.2f} mm² of tumour{remark}"
    if task.is_binary:
        figures = f"probability of {task.classes[1]} {row['probability']:.2f}, threshold {row['threshold']:.2f}"
    else:
        figures = ", ".join(
            f"{name} {row[column]:.2f}" for name, column in zip(task.classes, task.columns(), strict=True)
        )
    tiles = f"{row['tiles']} tiles" + " of all tissue" * (row["tumor_from"] == TISSUE)
    return remarks(f"{row['call']} ({figures}, {tiles}){remark}", row["caution"])


def uses_tumor(row: Row) -> bool:
    """Whether another outline would change it."""
    return not task_of(row).outlined and row["tumor_from"] != TISSUE


def called_in(row: Row) -> int:
    """The class that was called or, with no call, the one whose probability is shown."""
    classes = task_of(row).classes
    return classes.index(row["call"]) if row["call"] in classes else shown_in(row)
