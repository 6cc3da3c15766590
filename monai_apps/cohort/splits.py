"""Splits and folds. Both deal out patients, stratified by label, and depend on no row order."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from monai_apps.cohort.manifest import SlideEntry
from monai_apps.tasks.task import BIOMARKERS

SHARES = {"train": 0.7, "val": 0.15, "test": 0.15}
Part = TypeVar("Part", bound=Hashable)


def shuffled(patients: Sequence[str], seed: int) -> list[str]:
    """By a hash, so that the order is the same in every version of NumPy and Python."""
    return sorted(patients, key=lambda patient: hashlib.sha256(f"{seed}:{patient}".encode()).digest())


def deal(
    strata: Mapping[str, tuple[str, ...]], shares: Mapping[Part, float], seed: int, fixed: Mapping[str, Part]
) -> dict[str, Part]:
    """Give each patient the part that is furthest below its share, in that patient's stratum and in each label.

    scikit-learn's splitters refuse a stratum of one patient, and cannot keep some patients where they are.
    """
    dealt = {patient: fixed[patient] for patient in strata if patient in fixed}
    counts: dict[Hashable, Counter[Part]] = defaultdict(Counter)

    def classes(patient: str) -> list[Hashable]:
        return [(column, label) for column, label in enumerate(strata[patient]) if label]

    def groups(patient: str) -> list[Hashable]:
        return ["everyone", strata[patient], *classes(patient)]

    def need(patient: str, part: Part) -> tuple[int, float]:
        # Without a class a part has no AUC, so filling that gap comes first.
        absent = sum(not counts[group][part] for group in classes(patient))
        return absent, sum(
            shares[part] * (counts[group].total() + 1) - counts[group][part] for group in groups(patient)
        )

    free = sorted(shuffled([patient for patient in strata if patient not in dealt], seed), key=strata.__getitem__)
    for patient in [*dealt, *free]:
        if patient not in dealt:
            dealt[patient] = max(shares, key=lambda part: need(patient, part))
        for group in groups(patient):
            counts[group][dealt[patient]] += 1
    return dealt


def strata_of(entries: Sequence[SlideEntry]) -> dict[str, tuple[str, ...]]:
    """Each patient's labels, and last whether they have outlines."""
    known: dict[str, dict[str, str]] = defaultdict(dict)
    for entry in entries:
        known[entry.patient] |= entry.labels | ({" outlined": "yes"} if entry.annotation else {})
    names = dict.fromkeys([*BIOMARKERS, *sorted({name for entry in entries for name in entry.labels}), " outlined"])
    return {patient: tuple(own.get(name, "") for name in names) for patient, own in known.items()}


def with_splits(entries: Sequence[SlideEntry], seed: int, fixed: Mapping[str, str] | None = None) -> list[SlideEntry]:
    """Keep the manifest's splits or, if it has none, draw them. A draw does not move the patients in `fixed`."""
    splits = {entry.patient: entry.split for entry in entries if entry.split}
    splits = splits or deal(strata_of(entries), SHARES, seed, fixed or {})
    return [replace(entry, split=splits.get(entry.patient, "")) for entry in entries]


def draw_folds(labels: Mapping[str, str], folds: int, seed: int) -> dict[str, int]:
    """The fold, from 0, in which each patient is validated."""
    ordered = sorted(shuffled(list(labels), seed), key=labels.__getitem__)
    return {patient: place % folds for place, patient in enumerate(ordered)}
