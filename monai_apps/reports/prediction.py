"""One model's answer for one slide."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from monai_apps.cohort.labels import CLASSES, INDETERMINATE
from monai_apps.errors import remarks
from monai_apps.stats.calibration import Calibration

SYNTHETIC_NOTE = "trained on synthetic data: not for real slides"
Row = dict[str, Any]


def call_for(model: str, probability: float | None, threshold: float, low: float | None, high: float | None) -> str:
    if probability is None:
        return ""
    if low is not None and high is not None and low <= probability <= high:
        return INDETERMINATE
    return CLASSES[model][int(probability >= threshold)]


@dataclass(frozen=True, kw_only=True)
class Prediction:
    slide_id: str
    model: str
    tile_um: float
    threshold: float
    note: str
    version: str = ""
    caution: str = ""
    """What must stand beside every call of this model."""
    calibration: Calibration | None = None
    status: str = "ok"
    reason: str = ""
    score: float | None = None
    """The mean over the tumour tiles, before calibration."""
    probability: float | None = None
    tumor_mm2: float | None = None
    tumor_from: str = ""
    mpp: float | None = None
    file_mpp: float | None = None
    tiles: pd.DataFrame | None = None
    """col, row, x, y, width, height, probability, and the model's other columns."""

    def row(self) -> Row:
        low, high = (self.calibration.low, self.calibration.high) if self.calibration else (None, None)
        threshold = self.calibration.threshold if self.calibration else self.threshold
        return {
            "slide_id": self.slide_id,
            "model": self.model,
            "status": self.status,
            "reason": self.reason,
            "call": call_for(self.model, self.probability, threshold, low, high),
            "probability": self.probability,
            "tiles": 0 if self.tiles is None else len(self.tiles),
            "tumor_mm2": self.tumor_mm2,
            "score": self.score,
            "tumor_from": self.tumor_from,
            "threshold": threshold,
            "indeterminate_from": low,
            "indeterminate_to": high,
            "guarantee": self.calibration.guarantee if self.calibration else "",
            "note": self.note,
            "caution": self.caution if self.probability is not None else "",
            "mpp": self.mpp,
            "file_mpp": self.file_mpp,
            "model_version": self.version,
        }


def in_words(row: Row) -> str:
    if row["status"] != "ok":
        return f"{row['status'].replace('_', ' ')}: {row['reason']}"
    remark = f"; {row['reason']}" if row["reason"] else ""
    if row["model"] == "tumornet":
        return f"{row['tumor_mm2']:.2f} mm² of tumour{remark}"
    figures = f"probability of {CLASSES[row['model']][1]} {row['probability']:.2f}, threshold {row['threshold']:.2f}"
    return remarks(f"{row['call']} ({figures}, {row['tiles']} tiles){remark}", row["caution"])
