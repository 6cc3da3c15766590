"""Tumours that a person drew in the viewer, and `corrections.csv`, the manifest that lists them."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from itertools import count
from pathlib import Path

import pandas as pd
import shapely

from monai_apps.base.errors import UserError, some
from monai_apps.base.progress import say
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.manifest import OTHER_FILE_COLUMNS, SLIDE_FILE_COLUMNS
from monai_apps.cohort.tables import read_table
from monai_apps.outlines.formats import DRAWN_ON_KEY
from monai_apps.outlines.qupath_export import tumor_document
from monai_apps.output.files import write_csv, write_text
from monai_apps.output.ownership import discard
from monai_apps.output.receipt import Receipt
from monai_apps.results.source import follow_move

CORRECTIONS = "corrections.csv"
DRAWN_RECORD = ".tumor.drawn.json"
NOT_CARRIED = (*SLIDE_FILE_COLUMNS, *OTHER_FILE_COLUMNS, "split")
"""Columns that corrections.csv leaves out. The paths would be wrong from there, and a split might hold no training."""


@dataclass(frozen=True, kw_only=True)
class Drawing:
    """The drawing that is in force for one slide. The fields' names are its keys on disk."""

    file: str
    """Its name in the slide's folder."""
    replaces: list[str]
    """The digests of the outlines that it takes the place of."""
    unscored: bool
    """Whether it was drawn in a folder that had no results yet."""
    row: dict[str, str]
    """The slide's row for corrections.csv."""
    out: str
    """Where the results folder lay."""


@dataclass(frozen=True)
class Corrections:
    """The drawings of one slide. No file is ever replaced: each new drawing gets the next number."""

    folder: Path

    @property
    def receipt(self) -> Receipt:
        return Receipt(self.folder / DRAWN_RECORD)

    def recorded_drawing(self, scan: str | None = None) -> Drawing | None:
        """Return the drawing on record. With a `scan`, return it only if it was drawn on that scan."""
        stored = self.receipt.read(scan) if self.receipt.path.is_file() else None
        return Drawing(**stored) if stored else None

    def current_drawing(self, scan: str | None = None) -> Drawing | None:
        """Return the drawing on record, if its file is still there."""
        drawing = self.recorded_drawing(scan)
        return drawing if drawing and (self.folder / drawing.file).is_file() else None

    def apply(self, entry: SlideEntry) -> SlideEntry:
        """Return the entry with its drawn tumour. If the scan or its own outline has changed since, return it as is."""
        if not self.receipt.path.is_file():  # Most slides have no drawing, and their scan need not be read.
            return entry
        drawing = self.current_drawing(entry.scan)
        if drawing is None or entry.outline_digest not in ("", *drawing.replaces):
            return entry
        return with_drawing(entry, self.folder / drawing.file)

    def is_of_another_scan(self, entry: SlideEntry) -> bool:
        return self.current_drawing() is not None and self.current_drawing(entry.scan) is None

    def lapse(self, entry: SlideEntry) -> str:
        """Return why the drawing on record does not hold for the slide as it is given now, if it does not."""
        drawing = self.recorded_drawing()
        if drawing is None or self.apply(entry) is not entry:
            return ""
        if self.current_drawing() is None:
            reason = "its file is gone"
        elif self.is_of_another_scan(entry):
            reason = "it is of an earlier scan"
        else:
            reason = "the manifest gives a new outline"
        return f"the tumour that a person drew, in {drawing.file}, is no longer used, since {reason}"

    def update(self, entry: SlideEntry) -> None:
        """Note where the slide lies now, and what its manifest says of it."""
        drawing = self.recorded_drawing(entry.scan)
        if drawing is None or entry.scan is None:
            return
        updated = replace(drawing, row=drawing.row | manifest_cells(entry), out=str(self.folder.parent.resolve()))
        if updated != drawing:
            self.receipt.write(entry.scan, vars(updated))

    def write(self, tumor: shapely.Geometry, qupath_origin: tuple[int, int]) -> Path:
        """Save a tumour under the next free number, and return its file. It is not in force until it is adopted."""
        candidates = (self.folder / f"tumor.{number}.geojson" for number in count(1))
        path = next(path for path in candidates if not path.exists())
        document = tumor_document(tumor, qupath_origin) | {"metadata": {DRAWN_ON_KEY: date.today().isoformat()}}
        write_text(path, json.dumps(document))
        return path

    def adopt(self, entry: SlideEntry, path: Path, unscored: bool) -> None:
        """Put a saved drawing in force, in place of the entry's own outline and of any earlier drawing."""
        earlier = self.recorded_drawing(str(entry.scan))
        replaced_before = earlier.replaces if earlier else []
        drawing = Drawing(
            file=path.name,
            replaces=[*replaced_before, entry.outline_digest, with_drawing(entry, path).outline_digest],
            unscored=earlier.unscored if earlier else unscored,
            row=(earlier.row if earlier else {}) | manifest_cells(entry),
            out=str(self.folder.parent.resolve()),
        )
        self.receipt.write(str(entry.scan), vars(drawing))

    def withdraw(self) -> None:
        discard([self.receipt.path])


