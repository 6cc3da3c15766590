"""How well the site alone predicts the label. Where it does, a network can score well by recognising the site."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.cohort.entry import SlideEntry
from monai_apps.stats.auc import mean_auc
from monai_apps.tasks.task import Task

PERMUTATIONS = 500
# A flag takes both of these. In a large cohort, a difference that could hardly mislead is significant too.
MAX_P = 0.05
MIN_EXCESS_AUC = 0.1
COLUMNS = ["model", "split", "patients", "sites", "auc", "auc_by_chance", "p", "flagged", "note"]


def with_sites(entries: Sequence[SlideEntry], scanners: Mapping[str, str]) -> list[SlideEntry]:
    """Return the cohort for the check. With no site column, each slide's scanner, by its id, stands for its site."""
    if any(entry.site for entry in entries):
        return list(entries)
    return [replace(entry, site=scanners[entry.slide_id]) for entry in entries]


def site_table(entries: Sequence[SlideEntry], tasks: Iterable[Task]) -> pd.DataFrame:
    """Return the check for each task whose label is the patient's: first of all patients, and then of each split."""
    rows = []
    for task in tasks:
        patients = labelled_patients(entries, task)
        if patients.empty:
            continue
        with_split = patients[patients.split != ""]
        for split, members in [("", patients), *with_split.groupby("split")]:
            check = check_sites(members.group.to_numpy(), members.site.tolist())
            rows.append({"model": task.name, "split": split} | check)
    return pd.DataFrame(rows, columns=COLUMNS)


def labelled_patients(entries: Sequence[SlideEntry], task: Task) -> pd.DataFrame:
    """Return the split, the site and the number of the label's group for each patient, by their first slide."""
    first_slides: dict[str, SlideEntry] = {}
    for entry in entries:
        if task.name in entry.labels:
            first_slides.setdefault(entry.patient_or_slide, entry)
    groups = task.patient_strata(first_slides)
    rows = [(entry.split, entry.site, groups[patient]) for patient, entry in first_slides.items()]
    table = pd.DataFrame(rows, columns=["split", "site", "group"])
    return table.assign(group=pd.factorize(table.group, sort=True)[0])


def check_sites(labels: np.ndarray, sites: Sequence[str]) -> dict[str, Any]:
    site_numbers, site_names = pd.factorize(np.array(sites))
    counts = {"patients": len(labels), "sites": int((site_names != "").sum()), "flagged": False}
    if len(site_names) < 2 or len(set(labels)) < 2:
        return counts | {"note": "one site or one class, so nothing to check" if any(site_names) else "no site column"}

    # Many small sites fit any labels, so the AUC is held against that of shuffled labels.
    area = site_auc(labels, site_numbers)
    random = np.random.default_rng(0)
    by_chance = np.array([site_auc(random.permutation(labels), site_numbers) for _ in range(PERMUTATIONS)])
    p = (1 + (by_chance >= area - 1e-12).sum()) / (1 + PERMUTATIONS)
    is_flagged = bool(p < MAX_P and area - by_chance.mean() >= MIN_EXCESS_AUC)
    note = ""
    if is_flagged:
        note = f"the site alone predicts the label (AUC {area:.2f}), so the model may have learnt the site"
    return counts | {"auc": area, "auc_by_chance": by_chance.mean(), "p": p, "flagged": is_flagged, "note": note}


def site_auc(labels: np.ndarray, site_numbers: np.ndarray) -> float:
    """Return the AUC of scoring each patient with their site's share of each class."""
    classes, class_numbers = np.unique(labels, return_inverse=True)
    site_sizes = np.bincount(site_numbers)
    shares = np.column_stack([np.bincount(site_numbers, weights=labels == label) / site_sizes for label in classes])
    return mean_auc(class_numbers, shares[site_numbers])
