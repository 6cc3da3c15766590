"""One model's answer for one slide."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from monai_apps.cohort.labels import CALL_THRESHOLD, CLASSES

SYNTHETIC_NOTE = "trained on synthetic data: not for real slides"
DECIMALS = 6


def call_for(model: str, probability: float | None) -> str:
    return "" if probability is None else CLASSES[model][int(probability >= CALL_THRESHOLD)]


@dataclass(frozen=True, kw_only=True)
class Prediction:
    slide_id: str
    model: str
    threshold: float
    note: str
    status: str = "ok"
    reason: str = ""
    probability: float | None = None
    tumor_mm2: float | None = None
    tumor_from: str = ""
    tiles: pd.DataFrame | None = None
    """col, row, x, y, width, height, probability, and a column for each variant."""

    @property
    def call(self) -> str:
        return call_for(self.model, self.probability)

    def row(self) -> dict[str, Any]:
        return {
            "slide_id": self.slide_id,
            "model": self.model,
            "status": self.status,
            "reason": self.reason,
            "call": self.call,
            "probability": self.probability,
            "tiles": 0 if self.tiles is None else len(self.tiles),
            "tumor_mm2": self.tumor_mm2,
            "tumor_from": self.tumor_from,
            "threshold": self.threshold,
            "note": self.note,
        }


def in_words(row: dict[str, Any]) -> str:
    if row["status"] != "ok":
        return f"{row['status'].replace('_', ' ')}: {row['reason']}"
    if row["model"] == "tumornet":
        return f"{row['tumor_mm2']:.2f} mm² of tumour"
    return f"{row['call']} (probability of {CLASSES[row['model']][1]} {row['probability']:.2f}, {row['tiles']} tiles)"
