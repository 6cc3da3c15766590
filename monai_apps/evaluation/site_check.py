"""How well the site alone predicts the label. Where it does, a network can score well by recognising the site."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.cohort.manifest import SlideEntry
from monai_apps.stats.auc import mean_auc
from monai_apps.tasks.task import Task

PERMUTATIONS = 500
# Both must hold: in a large cohort, a difference that could hardly mislead is significant too.
MAX_P, MIN_EXCESS_AUC = 0.05, 0.1
COLUMNS = ["model", "split", "patients", "sites", "auc", "auc_by_chance", "p", "flagged", "note"]


def site_auc(labels: np.ndarray, sites: np.ndarray) -> float:
    """Each patient is scored with their site's share of each class."""
    present, codes = np.unique(labels, return_inverse=True)
    shares = [np.bincount(sites, labels == label) / np.bincount(sites) for label in present]
    return mean_auc(codes, np.transpose(shares)[sites])


def check_sites(labels: np.ndarray, sites: Sequence[str]) -> dict[str, Any]:
    codes, names = pd.factorize(np.array(sites))
    counts = {"patients": len(labels), "sites": int((names != "").sum()), "flagged": False}
    if len(names) < 2 or len(set(labels)) < 2:
        return counts | {"note": "one site or one class, so nothing to check" if any(names) else "no site column"}
    # Many small sites fit any labels, so the AUC is held against that of shuffled labels.
    random, area = np.random.default_rng(0), site_auc(labels, codes)
    by_chance = np.array([site_auc(random.permutation(labels), codes) for _ in range(PERMUTATIONS)])
    p = (1 + (by_chance >= area - 1e-12).sum()) / (1 + PERMUTATIONS)
    flagged = bool(p < MAX_P and area - by_chance.mean() >= MIN_EXCESS_AUC)
    note = f"the site alone predicts the label (AUC {area:.2f}), so the model may have learnt the site" * flagged
    return counts | {"auc": area, "auc_by_chance": by_chance.mean(), "p": p, "flagged": flagged, "note": note}


def site_table(entries: Sequence[SlideEntry], tasks: Sequence[Task]) -> pd.DataFrame:
    """For each biomarker: all labelled patients, with an empty split, and then each split."""
    records = []
    for task in tasks:
        labelled = [(c.patient_or_slide, c.split, c.site, c.label(task)) for c in entries if c.has_label(task)]
        patients = pd.DataFrame(labelled, columns=["patient", "split", "site", "label"]).drop_duplicates("patient")
        for split, own in [("", patients), *patients[patients.split != ""].groupby("split")] if labelled else []:
            records.append({"model": task.name, "split": split} | check_sites(own.label.to_numpy(), own.site.tolist()))
    return pd.DataFrame(records, columns=COLUMNS)
