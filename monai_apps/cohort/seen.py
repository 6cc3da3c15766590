"""Whom a trained bundle has seen, so that no figure rests on them. And copies of one slide under two patients."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from monai_apps.base.errors import UserError, listed
from monai_apps.cohort.manifest import SlideEntry, name_key
from monai_apps.cohort.tables import read_table

SPLITS_FILE = "eval/splits.csv"
SCANS_FILE = "models/seen.json"
CROSSVAL = "crossval"
"""The split of patients who were each scored by a model that never saw them."""
FITTED_SPLITS = ("train", "val")
SEEN_SPLITS = (*FITTED_SPLITS, "calibration")


def read_splits(root: Path) -> pd.DataFrame:
    """A bundle's table of splits, with `fitted` as true or false."""
    table = read_table(root / SPLITS_FILE, ["patient", "split"])
    fitted = table.fitted.str.casefold() == "true" if "fitted" in table else table.split.isin(FITTED_SPLITS)
    return table.assign(fitted=fitted)


@dataclass(frozen=True)
class Seen:
    """The split in which each was fitted on. Names stand only in `eval/`; scans' digests go with the weights."""

    scans: dict[str, str] = field(default_factory=dict)
    patients: dict[str, str] = field(default_factory=dict)
    slide_ids: dict[str, str] = field(default_factory=dict)
    has_names: bool = False

    @classmethod
    def by(cls, roots: Sequence[Path]) -> "Seen":
        """A bundle, and then any that feed it."""
        seen = cls(has_names=any((root / SPLITS_FILE).is_file() for root in roots[:1]))
        for root in roots:
            if (root / SCANS_FILE).is_file():
                seen.scans.update(json.loads((root / SCANS_FILE).read_bytes()))
            if not (root / SPLITS_FILE).is_file():
                continue
            for row in read_splits(root).to_dict("records"):
                if row["fitted"] or (row["split"] == "calibration" and not row.get("left_out")):
                    split = row["split"] if row["split"] in SEEN_SPLITS else "train"
                    seen.patients[name_key(row["patient"])] = seen.slide_ids[row.get("slide_id", "")] = split
        return seen

    def split_of(self, entry: SlideEntry) -> str:
        """Empty for a slide that is new to the model. A slide's id counts only where no patient is named."""
        by_name = self.patients.get(name_key(entry.patient)) if entry.patient else self.slide_ids.get(entry.slide_id)
        return by_name or self.by_scan(entry)

    def by_scan(self, entry: SlideEntry) -> str:
        return next((self.scans[scan] for scan in entry.scans if scan in self.scans), "") if self.scans else ""

    def verdict(self, entry: SlideEntry) -> str:
        """For the column `seen`. Another slide of a training patient can only be known by the patient's name."""
        return self.split_of(entry) or ("no" if self.has_names and entry.patient else "unknown")


def scans_of(entries: Iterable[SlideEntry]) -> dict[str, str]:
    return {scan: entry.split for entry in entries if entry.split in SEEN_SPLITS for scan in entry.scans}


def refuse_copies(entries: Sequence[SlideEntry]) -> None:
    problems = []
    by_scan: dict[str, SlideEntry] = {}
    for entry, scan in [(one, scan) for one in entries for scan in one.scans]:
        if (first := by_scan.setdefault(scan, entry)).patient_or_slide != entry.patient_or_slide:
            copy, original = (one.slide if one.scan == scan else one.features or one.slide for one in (entry, first))
            here, there = (f"{one.manifest}, {one.where}" if one.manifest else one.where for one in (entry, first))
            problems.append(
                f"{here}: {copy.name} of patient '{entry.patient}' is a copy of {original.name} of patient "
                f"'{first.patient}' in {first.where if first.manifest == entry.manifest else there}; remove one"
            )
    if problems:
        raise UserError(listed(problems))


def refuse_shared(entries: Sequence[SlideEntry], external: Sequence[SlideEntry]) -> None:
    own = {name_key(entry.patient_or_slide): entry for entry in entries}
    for entry in external:
        if first := own.get(name_key(entry.patient_or_slide)):
            raise UserError(
                f"the external cohort's {entry.where} and the other's {first.where} are both of patient "
                f"'{entry.patient_or_slide}'; remove or rename one"
            )
    refuse_copies([*entries, *external])