def with_drawing(entry: SlideEntry, file: Path) -> SlideEntry:
    return replace(entry, annotation=file, tumor_label=None)


def manifest_cells(entry: SlideEntry) -> dict[str, str]:
    """Return a slide's cells for corrections.csv: what identifies it, and its manifest's other columns."""
    cells = {
        "slide": str(entry.slide.resolve()),
        "slide_id": entry.slide_id,
        "patient": entry.patient,
        "annotation": "",
        "mpp": str(entry.given_mpp or ""),
        "scene": str(entry.scene or ""),
    }
    if entry.manifest and entry.row:
        with suppress(UserError, KeyError):  # The manifest may have changed since it was read.
            for column, cell in read_table(entry.manifest, [], SLIDE_FILE_COLUMNS).loc[entry.row].items():
                if column not in NOT_CARRIED:
                    cells.setdefault(column, cell)
    return cells


def drawings_in(out: Path) -> dict[str, Drawing]:
    """Return the drawings that are in force in a results folder, by their slides' ids."""
    drawings = {}
    for record in sorted(out.glob(f"*/{DRAWN_RECORD}")):
        if drawing := Corrections(record.parent).current_drawing():
            drawings[record.parent.name] = drawing
    return drawings


def write_manifest(out: Path) -> None:
    """Write corrections.csv, or remove it if it has no row. Every path in it leads to the scan that was drawn on."""
    folder = out.resolve()
    rows = []
    lost = []
    for slide_id, drawing in drawings_in(out).items():
        slide = follow_move(Path(drawing.row["slide"]), drawing.out, folder)
        scan = SlideEntry(slide=slide, slide_id=slide_id, scene=int(drawing.row["scene"] or 1)).scan
        if scan is None or Corrections(out / slide_id).current_drawing(scan) is None:
            lost.append(slide_id)
            continue
        rows.append(drawing.row | {"slide": os.path.relpath(slide, folder), "annotation": f"{slide_id}/{drawing.file}"})
    if lost:
        say(f"{CORRECTIONS} leaves out {some(lost)}, whose scans have moved; run melapath view with --slides FOLDER")
    if not rows:
        discard([out / CORRECTIONS])
        return
    table = pd.DataFrame(rows).fillna("")
    empty_columns = [column for column in ("mpp", "scene") if not table[column].any()]
    write_csv(out / CORRECTIONS, table.drop(columns=empty_columns))


def refresh_manifest(out: Path) -> None:
    """Write corrections.csv after a prediction, which must not fail if the user has edited that file."""
    try:
        write_manifest(out)
    except UserError as error:
        say(f"{CORRECTIONS} is not brought up to date: {error}")
