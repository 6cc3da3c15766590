"""Tumours that a person drew in the viewer, and the answers that a new outline replaced."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
import shapely

from monai_apps.cohort.manifest import Case
from monai_apps.digests import digest, file_digest
from monai_apps.files import Receipt, write_csv, write_text
from monai_apps.ownership import discard
from monai_apps.reports.geojson import tumor_document
from monai_apps.reports.prediction import Row
from monai_apps.reports.results import as_table, read_rows
from monai_apps.slides.outline_formats import DRAWN_ON

CORRECTIONS = "corrections.csv"
EARLIER = "earlier.csv"
DRAWN_RECORD = ".tumor.drawn.json"


def outline_of(case: Case) -> str:
    drawn = case.annotation
    return digest(file_digest(drawn), case.tumor_label) if drawn and drawn.is_file() else ""


@dataclass(frozen=True)
class Corrections:
    """Of one slide. No outline is ever replaced: each new one gets the next number."""

    folder: Path

    @property
    def receipt(self) -> Receipt:
        return Receipt(self.folder / DRAWN_RECORD)

    def applied(self, case: Case) -> Case:
        """With the drawn tumour, unless the slide or its manifest's outline has changed since."""
        record = self.receipt.path.is_file() and self.receipt.read(str(case.scan))
        if not record or not (file := self.folder / record["file"]).is_file():
            return case
        if case.annotation and outline_of(case) not in record["replaces"]:
            return case
        return as_drawn(case, file)

    def write(self, shape: shapely.Geometry, qupath_origin: tuple[int, int]) -> Path:
        path = next(path for number in count(1) if not (path := self.folder / f"tumor.{number}.geojson").exists())
        document = tumor_document(shape, qupath_origin) | {"metadata": {DRAWN_ON: date.today().isoformat()}}
        write_text(path, json.dumps(document))
        return path

    def adopt(self, case: Case, path: Path, manifest_row: dict[str, str]) -> None:
        record: dict[str, Any] = self.receipt.read(str(case.scan)) or {"replaces": []}
        replaces = [*record["replaces"], outline_of(case), outline_of(as_drawn(case, path))]
        self.receipt.write(str(case.scan), {"file": path.name, "replaces": replaces, "row": manifest_row}, [])

    def withdraw(self) -> None:
        discard([self.receipt.path])

    def manifest_row(self) -> dict[str, str] | None:
        record = self.receipt.read(None)
        if not record or not (self.folder / record["file"]).is_file():
            return None
        return dict(record["row"]) | {"annotation": f"{self.folder.name}/{record['file']}"}

    def earlier(self) -> list[Row]:
        return read_rows(self.folder / EARLIER) if (self.folder / EARLIER).is_file() else []

    def keep(self, rows: Iterable[Row]) -> None:
        if new := [row | {"replaced": date.today().isoformat()} for row in rows]:
            write_csv(self.folder / EARLIER, as_table([*self.earlier(), *new]))


def as_drawn(case: Case, file: Path) -> Case:
    return replace(case, annotation=file, tumor_label=None)


def write_manifest(out: Path) -> None:
    rows = [
        row for record in sorted(out.glob(f"*/{DRAWN_RECORD}")) if (row := Corrections(record.parent).manifest_row())
    ]
    if rows:
        write_csv(out / CORRECTIONS, pd.DataFrame(rows).fillna(""))
    else:
        discard([out / CORRECTIONS])
