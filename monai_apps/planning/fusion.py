"""Which columns and which patients `melapath fuse` takes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from monai_apps.base.cells import column_name
from monai_apps.base.errors import UserError, some
from monai_apps.base.progress import say
from monai_apps.bundle.trained import read_finished
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.identity import name_key
from monai_apps.cohort.seen import FITTED_SPLITS, SPLITS_FILE, refuse_copies
from monai_apps.cohort.tables import read_table
from monai_apps.nuclei.measurement import LYMPHOCYTE_SHARE, PAPER_FEATURES
from monai_apps.planning.derived import refuse_finished
from monai_apps.planning.held_out import UNFITTED_SPLITS, HeldOutSlide, without_outlines
from monai_apps.planning.leaks import read_source_bundle
from monai_apps.stats.calibration import MIN_PATIENTS_PER_CLASS, Calibration
from monai_apps.stats.fusion import NUCLEAR_PREFIX, DesignMatrix, known_value
from monai_apps.tasks.task import Task

UNFINISHED = ".fusing"


class FusionPlan(NamedTuple):
    added: list[str]
    """The fusion's columns besides the image's score."""
    held_out: list[HeldOutSlide]


def plan_fusion(
    root: Path,
    entries: Sequence[SlideEntry],
    columns: Sequence[str],
    nuclear: Sequence[str],
    by_paper: bool,
    out: Path,
    independent: bool,
) -> FusionPlan:
    """Return what is to be fused, or refuse the command. `by_paper` says that the paper's recipe finds the nuclei."""
    trained = read_finished(root)
    added = columns_to_add(columns, nuclear, entries, by_paper)
    if not isinstance(trained.calibration, Calibration) or trained.fusion:
        raise UserError("cannot be fused", "give a biomarker of two classes, as its training left it", root)
    if trained.model.casefold() in added:
        raise UserError(f"{trained.model} is what this model predicts", "leave it out of --columns")
    refuse_finished(out, UNFINISHED)
    if nuclear and any(entry.nuclei for entry in entries):
        say("The nuclei column is not used: a fused model finds its own nuclei")
    held_out = usable_slides(root, entries, independent)
    check_columns([slide.entry for slide in held_out], trained.task, added)
    return FusionPlan(added, held_out)


def columns_to_add(
    columns: Sequence[str], nuclear: Sequence[str], entries: Sequence[SlideEntry], by_paper: bool
) -> list[str]:
    """Return the fusion's columns besides the image's score. One that does not exist is refused."""
    clinical = [column_name(column) for column in columns]
    filled = [name for name in entries[0].clinical_values if any(entry.clinical_values[name] for entry in entries)]
    require_among(clinical, filled, "clinical column")
    measured = list(PAPER_FEATURES) if by_paper else [*PAPER_FEATURES, LYMPHOCYTE_SHARE]
    require_among(nuclear, measured, "nuclear feature")
    if not clinical and not nuclear:
        raise UserError("nothing to add to the image score", "give --columns, or --nuclear-features")
    return list(dict.fromkeys([*clinical, *(NUCLEAR_PREFIX + name for name in nuclear)]))


def require_among(names: Sequence[str], choices: Sequence[str], kind: str) -> None:
    for name in names:
        if name not in choices:
            raise UserError(
                f"no {kind} '{name}'", f"choose from {some(choices, 20) or 'none: add one to the manifest'}"
            )


def usable_slides(root: Path, entries: Sequence[SlideEntry], independent: bool) -> list[HeldOutSlide]:
    """Return the labelled slides that the network, or one of its folds, did not train on.

    The bundle's own patients keep their split. A new patient fits the fusion, unless the manifest holds them out.
    """
    source = read_source_bundle(root, independent)
    fold_of = validating_folds(root) if source.splits else {}
    labelled = [entry for entry in entries if entry.has_label(source.trained.task)]
    usable = []
    for entry in labelled:
        if not entry.patient:
            raise UserError("no patient", "fill in the patient column", entry.where)
        entry = without_outlines(entry, source.trained.has_tumornet)
        fold = fold_of.get(name_key(entry.patient))
        if fold is not None:
            if fold in source.trained.folds:
                usable.append(HeldOutSlide(replace(entry, split="val"), fold))
            continue
        split = source.split_of(entry) or (entry.split if entry.split in UNFITTED_SPLITS else "val")
        # Some fold of an ensemble has trained on every fitted scan, and it is not known here which one has not.
        is_in_some_fold = source.trained.folds and source.seen.split_of_scan(entry) in FITTED_SPLITS
        if split != "train" and not is_in_some_fold:
            usable.append(HeldOutSlide(replace(entry, split=split), fold=None))
    refuse_copies(labelled)
    source.refuse_leak([slide.entry for slide in usable])
    return usable


def validating_folds(root: Path) -> dict[str, int]:
    """Return the fold of an ensemble that held out each patient, by the key of the patient's name."""
    splits = read_table(root / SPLITS_FILE, ["patient"])
    return {name_key(row.patient): int(row.fold) for row in splits.itertuples() if row.fold}


def check_columns(entries: Sequence[SlideEntry], task: Task, columns: list[str]) -> None:
    """Refuse what the manifest alone shows to be unusable, before hours are spent on scoring."""
    clinical = [column for column in columns if not column.startswith(NUCLEAR_PREFIX)]
    complete = []
    for entry in entries:
        if entry.split == "val" and all(known_value(entry.clinical_values[column]) for column in clinical):
            complete.append(entry)
    patients = pd.Series([entry.patient for entry in complete])
    labels = np.array([entry.label(task) for entry in complete], int)
    require_enough(patients, labels, f"a value for {some(clinical) or task.name}")
    if clinical:
        DesignMatrix(pd.DataFrame([entry.clinical_values for entry in complete])[clinical])  # It refuses a bad column.


def require_enough(patients: pd.Series, labels: np.ndarray, what_they_have: str) -> None:
    negatives = patients[labels == 0].nunique()
    positives = patients[labels == 1].nunique()
    if min(negatives, positives) < MIN_PATIENTS_PER_CLASS:
        raise UserError(
            f"only {negatives} and {positives} patients of the two classes have {what_they_have}, and are outside "
            "the network's train and test splits",
            f"a fusion takes {MIN_PATIENTS_PER_CLASS} of each",
        )
