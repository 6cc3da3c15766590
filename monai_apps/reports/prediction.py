"""One model's answer for one slide."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from monai_apps.cohort.labels import CALL_THRESHOLD, CLASSES, INDETERMINATE
from monai_apps.stats.calibration import Calibration

SYNTHETIC_NOTE = "trained on synthetic data: not for real slides"
Row = dict[str, Any]


def call_for(model: str, probability: float | None, low: float | None, high: float | None) -> str:
    if probability is None:
        return ""
    if low is not None and high is not None and low <= probability <= high:
        return INDETERMINATE
    return CLASSES[model][int(probability >= CALL_THRESHOLD)]


@dataclass(frozen=True, kw_only=True)
class Prediction:
    slide_id: str
    model: str
    tile_um: float
    threshold: float
    note: str
    calibration: Calibration | None = None
    status: str = "ok"
    reason: str = ""
    score: float | None = None
    """The mean over the tumour tiles, before calibration."""
    probability: float | None = None
    tumor_mm2: float | None = None
    tumor_from: str = ""
    tiles: pd.DataFrame | None = None
    """col, row, x, y, width, height, probability, and the model's other columns."""

    def row(self) -> Row:
        low, high = (self.calibration.low, self.calibration.high) if self.calibration else (None, None)
        return {
            "slide_id": self.slide_id,
            "model": self.model,
            "status": self.status,
            "reason": self.reason,
            "call": call_for(self.model, self.probability, low, high),
            "probability": self.probability,
            "tiles": 0 if self.tiles is None else len(self.tiles),
            "tumor_mm2": self.tumor_mm2,
            "score": self.score,
            "tumor_from": self.tumor_from,
            "threshold": self.threshold,
            "indeterminate_from": low,
            "indeterminate_to": high,
            "guarantee": self.calibration.guarantee if self.calibration else "",
            "note": self.note,
        }


def in_words(row: Row) -> str:
    if row["status"] != "ok":
        return f"{row['status'].replace('_', ' ')}: {row['reason']}"
    remark = f"; {row['reason']}" if row["reason"] else ""
    if row["model"] == "tumornet":
        return f"{row['tumor_mm2']:.2f} mm² of tumour{remark}"
    figures = f"probability of {CLASSES[row['model']][1]} {row['probability']:.2f}, {row['tiles']} tiles"
    return f"{row['call']} ({figures}){remark}"
