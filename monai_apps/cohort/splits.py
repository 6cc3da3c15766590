"""Splits and folds. Both deal out whole patients, are stratified by label, and do not depend on the rows' order."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from monai_apps.cohort.entry import SlideEntry
from monai_apps.tasks.catalog import BIOMARKERS
from monai_apps.tasks.task import Task

SHARES = {"train": 0.7, "val": 0.15, "test": 0.15}
Part = TypeVar("Part", bound=Hashable)
"""A split's name, or a fold's number."""
Stratum = tuple[str, ...]
"""A patient's group in each label, or "" where it is not known. The last says whether the patient has outlines."""


def shuffled(patients: Sequence[str], seed: int) -> list[str]:
    """Return the patients in the order of a hash, which is the same in every version of NumPy and Python."""
    return sorted(patients, key=lambda patient: hashlib.sha256(f"{seed}:{patient}".encode()).digest())


def strata_of(entries: Sequence[SlideEntry], task: Task | None = None) -> dict[str, Stratum]:
    """Return each patient's stratum. `task` groups its own labels; every other label is a group as it stands."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for entry in entries:
        for name, label in entry.labels.items():
            groups[name][entry.patient] = str(label)
    if task and task.name in groups:
        labels = {entry.patient: entry.labels[task.name] for entry in entries if task.name in entry.labels}
        groups[task.name] = task.strata(labels)

    names = list(dict.fromkeys([*BIOMARKERS, *sorted(groups)]))
    outlined = {entry.patient for entry in entries if entry.annotation}
    strata = {}
    for patient in dict.fromkeys(entry.patient for entry in entries):
        has_outlines = "yes" if patient in outlined else ""
        strata[patient] = (*(groups[name].get(patient, "") for name in names), has_outlines)
    return strata


def deal(
    strata: Mapping[str, Stratum], shares: Mapping[Part, float], seed: int, fixed: Mapping[str, Part]
) -> dict[str, Part]:
    """Give each patient the part that is furthest below its share, in that patient's stratum and in each label.

    The patients in `fixed` stay where they are. scikit-learn's splitters cannot do that, and they refuse a stratum of
    one patient.
    """
    parts = {patient: fixed[patient] for patient in strata if patient in fixed}
    counts: dict[Hashable, Counter[Part]] = defaultdict(Counter)

    def classes_of(patient: str) -> list[Hashable]:
        return [(column, label) for column, label in enumerate(strata[patient]) if label]

    def groups_of(patient: str) -> list[Hashable]:
        return ["everyone", strata[patient], *classes_of(patient)]

    def count_in(patient: str) -> None:
        for group in groups_of(patient):
            counts[group][parts[patient]] += 1

    def need(patient: str, part: Part) -> tuple[int, float]:
        # A part that lacks a class has no AUC, so filling such a gap comes first.
        absent_classes = sum(counts[group][part] == 0 for group in classes_of(patient))
        shortfalls = [shares[part] * (counts[group].total() + 1) - counts[group][part] for group in groups_of(patient)]
        return absent_classes, sum(shortfalls)

    for patient in parts:
        count_in(patient)
    free = shuffled([patient for patient in strata if patient not in parts], seed)
    for patient in sorted(free, key=lambda patient: strata[patient]):
        needs = {part: need(patient, part) for part in shares}
        parts[patient] = max(needs, key=lambda part: needs[part])
        count_in(patient)
    return parts


def with_splits(
    entries: Sequence[SlideEntry], seed: int, fixed: Mapping[str, str] | None = None, task: Task | None = None
) -> list[SlideEntry]:
    """Keep the manifest's splits or, if it has none, draw them. A draw does not move the patients in `fixed`."""
    splits = {entry.patient: entry.split for entry in entries if entry.split}
    if not splits:
        splits = deal(strata_of(entries, task), SHARES, seed, fixed or {})
    return [replace(entry, split=splits.get(entry.patient, "")) for entry in entries]


def draw_folds(groups: Mapping[str, str], folds: int, seed: int) -> dict[str, int]:
    """Return the fold, counted from 0, in which each patient is validated. `groups` has each patient's group."""
    ordered = sorted(shuffled(list(groups), seed), key=lambda patient: groups[patient])
    return {patient: place % folds for place, patient in enumerate(ordered)}
