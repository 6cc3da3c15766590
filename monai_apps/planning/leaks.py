"""What an earlier bundle has seen, so that a later one is not tested on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from monai_apps.base.errors import UserError, some
from monai_apps.bundle.trained import Trained, read_trained, refuse_segmenter
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.identity import name_key
from monai_apps.cohort.seen import FITTED_SPLITS, SPLITS_FILE, Seen, read_splits


@dataclass(frozen=True)
class PretrainedSource:
    """A trained bundle that feeds this training, with tumour tiles or with weights."""

    root: Path
    trained: Trained
    seen: Seen
    splits: dict[str, str]
    """The split that each of its patients had, by the `name_key` of the patient."""
    fitted: set[str]
    """The patients that it was fitted on."""

    def split_of(self, entry: SlideEntry) -> str | None:
        """Return the split that a slide's patient, or else its scan, had in this bundle's training."""
        return self.splits.get(name_key(entry.patient)) or self.seen.split_of_scan(entry)

    def refuse_leak(self, entries: Sequence[SlideEntry]) -> None:
        """Refuse a cohort that holds out a slide which this bundle was fitted on."""
        held_out = [entry for entry in entries if entry.split not in FITTED_SPLITS]
        leaked = [entry for entry in held_out if self.seen.split_of(entry) in FITTED_SPLITS]
        if leaked:
            names = some([f"{entry.patient_or_slide} in {entry.where}" for entry in leaked])
            raise UserError(
                f"{self.root} was fitted on test patients of this run, or on copies of their slides ({names}), which "
                "would flatter its result",
                "train both with the same split column, or with none",
            )


def read_source_bundle(root: Path, independent: bool) -> PretrainedSource:
    """Read whom a trained bundle has seen.

    A bundle with no list of its patients is refused, unless the user declares its cohort `independent` of this one.
    """
    trained = read_trained(root)
    refuse_segmenter(root, trained)
    trained.verify(root)
    splits = {}
    fitted = set()
    if (root / SPLITS_FILE).is_file():
        table = read_splits(root)
        splits = {name_key(patient): split for patient, split in zip(table.patient, table.split, strict=True) if split}
        fitted = set(table.patient[table.fitted])
    elif not independent:
        raise UserError(
            f"{root} has no {SPLITS_FILE}, so it may have seen this run's test patients",
            "restore that file or, if the cohorts share no patient, give --independent True",
        )
    return PretrainedSource(root=root, trained=trained, seen=Seen.read([root]), splits=splits, fitted=fitted)
