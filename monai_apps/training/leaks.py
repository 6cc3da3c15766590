"""What an earlier bundle has seen, so that a later one is not tested on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from monai_apps.cohort.manifest import Case
from monai_apps.cohort.tables import read_table
from monai_apps.errors import UserError, some
from monai_apps.inference.stored import Trained, read_trained

SPLITS_FILE = "eval/splits.csv"
FITTED_SPLITS = ("train", "val")


@dataclass(frozen=True)
class Donor:
    """A trained bundle that feeds this one, with tumour tiles or with weights."""

    root: Path
    trained: Trained
    splits: dict[str, str]
    fitted: set[str]

    def refuse_leak(self, cases: Sequence[Case]) -> None:
        held_out = {case.patient for case in cases if case.split not in FITTED_SPLITS}
        if leaked := sorted(held_out & self.fitted):
            raise UserError(
                f"{self.root} was fitted on test patients of this run ({some(leaked)}), which would flatter its "
                "result; train both with the same split column, or with none"
            )


def read_donor(root: Path, independent: bool) -> Donor:
    trained = read_trained(root)
    trained.verify(root)
    if not (root / SPLITS_FILE).is_file():
        if not independent:
            raise UserError(
                f"{root} has no {SPLITS_FILE}, so it may have seen this run's test patients; restore that file or, "
                "if the cohorts share no patient, give --independent True"
            )
        return Donor(root, trained, {}, set())
    table = read_table(root / SPLITS_FILE, ["patient", "split"])
    fitted = table.fitted.str.casefold() == "true" if "fitted" in table else table.split.isin(FITTED_SPLITS)
    splits = {patient: split for patient, split in zip(table.patient, table.split, strict=True) if split}
    return Donor(root, trained, splits, set(table.patient[fitted]))
