"""The folder that a prediction writes."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.files import write_csv, write_text
from monai_apps.reports.geojson import write_geojson
from monai_apps.reports.heatmap import write_heatmap
from monai_apps.reports.prediction import DECIMALS, Prediction, call_for, in_words
from monai_apps.slides.survey import Survey

COLUMNS = [
    *("slide_id", "patient", "model", "status", "reason", "call", "probability", "tiles", "tumor_mm2"),
    *("tumor_from", "threshold", "note"),
]
PATIENT_COLUMNS = ["patient", "model", "status", "reason", "call", "probability", "slides", "tumor_mm2", "note"]
SHOWN_ROWS = 12


class SlideFolder:
    """One model's files for one slide. A receipt, written last, says what they were computed from."""

    def __init__(self, out: Path, slide_id: str, model: str) -> None:
        folder = out / slide_id
        self.receipt = folder / f".{model}.json"
        self.tiles = folder / f"{model}_tiles.csv"
        self.heatmap = folder / f"{model}.png"
        self.geojson = folder / f"{model}.geojson"

    def finished_row(self, inputs: str) -> dict[str, Any] | None:
        if not all(file.is_file() for file in (self.receipt, self.tiles, self.heatmap, self.geojson)):
            return None
        receipt = json.loads(self.receipt.read_bytes())
        return receipt["row"] if receipt["inputs"] == inputs else None

    def write(self, prediction: Prediction, survey: Survey | None, inputs: str) -> None:
        # An earlier heat map must not outlive the answer that it showed.
        for file in (self.receipt, self.tiles, self.heatmap, self.geojson):
            file.unlink(missing_ok=True)
        if survey is None or prediction.status == "failed":
            return
        tiles = prediction.tiles
        if tiles is None:
            tiles = pd.DataFrame(columns=["col", "row", "x", "y", "width", "height", "probability"])
        write_csv(self.tiles, tiles.assign(note=prediction.note) if prediction.note else tiles)
        write_heatmap(self.heatmap, prediction, survey)
        write_geojson(self.geojson, prediction, survey.slide.bounds_origin)
        write_text(self.receipt, json.dumps({"inputs": inputs, "row": prediction.row()}))


def write_tables(out: Path, rows: Sequence[dict[str, Any]]) -> None:
    table = pd.DataFrame(rows).astype({"probability": float, "tumor_mm2": float})
    table = table[COLUMNS + [column for column in table if column not in COLUMNS]]
    write_csv(out / "patients.csv", patient_table(table))
    write_csv(out / "predictions.csv", table)


def summary(rows: Sequence[dict[str, Any]], out: Path) -> str:
    """Every answer of a small batch; of a large one, the first failures."""
    shown = rows if len(rows) <= SHOWN_ROWS else [row for row in rows if row["status"] == "failed"][:SHOWN_ROWS]
    counts = ", ".join(f"{count} {status}" for status, count in Counter(row["status"] for row in rows).items())
    notes = sorted({f"{row['model']} was {row['note']}" for row in rows if row["note"]})
    answers = [f"{row['slide_id']}, {row['model']}: {in_words(row)}" for row in shown]
    return "\n".join([*answers, f"{counts}: {out / 'predictions.csv'}", *notes])


def patient_table(slides: pd.DataFrame) -> pd.DataFrame:
    """A patient's probability is the mean over their slides that got one. Slides with no patient have no row."""
    records = []
    for (patient, model), own in slides[slides.patient != ""].groupby(["patient", "model"], sort=False):
        answered = own[own.status == "ok"]
        probability = round(answered.probability.mean(), DECIMALS) if answered.probability.notna().any() else None
        gaps = len(own) - len(answered)
        records.append(
            {
                "patient": patient,
                "model": model,
                "status": "ok" if len(answered) else "no_call" if (own.status == "no_call").any() else "failed",
                "reason": f"{gaps} of {len(own)} slides got no answer" if gaps else "",
                "call": call_for(model, probability),
                "probability": probability,
                "slides": len(answered),
                "tumor_mm2": round(answered.tumor_mm2.sum(), DECIMALS) if len(answered) else None,
                "note": own.note.iloc[0],
            }
        )
    return pd.DataFrame(records, columns=PATIENT_COLUMNS)
