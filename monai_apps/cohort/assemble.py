"""`melapath manifest`: join a folder of slides to tables of labels."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from monai_apps.base.errors import UserError, some
from monai_apps.cohort.companions import is_named_as_picture, is_set_aside, pictures_of_scans, stain_words
from monai_apps.cohort.inputs import FEATURE_SUFFIXES, SLIDE_SUFFIXES, slides_in
from monai_apps.cohort.label_tables import FILE_COLUMNS, Labels
from monai_apps.cohort.manifest import TCGA_PATIENT, patient_from_name
from monai_apps.output.files import write_csv
from monai_apps.output.ownership import claim
from monai_apps.tasks.task import BIOMARKERS

TCGA_SAMPLE = re.compile(
    TCGA_PATIENT.pattern + r"-(?P<type>\d\d)[A-Z]?(-\d\d[A-Z]?-(?P<slide>DX|TS|BS|MS))?", re.IGNORECASE
)
FIRST_NORMAL_SAMPLE = 10
DATE_OR_POWER = re.compile(r"[\W_]+((19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d(?!\d)|\d+x(?![a-z\d]))")


def shape_of(name: str) -> str:
    return re.sub(r"[\W_]+", "-", re.sub(r"\d+", "9", name))


class Keys:
    """The rows of the table, by the names that a slide's file may have."""

    def __init__(self, keys: pd.Series) -> None:
        names = keys.str.casefold().map(self.as_file_name)
        self.rows = {str(name): own.index for name, own in keys.groupby(names) if name}
        self.shapes = set(map(shape_of, self.rows))

    @staticmethod
    def as_file_name(key: str) -> str:
        """A table may give a slide's path, or the file of its features."""
        path = Path(key.replace("\\", "/"))
        return path.stem if path.suffix in FEATURE_SUFFIXES else path.name if path.suffix in SLIDE_SUFFIXES else key

    def find(self, slide: Path, slide_id: str) -> tuple[str | None, bool, bool]:
        """The key that is the name, or its longest start to end a word. Is it the whole name? May it be another's?"""
        name, sample = slide_id.casefold(), TCGA_SAMPLE.search(slide.name)
        if whole := next((own for own in (slide.name.casefold(), name) if own in self.rows), None):
            return whole, True, False
        starts = [name[: found.start()] for found in re.finditer(r"[\W_]", name)][::-1]
        barcodes = [sample.group()[:15].casefold() if sample else "", patient_from_name(slide).casefold()]
        key = next((start for start in (*starts, *barcodes) if start in self.rows), None)
        return key, False, key is not None and not barcodes[1] and self.number_goes_on(key, name)

    def number_goes_on(self, key: str, name: str) -> bool:
        """007-2 is a second slide of 007. 21-1003 is no slide of 21, and nor is 21-3 where a row is 21-4."""
        if DATE_OR_POWER.match(rest := name[len(key) :]) or not (more := re.match(r"[\W_]+(\d+)", rest)):
            return False
        key_digits = len(key) - len(key.rstrip("0123456789"))
        counts_slides = int(more[1]) < (100 if key_digits > 2 else 10)
        return not counts_slides or shape_of(key + more[0]) in self.shapes


def companions(slides: Sequence[Path], folder: Path) -> dict[Path, str]:
    pictures = pictures_of_scans(slides) | {slide for slide in slides if is_named_as_picture(slide, folder)}
    stained = stain_words([slide for slide in slides if slide not in pictures], folder)
    reasons = dict.fromkeys(pictures, "a mask, thumbnail or other picture of a slide")
    return reasons | {slide: f"IHC, by '{word}' in its name" for slide, word in stained.items()}


def assemble(folder: Path, labels: Labels, tables: Sequence[Path], out: Path) -> str:
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder; check the path")
    with claim(out, ["cohort.csv", "unmatched.csv"], tables):
        records, unmatched, by_start = match(folder, labels, out)
        write_csv(out / "unmatched.csv", pd.DataFrame(unmatched, columns=["kind", "name", "reason"]))
        if not records:
            raise UserError(f"no slide matches a row; see {out / 'unmatched.csv'}, and choose the column with --key")
        cohort = pd.DataFrame(records).fillna("")
        ids = cohort.slide_id.str.casefold()
        twins = ids.duplicated(keep=False)
        cohort.loc[twins, "slide_id"] += "-" + (cohort[twins].groupby(ids).cumcount() + 1).astype(str)
        write_csv(out / "cohort.csv", cohort)
    lines = summary(cohort, labels.biomarkers, out)
    if by_start:
        lines.append(f"{len(by_start)} slides match a row by the start of their name alone: {some(by_start)}")
    if "patient" not in labels.rows and not all(TCGA_PATIENT.match(patient) for patient in cohort.patient):
        lines.append(f"The table has no patient column, so each '{labels.keys.name}' is taken for one patient")
    counts = Counter(f"{kind}s: {reason}" for kind, _, reason in unmatched)
    return "\n".join([*lines, *(f"Not matched, {n} {what} ({out / 'unmatched.csv'})" for what, n in counts.items())])


