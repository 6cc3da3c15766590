"""The folder that `melapath features` fills: an `.h5` file and a receipt for each slide, and three tables.

A receipt is a hidden file that says what a slide's features were made from, so that a later run can keep them.
"""

import glob
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.base.errors import Status, UserError
from monai_apps.cohort.assemble import relative_path
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.identity import name_key
from monai_apps.cohort.manifest import OTHER_FILE_COLUMNS, SLIDE_FILE_COLUMNS
from monai_apps.cohort.tables import read_table
from monai_apps.output.files import unescape, write_csv, write_text
from monai_apps.output.receipt import Receipt

SETTINGS_DIGEST_FILE = ".features.json"
COHORT_TABLE = "cohort.csv"
EMBEDDINGS_TABLE = "embeddings.csv"
SLIDES_TABLE = "slides.csv"

Row = dict[str, Any]


@dataclass(frozen=True)
class Extraction:
    """How the encoding of one slide ended. The fields' names are keys in stored receipts."""

    status: Status
    reason: str
    tiles: int = 0
    embedding: list[float] | None = None
    """The mean of the tiles' features. It is None for a slide that has no file."""
    patient: str = ""
    scan: str | None = None


@dataclass(frozen=True)
class FeatureFolder:
    """An output folder, to which later runs with the same settings can add slides."""

    root: Path

    def patterns_written(self, entries: Sequence[SlideEntry]) -> list[str]:
        """Return glob patterns for the files that a run on these slides writes. No user's file has a receipt's name."""
        feature_files = [glob.escape(feature_file_name(entry)) for entry in entries]
        return [COHORT_TABLE, EMBEDDINGS_TABLE, SLIDES_TABLE, SETTINGS_DIGEST_FILE, *feature_files]

    def feature_file(self, entry: SlideEntry) -> Path:
        return self.root / feature_file_name(entry)

    def receipt(self, entry: SlideEntry) -> Receipt:
        return Receipt(self.root / f".{entry.slide_id}.json")

    def read_extraction(self, entry: SlideEntry, inputs_digest: str | None) -> Extraction | None:
        """Return a slide's earlier result if its file is whole and, where a digest is given, has the same inputs."""
        stored = self.receipt(entry).read(inputs_digest)
        if not stored:
            return None
        extraction = Extraction(**stored)
        return replace(extraction, status=Status(extraction.status))

    def write_extraction(self, entry: SlideEntry, inputs_digest: str, extraction: Extraction) -> None:
        self.receipt(entry).write(inputs_digest, asdict(extraction), [self.feature_file(entry)])

    def refuse_other_settings(self, settings_digest: str) -> None:
        """Refuse to mix features that were made in different ways."""
        path = self.root / SETTINGS_DIGEST_FILE
        settings_differ = path.is_file() and json.loads(path.read_bytes()) != settings_digest
        if settings_differ and any(self.root.glob("[!.]*.h5")):
            raise UserError("holds features made with other settings", "choose another --out", self.root)

    def write_settings(self, settings_digest: str) -> None:
        write_text(self.root / SETTINGS_DIGEST_FILE, json.dumps(settings_digest))

    def refuse_taken_id(self, entry: SlideEntry) -> None:
        """Refuse a slide if the folder already has its id, for a different patient and a different scan."""
        earlier = self.read_extraction(entry, inputs_digest=None)
        if earlier is None or not earlier.patient or not entry.patient:
            return
        if name_key(entry.patient) != name_key(earlier.patient) and entry.scan not in (None, earlier.scan):
            cause = f"{self.feature_file(entry)} is of another slide, of patient '{earlier.patient}'"
            raise UserError(cause, "give this one another slide_id", entry.where)

    def write_tables(self, entries: Sequence[SlideEntry], extractions: Sequence[Extraction]) -> None:
        """Add these slides to the three tables. One with no features stays in cohort.csv, for a study to count."""
        # The rows of the manifests that these slides came from, whose other columns cohort.csv repeats.
        manifests = {entry.manifest for entry in entries if entry.manifest}
        manifest_rows = {
            path: read_table(path, required=[], any_of=SLIDE_FILE_COLUMNS).to_dict("index") for path in manifests
        }
        cohort = []
        embeddings = []
        slides = []
        for entry, extraction in zip(entries, extractions, strict=True):
            given = manifest_rows[entry.manifest][entry.row] if entry.manifest else {}
            cohort.append(self.cohort_row(entry, extraction, given))
            ids = {"slide_id": entry.slide_id, "patient": entry.patient}
            slides.append(
                {**ids, "status": extraction.status.value, "reason": extraction.reason, "tiles": extraction.tiles}
            )
            if extraction.embedding is not None:
                features = {f"feature_{index}": value for index, value in enumerate(extraction.embedding)}
                embeddings.append({**ids, **features})
        slide_ids = [entry.slide_id for entry in entries]
        replace_rows(self.root / COHORT_TABLE, slide_ids, cohort)
        replace_rows(self.root / EMBEDDINGS_TABLE, slide_ids, embeddings)
        replace_rows(self.root / SLIDES_TABLE, slide_ids, slides)

    def cohort_row(self, entry: SlideEntry, extraction: Extraction, given: Row) -> Row:
        """Return a slide's row in cohort.csv: its files as seen from here, then the rest of its `given` row."""
        row: Row = {"slide_id": entry.slide_id, "patient": entry.patient}
        for column in ("slide", "annotation", *OTHER_FILE_COLUMNS):
            if path := getattr(entry, column):
                row[column] = relative_path(path, self.root)
        row["features"] = "" if extraction.embedding is None else feature_file_name(entry)
        if entry.given_mpp:
            row["mpp"] = str(entry.given_mpp)
        for column, value in given.items():
            row.setdefault(column, value)
        return row


def feature_file_name(entry: SlideEntry) -> str:
    return f"{entry.slide_id}.h5"


def replace_rows(path: Path, slide_ids: Sequence[str], new_rows: Sequence[Row]) -> None:
    """Write a table with `new_rows` in place of those of `slide_ids`. The other slides of earlier runs stay."""
    kept_rows = []
    if path.is_file():
        earlier = pd.read_csv(path, dtype=str, keep_default_na=False).map(unescape)
        feature_columns = earlier.filter(regex=r"^feature_\d+$").columns
        earlier = earlier.astype(dict.fromkeys(feature_columns, float))
        kept_rows = earlier[~earlier.slide_id.isin(slide_ids)].to_dict("records")
    rows = [*kept_rows, *new_rows]
    write_csv(path, pd.DataFrame(rows) if rows else pd.DataFrame(columns=["slide_id", "patient"]))
