"""Scoring the nuclei that a segmenter found against labelled ones."""

import numpy as np
import pandas as pd

COUNTS = ["labelled", "found", "matched"]
RESAMPLES = 2000
MIN_PATIENTS_FOR_INTERVAL = 3


def count_matches(truth: np.ndarray, found: np.ndarray) -> dict[str, int]:
    """Return how many nuclei are labelled, found and matched, for two label images.

    A pair matches if its intersection is over half its union, so no nucleus has two partners. Where `truth` is
    negative nothing was labelled, and a found nucleus that lies mostly there does not count.
    """
    true_areas = np.bincount(truth.clip(min=0).ravel())
    found_areas = np.bincount(found.ravel())
    areas_where_labelled = np.bincount(found[truth >= 0], minlength=len(found_areas))
    counts_as_found = (found_areas > 0) & (2 * areas_where_labelled >= found_areas)

    # Each pair of a true and a found nucleus gets one number, so that the pairs' pixels can be counted.
    in_both = (truth > 0) & (found > 0)
    pair_of_pixel = truth[in_both].astype(np.int64) * len(found_areas) + found[in_both]
    pairs, intersections = np.unique(pair_of_pixel, return_counts=True)
    true_numbers, found_numbers = np.divmod(pairs, len(found_areas))
    unions = true_areas[true_numbers] + found_areas[found_numbers] - intersections
    return {
        "labelled": int(np.count_nonzero(true_areas[1:])),
        "found": int(np.count_nonzero(counts_as_found[1:])),
        "matched": int(np.count_nonzero(2 * intersections > unions)),
    }


def f1_score(counts: np.ndarray) -> np.ndarray:
    """Return the F1 score of counts whose last axis is labelled, found and matched."""
    labelled, found, matched = np.moveaxis(counts, -1, 0)
    return 2 * matched / (labelled + found).clip(1)


def detection_metrics(pictures: pd.DataFrame) -> dict[str, float]:
    """Return F1, precision and recall over all nuclei, from a table with each picture's patient and counts."""
    patient_counts = pictures.groupby("patient")[COUNTS].sum().to_numpy()
    totals = patient_counts.sum(axis=0)
    labelled, found, matched = totals
    f1_low, f1_high = f1_interval(patient_counts)
    metrics = {
        "f1": f1_score(totals),
        "f1_low": f1_low,
        "f1_high": f1_high,
        "precision": matched / max(1, found),
        "recall": matched / max(1, labelled),
    }
    rounded = {name: round(float(value), 3) for name, value in metrics.items()}
    return {"patients": len(patient_counts), "nuclei": int(labelled), **rounded}


def f1_interval(patient_counts: np.ndarray) -> tuple[float, float]:
    """Return the 95% interval of F1 from resampling patients, or NaN if they are too few."""
    patients = len(patient_counts)
    if patients < MIN_PATIENTS_FOR_INTERVAL:
        return np.nan, np.nan
    resamples = np.random.default_rng(0).integers(patients, size=(RESAMPLES, patients))
    low, high = np.quantile(f1_score(patient_counts[resamples].sum(axis=1)), [0.025, 0.975])
    return low, high
