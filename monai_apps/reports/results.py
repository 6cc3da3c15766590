"""The folder that a prediction writes."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from monai_apps.errors import remarks
from monai_apps.files import Receipt, write_csv
from monai_apps.reports.geojson import write_geojson
from monai_apps.reports.heatmap import write_heatmap
from monai_apps.reports.prediction import Prediction, Row, call_for, in_words
from monai_apps.slides.survey import Survey
from monai_apps.stats.calibration import DECIMALS

COLUMNS = ["slide_id", "patient", "model", "status", "reason", "call", "probability", "tiles", "tumor_mm2"]
PATIENT_COLUMNS = ["patient", "model", "status", "reason", "call", "probability", "slides", "tumor_mm2", "note"]
SHOWN_ROWS = 12
NO_DICOM = "the DICOM results could not be written"


class SlideFolder:
    """One model's files for one slide."""

    def __init__(self, out: Path, slide_id: str, model: str) -> None:
        self.folder = folder = out / slide_id
        self.receipt = Receipt(folder / f".{model}.json")
        self.tiles = folder / f"{model}_tiles.csv"
        self.heatmap = folder / f"{model}.png"
        self.attention = folder / f"{model}_attention.png"
        self.geojson = folder / f"{model}.geojson"
        self.dicom = {kind: folder / f"{model}_{kind}.dcm" for kind in ("seg", "map", "sr")}
        self.files = [self.tiles, self.heatmap, self.attention, self.geojson, *self.dicom.values()]

    def finished_row(self, inputs: str) -> Row | None:
        return self.receipt.read(inputs)

    def write(self, prediction: Prediction, survey: Survey | None, inputs: str, with_dicom: bool) -> Row:
        # An earlier heat map must not outlive the answer that it showed.
        for file in (self.receipt.path, *self.files):
            file.unlink(missing_ok=True)
        row = prediction.row()
        if survey is None or prediction.status == "failed":
            return row
        tiles = prediction.tiles
        if tiles is None:
            tiles = pd.DataFrame(columns=["col", "row", "x", "y", "width", "height", "probability"])
        write_csv(self.tiles, tiles.assign(note=prediction.note) if prediction.note else tiles)
        write_heatmap(self.heatmap, prediction, survey)
        if "attention" in tiles:
            write_heatmap(self.attention, prediction, survey, "attention")
        write_geojson(self.geojson, prediction, survey.slide.bounds_origin)
        if with_dicom and survey.slide.vendor == "dicom":
            from monai_apps.reports.dicom import write_dicom  # highdicom takes a second to import.

            try:
                write_dicom(self.dicom, prediction, survey.slide)
            except (AttributeError, ValueError, TypeError, LookupError) as error:  # The source lacks what DICOM asks.
                return row | {"reason": remarks(row["reason"], f"{NO_DICOM} ({error})")}
        self.receipt.write(inputs, row, self.files)
        return row


def write_tables(out: Path, rows: Sequence[Row]) -> None:
    table = pd.DataFrame(rows).astype({"probability": float, "tumor_mm2": float})
    table = table[COLUMNS + [column for column in table if column not in COLUMNS]]
    write_csv(out / "patients.csv", patient_table(table))
    write_csv(out / "predictions.csv", table)


def summary(rows: Sequence[Row], out: Path) -> str:
    """Every answer of a small batch; of a large one, the first failures."""
    shown = rows if len(rows) <= SHOWN_ROWS else [row for row in rows if row["status"] == "failed"][:SHOWN_ROWS]
    counts = ", ".join(f"{count} {status}" for status, count in Counter(row["status"] for row in rows).items())
    notes = sorted({f"{row['model']} was {row['note']}" for row in rows if row["note"]})
    answers = [f"{row['slide_id']}, {row['model']}: {in_words(row)}" for row in shown]
    return "\n".join([*answers, f"{counts}: {out / 'predictions.csv'}, {out / 'index.html'}", *notes])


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
                "call": call_for(model, probability, own.indeterminate_from.iloc[0], own.indeterminate_to.iloc[0]),
                "probability": probability,
                "slides": len(answered),
                "tumor_mm2": round(answered.tumor_mm2.sum(), DECIMALS) if len(answered) else None,
                "note": own.note.iloc[0],
            }
        )
    return pd.DataFrame(records, columns=PATIENT_COLUMNS)