def match(folder: Path, labels: Labels, out: Path) -> tuple[list[dict[str, str]], list[list[str]], list[str]]:
    """The manifest's rows, those of unmatched.csv, and the matches that are not exact."""
    keys, slides = Keys(labels.keys), dict(slides_in(folder, out))
    not_slides = companions(list(slides), folder.resolve())
    matches = {slide: keys.find(slide, slide_id) for slide, slide_id in slides.items()}
    taken = {key for slide, (key, _, _) in matches.items() if slide not in not_slides}
    records, unmatched, by_start = [], [], []
    used: set[int] = set()
    for slide, slide_id in slides.items():
        key, exact, doubtful = matches[slide]
        # A row of its own, with its whole name, makes a file a slide whatever that name is.
        if slide in not_slides and (not exact or key in taken or is_set_aside(slide, folder.resolve())):
            problem = not_slides[slide]
        elif key is None:
            problem = "no row in the table"
        elif doubtful:
            problem = "a row's key starts its name, but a number follows, so it may be another case; give it a row"
        else:
            used.update(keys.rows[key])
            rows = labels.rows.loc[keys.rows[key]]
            if not (problem := refusal(slide, rows.filter([*labels.biomarkers, "patient"]))):
                as_written = labels.keys[rows.index[0]]
                records.append(record(slide, slide_id, as_written, rows, out))
                by_start += [] if exact or patient_from_name(slide) else [f"{slide.name} as {as_written}"]
                continue
        unmatched.append(["slide", relative(slide, folder), problem])
    for file in sorted(folder.rglob("*.partial")):
        unmatched.append(["slide", relative(file, folder), "the download is unfinished"])
    for number, name in labels.keys.drop(list(used)).items():
        reason = "no slide in the folder" if name else f"no '{labels.keys.name}', as where cells were merged"
        unmatched.append(["row", f"{labels.places[number]}: {name}", reason])
    return records, unmatched, by_start


def relative(path: Path, start: Path) -> str:
    return Path(os.path.relpath(path.parent.resolve() / path.name, start.resolve())).as_posix()


def refusal(slide: Path, rows: pd.DataFrame) -> str:
    if (sample := TCGA_SAMPLE.search(slide.name)) and int(sample["type"]) >= FIRST_NORMAL_SAMPLE:
        return "normal tissue, by its barcode"
    if "patient" in rows and (rows.patient == "").all() and not patient_from_name(slide):
        return "its row names no patient, as where cells were merged"
    return "its rows in the table disagree" if len(rows.drop_duplicates()) > 1 else ""


def record(slide: Path, slide_id: str, key: str, rows: pd.DataFrame, out: Path) -> dict[str, str]:
    """Where a patient has several rows, a column is kept only if they agree on it."""
    agreed = {str(name): cells.iloc[0] if cells.nunique() == 1 else "" for name, cells in rows.items()}
    agreed |= {name: relative(Path(agreed[name]), out) for name in FILE_COLUMNS if agreed.get(name)}
    barcode, sample = patient_from_name(slide), TCGA_SAMPLE.search(slide.name)
    patient = barcode or agreed.get("patient") or key
    column = "features" if slide.suffix.lower() in FEATURE_SUFFIXES else "slide"
    first = {column: relative(slide, out), "slide_id": slide_id, "patient": patient}
    first |= {name: agreed[name] for name in BIOMARKERS if name in agreed}
    first |= {"site": agreed.get("site") or barcode.split("-")[1]} if barcode else {}
    if sample and sample["slide"]:
        first["preparation"] = "diagnostic" if sample["slide"].upper() == "DX" else "frozen"
    return first | {name: cell for name, cell in agreed.items() if name not in first}


def summary(cohort: pd.DataFrame, biomarkers: list[str], out: Path) -> list[str]:
    lines = [f"{len(cohort)} slides of {cohort.patient.nunique()} patients: {out / 'cohort.csv'}"]
    for name in biomarkers:
        counts = cohort.drop_duplicates(["patient", name])[name].replace("", "with no label").value_counts()
        lines.append(f"{name}, by patient: " + ", ".join(f"{count} {label}" for label, count in counts.items()))
    if "preparation" in cohort and (frozen := int((cohort.preparation == "frozen").sum())):
        lines.append(
            f"{frozen} slides are frozen sections, which look unlike diagnostic ones; see the preparation column"
        )
    return lines
