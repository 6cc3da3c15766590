"""A prediction's files for one slide, and its tables."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import pandas as pd

from monai_apps.base.errors import UserError, remarks
from monai_apps.cohort.manifest import name_key
from monai_apps.output.files import Receipt, unescape, write_csv
from monai_apps.output.ownership import discard, refusal
from monai_apps.results.prediction import Prediction, Row, called, in_words
from monai_apps.results.tile_scores import as_matrix
from monai_apps.stats.calibration import DECIMALS
from monai_apps.stats.class_calibration import BAND_COLUMNS, rule_of
from monai_apps.tasks.task import task_of
from monai_apps.tiling.survey import Survey

COLUMNS = ["slide_id", "patient", "model", "status", "reason", "call", "probability", "tiles", "tumor_mm2"]
PATIENT_COLUMNS = [
    *("patient", "model", "status", "reason", "call", "probability", "slides", "tumor_mm2", "note"),
    *("threshold", "caution"),
]
NUMBERS = ["probability", "tumor_mm2", "score", "threshold", *BAND_COLUMNS, "mpp", "file_mpp"]
SHOWN_ROWS = 12
BY_CLASS = ("probability_", "threshold_", "indeterminate_from_")
Writer = Callable[[Prediction, Survey, "SlideFolder"], str | None]
"""Writes into a slide's folder. If it could not, it says why, and the next run tries again."""


class SlideFolder:
    """One model's files for one slide."""

    def __init__(self, out: Path, slide_id: str, model: str) -> None:
        self.folder = folder = out / slide_id
        self.receipt = Receipt(folder / f".{model}.json")
        self.tiles = folder / f"{model}_tiles.csv"
        self.heatmap = folder / f"{model}.png"
        self.attention = folder / f"{model}_attention.png"
        self.geojson = folder / f"{model}.geojson"
        self.left_out = folder / f"{model}_left_out.csv"
        self.tumor = folder / f"{model}_tumor.geojson"
        self.dicom = {kind: folder / f"{model}_{kind}.dcm" for kind in ("seg", "map", "sr")}
        self.files = [
            self.tiles,
            self.heatmap,
            self.attention,
            self.geojson,
            self.left_out,
            self.tumor,
            *self.dicom.values(),
        ]
        self.everything = [self.receipt.path, *self.files]

    def finished_row(self, inputs: str) -> Row | None:
        return self.receipt.read(inputs)

    def write(self, prediction: Prediction, survey: Survey | None, inputs: str, writers: Sequence[Writer]) -> Row:
        # An earlier heat map must not outlive the answer that it showed.
        discard(self.everything)
        row = prediction.row()
        if survey is None or prediction.status == "failed" or (prediction.scores and prediction.tiles.empty):
            return row
        if failures := remarks(*(write(prediction, survey, self) for write in writers)):
            return row | {"reason": remarks(row["reason"], failures)}
        self.receipt.write(inputs, row, self.files)
        return row


def as_table(rows: Sequence[Row]) -> pd.DataFrame:
    """With the columns of predictions.csv."""
    table = pd.DataFrame(rows)
    by_class = [column for column in table if column.startswith(BY_CLASS)]
    others = [column for column in table if column not in (*COLUMNS, *by_class)]
    return table[COLUMNS + others + by_class].astype(dict.fromkeys(NUMBERS + by_class, float))


def write_tables(out: Path, rows: Sequence[Row], repeats: Collection[int] = ()) -> None:
    """`repeats` are the places of rows whose scan has another row, under another id, for the same patient."""
    table = as_table(rows)
    write_csv(out / "patients.csv", patient_table(table.drop(index=list(repeats))))
    write_csv(out / "predictions.csv", table)


def read_rows(path: Path) -> list[Row]:
    """A predictions.csv as melapath wrote it, with the columns that a release did not have."""
    later = dict.fromkeys(["caution", "mpp", "file_mpp", "model_version", "classes"], "") | {"seen": "unknown"}
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False).map(unescape)
        numbers = [*NUMBERS, *(column for column in table if column.startswith(BY_CLASS))]
        rows = [row | {key: row.get(key, blank) for key, blank in later.items()} for row in table.to_dict("records")]
        return [
            row | {name: float(row[name]) if row[name] else None for name in numbers} | {"tiles": int(row["tiles"])}
            for row in rows
        ]
    except (ValueError, AttributeError) as error:
        raise UserError(refusal(path, "it has been changed since melapath wrote it")) from error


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
    named = slides[slides.patient != ""]
    for (_, model), own in named.groupby([named.patient.map(name_key), "model"], sort=False):
        answered = own[own.status == "ok"]
        gaps = len(own) - len(answered)
        record = {
            "patient": own.patient.iloc[0],
            "model": model,
            "status": "ok" if len(answered) else "no_call" if (own.status == "no_call").any() else "failed",
            "reason": f"{gaps} of {len(own)} slides got no answer" if gaps else "",
            "slides": len(answered),
            "note": own.note.iloc[0],
        }
        if answered.model_version.nunique() > 1:
            record |= {"status": "no_call", "reason": "different bundles scored its slides; predict them all with one"}
        elif len(answered):
            first = answered.iloc[0]
            task = task_of(first)
            mean = None if task.outlined else as_matrix(task, answered).mean(0).round(DECIMALS)
            record |= called(task, rule_of(task, first), mean) | {
                "tumor_mm2": round(answered.tumor_mm2.sum(min_count=1), DECIMALS),
                "threshold": first.threshold,
                "caution": first.caution,
            }
        records.append(record)
    return pd.DataFrame(records, columns=[*PATIENT_COLUMNS, *(name for name in slides if name.startswith(BY_CLASS[0]))])
