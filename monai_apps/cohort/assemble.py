"""`melapath manifest`: joins a folder of slides to tables of labels."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from monai_apps.base.errors import UserError, some
from monai_apps.cohort.companions import Neighbours, is_named_as_picture, is_set_aside
from monai_apps.cohort.identity import TCGA_PATIENT, patient_from_name
from monai_apps.cohort.inputs import FEATURE_SUFFIXES, slides_in
from monai_apps.cohort.label_tables import FILE_COLUMNS, Labels
from monai_apps.cohort.slide_names import TCGA_SAMPLE, KeyIndex
from monai_apps.output.files import write_csv
from monai_apps.output.ownership import claim
from monai_apps.tasks.catalog import BIOMARKERS

COHORT_FILE = "cohort.csv"
UNMATCHED_FILE = "unmatched.csv"
# In a TCGA barcode, the sample types below this are tumours.
FIRST_NORMAL_SAMPLE_TYPE = 10
DOUBTFUL_KEY = "a row's key starts its name, but a number follows, so it may be another case; give it a row"


class Unmatched(NamedTuple):
    """A row of unmatched.csv."""

    kind: str
    """Either "slide" or "row"."""
    name: str
    reason: str


@dataclass
class Matching:
    """What came of matching the slides to the rows."""

    manifest_rows: list[dict[str, str]] = field(default_factory=list)
    unmatched: list[Unmatched] = field(default_factory=list)
    matched_by_start: list[str] = field(default_factory=list)
    """The slides that were matched by the start of their name alone, for the user to check."""


def assemble(folder: Path, labels: Labels, tables: Sequence[Path], out: Path) -> str:
    """Write cohort.csv and unmatched.csv into `out`, and return a summary to print.

    `tables` are the files that the labels came from, which must not be written over.
    """
    if not folder.is_dir():
        raise UserError("no such folder", "check the path", folder)
    with claim(out, [COHORT_FILE, UNMATCHED_FILE], tables):
        matching = match_slides(folder, labels, out)
        write_csv(out / UNMATCHED_FILE, pd.DataFrame(matching.unmatched, columns=list(Unmatched._fields)))
        if not matching.manifest_rows:
            raise UserError("no slide matches a row", f"see {out / UNMATCHED_FILE}, and choose the column with --key")
        cohort = pd.DataFrame(matching.manifest_rows).fillna("")
        number_repeated_ids(cohort)
        write_csv(out / COHORT_FILE, cohort)
    lines = describe_cohort(cohort, labels.biomarkers, out) + describe_matching(matching, cohort, labels, out)
    return "\n".join(lines)


def match_slides(folder: Path, labels: Labels, out: Path) -> Matching:
    """Give each slide in the folder its row, and account for every slide and every row that is left over."""
    root = folder.resolve()
    index = KeyIndex(labels.keys)
    slide_ids = dict(slides_in(folder, skip=out))
    companions = find_companions(list(slide_ids), root)
    matches = {slide: index.find(slide, slide_id) for slide, slide_id in slide_ids.items()}
    keys_of_scans = {match.key for slide, match in matches.items() if slide not in companions}

    matching = Matching()
    used_rows: set[int] = set()

    def leave_out(file: Path, reason: str) -> None:
        matching.unmatched.append(Unmatched("slide", relative_path(file, folder), reason))

    for slide, match in matches.items():
        # A row of its own, with its whole name, makes a file a slide whatever that name is.
        has_row_to_itself = match.is_exact and match.key not in keys_of_scans
        if slide in companions and (not has_row_to_itself or is_set_aside(slide, root)):
            leave_out(slide, companions[slide])
            continue
        if match.key is None:
            leave_out(slide, "no row in the table")
            continue
        if match.is_doubtful:
            leave_out(slide, DOUBTFUL_KEY)
            continue
        rows = labels.rows.loc[index.rows[match.key]]
        used_rows.update(rows.index)
        if reason := reason_to_refuse(slide, rows, labels.biomarkers):
            leave_out(slide, reason)
            continue
        key_as_written = labels.keys[rows.index[0]]
        matching.manifest_rows.append(manifest_row(slide, slide_ids[slide], key=key_as_written, rows=rows, out=out))
        if not match.is_exact and not patient_from_name(slide):
            matching.matched_by_start.append(f"{slide.name} as {key_as_written}")

    for file in sorted(folder.rglob("*.partial")):
        leave_out(file, "the download is unfinished")
    for number, key in labels.keys.drop(list(used_rows)).items():
        reason = "no slide in the folder" if key else f"no '{labels.keys.name}', as where cells were merged"
        matching.unmatched.append(Unmatched("row", f"{labels.places[number]}: {key}", reason))
    return matching


def find_companions(files: Sequence[Path], root: Path) -> dict[Path, str]:
    """Return the files that seem to be no H&E slides, each with the reason."""
    neighbours = Neighbours(root)
    neighbours.add(file for file in files if not is_named_as_picture(file, root))
    reasons = {}
    for file in files:
        if file not in neighbours.names or neighbours.is_picture_of_scan(file):
            reasons[file] = "a mask, thumbnail or other picture of a slide"
        elif word := neighbours.stain_word(file):
            reasons[file] = f"IHC, by '{word}' in its name"
    return reasons


def reason_to_refuse(slide: Path, rows: pd.DataFrame, biomarkers: list[str]) -> str:
    """Return why a slide cannot join the cohort although it has rows, or an empty text if it can."""
    sample = TCGA_SAMPLE.search(slide.name)
    if sample and int(sample["type"]) >= FIRST_NORMAL_SAMPLE_TYPE:
        return "normal tissue, by its barcode"
    if "patient" in rows and (rows.patient == "").all() and not patient_from_name(slide):
        return "its row names no patient, as where cells were merged"
    if len(rows.filter([*biomarkers, "patient"]).drop_duplicates()) > 1:
        return "its rows in the table disagree"
    return ""


def manifest_row(slide: Path, slide_id: str, *, key: str, rows: pd.DataFrame, out: Path) -> dict[str, str]:
    """Return a slide's row of cohort.csv: melapath's columns first, and then the table's others.

    Where a patient has several rows, a cell is kept only if they agree on it.
    """
    cells = {str(name): column.iloc[0] if column.nunique() == 1 else "" for name, column in rows.items()}
    for name in FILE_COLUMNS:
        if cells.get(name):
            cells[name] = relative_path(Path(cells[name]), out)

    barcode = patient_from_name(slide)
    file_column = "features" if slide.suffix.lower() in FEATURE_SUFFIXES else "slide"
    row = {
        file_column: relative_path(slide, out),
        "slide_id": slide_id,
        "patient": barcode or cells.get("patient") or key,
    }
    for name in BIOMARKERS:
        if name in cells:
            row[name] = cells[name]
    if barcode:
        row["site"] = cells.get("site") or barcode.split("-")[1]
    sample = TCGA_SAMPLE.search(slide.name)
    if sample and sample["slide"]:
        row["preparation"] = "diagnostic" if sample["slide"].upper() == "DX" else "frozen"
    for name, cell in cells.items():
        row.setdefault(name, cell)
    return row


def relative_path(path: Path, start: Path) -> str:
    """Return the way from the folder `start` to `path`, with forward slashes. A file that is a link keeps its name."""
    return Path(os.path.relpath(path.parent.resolve() / path.name, start.resolve())).as_posix()


def number_repeated_ids(cohort: pd.DataFrame) -> None:
    """Append -1, -2 and so on to the ids that several slides share."""
    ids = cohort.slide_id.str.casefold()
    is_repeated = ids.duplicated(keep=False)
    numbers = cohort[is_repeated].groupby(ids).cumcount() + 1
    cohort.loc[is_repeated, "slide_id"] += "-" + numbers.astype(str)


def describe_cohort(cohort: pd.DataFrame, biomarkers: list[str], out: Path) -> list[str]:
    """Return the lines that count the cohort's slides, patients and labels."""
    lines = [f"{len(cohort)} slides of {cohort.patient.nunique()} patients: {out / COHORT_FILE}"]
    for name in biomarkers:
        labels = cohort.drop_duplicates(["patient", name])[name].replace("", "with no label")
        counts = [f"{count} {label}" for label, count in labels.value_counts().items()]
        lines.append(f"{name}, by patient: {', '.join(counts)}")
    frozen = (cohort.preparation == "frozen").sum() if "preparation" in cohort else 0
    if frozen:
        lines.append(
            f"{frozen} slides are frozen sections, which look unlike diagnostic ones; see the preparation column"
        )
    return lines


def describe_matching(matching: Matching, cohort: pd.DataFrame, labels: Labels, out: Path) -> list[str]:
    """Return the lines that say what was assumed, and what was not matched."""
    lines = []
    if by_start := matching.matched_by_start:
        lines.append(f"{len(by_start)} slides match a row by the start of their name alone: {some(by_start)}")
    if "patient" not in labels.rows and not all(TCGA_PATIENT.match(patient) for patient in cohort.patient):
        lines.append(f"The table has no patient column, so each '{labels.keys.name}' is taken for one patient")
    counts = Counter((entry.kind, entry.reason) for entry in matching.unmatched)
    for (kind, reason), count in counts.items():
        lines.append(f"Not matched, {count} {kind}s: {reason} ({out / UNMATCHED_FILE})")
    return lines
