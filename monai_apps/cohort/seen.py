"""Guards against leaks: whom a trained bundle has seen, and copies of one slide under two patients."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from monai_apps.base.errors import Problem, UserError, listed
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.identity import name_key
from monai_apps.cohort.tables import read_table

SPLITS_FILE = "eval/splits.csv"
SCANS_FILE = "models/seen.json"
CROSSVAL = "crossval"
"""The split of patients who were each scored by a model that never saw them."""
FITTED_SPLITS = ("train", "val")
SEEN_SPLITS = (*FITTED_SPLITS, "calibration")


@dataclass(frozen=True)
class Seen:
    """The scans, patients and slides that a model has seen, each with its split, so that no figure rests on them.

    The digests of the scans travel with the weights. The names stand only in `eval/`, which a shared bundle lacks.
    """

    scans: dict[str, str] = field(default_factory=dict)
    patients: dict[str, str] = field(default_factory=dict)
    slide_ids: dict[str, str] = field(default_factory=dict)
    has_names: bool = False
    """Whether the bundle still has its table of patients."""

    @classmethod
    def read(cls, roots: Sequence[Path]) -> "Seen":
        """Read what bundles have seen. `roots` are the folders of a bundle, and then of any that feed it."""
        seen = cls(has_names=bool(roots) and (roots[0] / SPLITS_FILE).is_file())
        for root in roots:
            if (root / SCANS_FILE).is_file():
                seen.scans.update(json.loads((root / SCANS_FILE).read_bytes()))
            if (root / SPLITS_FILE).is_file():
                seen.add_names(read_splits(root))
        return seen

    def add_names(self, splits: pd.DataFrame) -> None:
        """Add the patients and slides of a table of splits that were fitted on, or that calibrated the model."""
        for row in splits.to_dict("records"):
            calibrated = row["split"] == "calibration" and not row.get("left_out")
            if row["fitted"] or calibrated:
                split = row["split"] if row["split"] in SEEN_SPLITS else "train"
                self.patients[name_key(row["patient"])] = split
                self.slide_ids[row.get("slide_id", "")] = split

    def split_of(self, entry: SlideEntry) -> str:
        """Return the split in which the model saw the slide or its patient, or an empty text if both are new.

        A slide's id counts only where no patient is named.
        """
        by_name = self.patients.get(name_key(entry.patient)) if entry.patient else self.slide_ids.get(entry.slide_id)
        return by_name or self.split_of_scan(entry)

    def split_of_scan(self, entry: SlideEntry) -> str:
        """Return the split in which the model saw this very scan, under any name, or an empty text."""
        if not self.scans:
            return ""  # This spares reading the slide for its digest.
        for scan in entry.scans:
            if scan in self.scans:
                return self.scans[scan]
        return ""

    def verdict(self, entry: SlideEntry) -> str:
        """Return the cell for the column `seen`: a split, "no" or "unknown"."""
        if split := self.split_of(entry):
            return split
        # Another slide of a training patient can only be known by the patient's name.
        return "no" if self.has_names and entry.patient else "unknown"


def read_splits(root: Path) -> pd.DataFrame:
    """Return a bundle's table of splits, with the column `fitted` as true or false."""
    table = read_table(root / SPLITS_FILE, ["patient", "split"])
    if "fitted" in table:
        return table.assign(fitted=table.fitted.str.casefold() == "true")
    return table.assign(fitted=table.split.isin(FITTED_SPLITS))


def scans_of(entries: Iterable[SlideEntry]) -> dict[str, str]:
    """Return the split of each scan that a model sees if it is trained on these entries, as `SCANS_FILE` holds it."""
    seen_entries = [entry for entry in entries if entry.split in SEEN_SPLITS]
    return {scan: entry.split for entry in seen_entries for scan in entry.scans}


def refuse_copies(entries: Sequence[SlideEntry]) -> None:
    """Raise `UserError` if one scan, or one file of features, stands under two patients."""
    problems = []
    first_with_scan: dict[str, SlideEntry] = {}
    for entry in entries:
        for scan in entry.scans:
            original = first_with_scan.setdefault(scan, entry)
            if original.patient_or_slide != entry.patient_or_slide:
                problems.append(copy_problem(entry, original, scan))
    if problems:
        raise UserError(listed(problems))


def copy_problem(copy: SlideEntry, original: SlideEntry, scan: str) -> Problem:
    original_place = original.where if original.manifest == copy.manifest else place_with_manifest(original)
    cause = (
        f"{file_with_digest(copy, scan).name} of patient '{copy.patient}' is a copy of "
        f"{file_with_digest(original, scan).name} of patient '{original.patient}' in {original_place}"
    )
    return Problem(cause, "remove one", place_with_manifest(copy))


def file_with_digest(entry: SlideEntry, scan: str) -> Path:
    """Return the entry's file that has this digest: its slide, or its features."""
    if entry.features and entry.scan != scan:
        return entry.features
    return entry.slide


def place_with_manifest(entry: SlideEntry) -> str:
    return f"{entry.manifest}, {entry.where}" if entry.manifest else entry.where


def refuse_shared(entries: Sequence[SlideEntry], external: Sequence[SlideEntry]) -> None:
    """Raise `UserError` if an external cohort shares a patient or a scan with the cohort that is trained on."""
    by_patient = {name_key(entry.patient_or_slide): entry for entry in entries}
    for entry in external:
        if namesake := by_patient.get(name_key(entry.patient_or_slide)):
            raise UserError(
                f"the external cohort's {entry.where} and the other's {namesake.where} are both of patient "
                f"'{entry.patient_or_slide}'",
                "remove or rename one",
            )
    refuse_copies([*entries, *external])
