"""Tumours that a person drew in the viewer, and the answers that a new outline replaced."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
import shapely

from monai_apps.base.digests import digest, file_digest
from monai_apps.base.errors import UserError
from monai_apps.base.progress import say
from monai_apps.cohort.manifest import FURTHER_FILES, SOURCES, SlideEntry
from monai_apps.cohort.tables import read_table
from monai_apps.outlines.formats import DRAWN_ON
from monai_apps.output.files import Receipt, write_csv, write_text
from monai_apps.output.ownership import discard
from monai_apps.reports.slide.geojson import tumor_document
from monai_apps.results.prediction import Row
from monai_apps.results.tables import as_table, read_rows

CORRECTIONS = "corrections.csv"
EARLIER = "earlier.csv"
DRAWN_RECORD = ".tumor.drawn.json"
# The first two would be another slide's paths from here, and a split would leave nothing to train on.
NOT_CARRIED = (*SOURCES, *FURTHER_FILES, "split")


def moved(path: Path, was_out: str, out: Path) -> Path:
    """Results and slides may have been moved together."""
    beside = Path(os.path.normpath(out.absolute() / os.path.relpath(path, was_out)))
    return beside if not path.exists() and beside.exists() else path


def columns_of(entry: SlideEntry) -> dict[str, str]:
    given: dict[str, str] = {}
    with suppress(UserError, KeyError):  # The manifest may have changed since it was read.
        given = read_table(entry.manifest, [], SOURCES).loc[entry.row].to_dict() if entry.manifest and entry.row else {}
    own = {"slide": str(entry.slide.resolve()), "slide_id": entry.slide_id, "patient": entry.patient, "annotation": ""}
    own |= {name: str(value or "") for name, value in (("mpp", entry.given_mpp), ("scene", entry.scene))}
    return own | {name: cell for name, cell in given.items() if name not in (*own, *NOT_CARRIED)}


def outline_of(entry: SlideEntry) -> str:
    drawn = entry.annotation
    return digest(file_digest(drawn), entry.tumor_label) if drawn and drawn.is_file() else ""


@dataclass(frozen=True)
class Corrections:
    """Of one slide. No outline is ever replaced: each new one gets the next number."""

    folder: Path

    @property
    def receipt(self) -> Receipt:
        return Receipt(self.folder / DRAWN_RECORD)

    def applied(self, entry: SlideEntry) -> SlideEntry:
        """With the drawn tumour, unless the slide or its manifest's outline has changed since."""
        record = self.receipt.path.is_file() and self.receipt.read(str(entry.scan))
        if not record or not (file := self.folder / record["file"]).is_file():
            return entry
        return as_drawn(entry, file) if outline_of(entry) in ("", *record["replaces"]) else entry

    def follow(self, entry: SlideEntry) -> None:
        """Bring the record up to date with the slide as it is given now. A drawing that has given way stays gone."""
        if entry.scan is None or not (record := self.receipt.read(None)):
            return
        if self.applied(entry) is entry:
            self.withdraw()
        elif (newer := record | self.about(entry, record)) != record:
            self.receipt.write(entry.scan, newer, [])

    def about(self, entry: SlideEntry, record: dict[str, Any]) -> dict[str, Any]:
        return {"row": record.get("row", {}) | columns_of(entry), "out": str(self.folder.parent.resolve())}

    def write(self, shape: shapely.Geometry, qupath_origin: tuple[int, int]) -> Path:
        path = next(path for number in count(1) if not (path := self.folder / f"tumor.{number}.geojson").exists())
        document = tumor_document(shape, qupath_origin) | {"metadata": {DRAWN_ON: date.today().isoformat()}}
        write_text(path, json.dumps(document))
        return path

    def adopt(self, entry: SlideEntry, path: Path, unscored: bool) -> None:
        record: dict[str, Any] = self.receipt.read(str(entry.scan)) or {"replaces": [], "unscored": unscored}
        replaces = [*record["replaces"], outline_of(entry), outline_of(as_drawn(entry, path))]
        record |= {"file": path.name, "replaces": replaces, **self.about(entry, record)}
        self.receipt.write(str(entry.scan), record, [])

    def withdraw(self) -> None:
        discard([self.receipt.path])

    @property
    def record(self) -> dict[str, Any]:
        record = self.receipt.read(None)
        return record if record and (self.folder / record["file"]).is_file() else {}

    def manifest_row(self) -> dict[str, str]:
        record, out = self.record, self.folder.parent.resolve()
        slide = os.path.relpath(moved(Path(record["row"]["slide"]), record["out"], out), out)
        return dict(record["row"]) | {"slide": slide, "annotation": f"{self.folder.name}/{record['file']}"}

    def earlier(self) -> list[Row]:
        return read_rows(self.folder / EARLIER) if (self.folder / EARLIER).is_file() else []

    def keep(self, rows: Iterable[Row]) -> None:
        if new := [row | {"replaced": date.today().isoformat()} for row in rows]:
            write_csv(self.folder / EARLIER, as_table([*self.earlier(), *new]))


def as_drawn(entry: SlideEntry, file: Path) -> SlideEntry:
    return replace(entry, annotation=file, tumor_label=None)


def drawn_in(out: Path) -> dict[str, Corrections]:
    found = (Corrections(record.parent) for record in sorted(out.glob(f"*/{DRAWN_RECORD}")))
    return {one.folder.name: one for one in found if one.record}


def write_manifest(out: Path) -> None:
    table = pd.DataFrame([one.manifest_row() for one in drawn_in(out).values()]).fillna("")
    if table.empty:
        discard([out / CORRECTIONS])
    else:
        write_csv(out / CORRECTIONS, table.drop(columns=[name for name in ("mpp", "scene") if not table[name].any()]))


def refresh_manifest(out: Path) -> None:
    """After a prediction, which must not fail for it."""
    try:
        write_manifest(out)
    except UserError as error:
        say(f"{CORRECTIONS} is not brought up to date: {error}")
