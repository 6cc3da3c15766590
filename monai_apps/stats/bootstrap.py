"""Intervals for tiles and slides. Those of one patient are alike, so it is patients who are resampled."""

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtrit

from monai_apps.stats.auc import outranked, roc_curve

RESAMPLES = 2000
BAND_RESAMPLES = 200
BAND_MAX_ROWS = 20_000
PATIENTS_AT_ONCE = 256


def resampled_counts(has_class: np.ndarray, resamples: int) -> np.ndarray:
    """How often each patient is drawn, (resamples, patients). Drawing within classes keeps each in every draw."""
    random = np.random.default_rng(0)
    kinds = 2 ** np.arange(len(has_class)) @ has_class
    counts = np.zeros((resamples, len(kinds)))
    for kind in np.unique(kinds):
        size = int((kinds == kind).sum())
        counts[:, kinds == kind] = random.multinomial(size, np.full(size, 1 / size), resamples)
    return counts


def class_sizes(labels: np.ndarray, patients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's patient as a number, and the rows of each class per patient, (classes, patients)."""
    codes, names = pd.factorize(patients, sort=True)
    return codes, np.stack([np.bincount(codes[labels == label], minlength=len(names)) for label in np.unique(labels)])


def tail(sizes: np.ndarray) -> float:
    """Less than 2.5%: with few patients plain percentiles are too narrow (Hesterberg's expanded interval)."""
    patients = int((sizes > 0).sum(axis=1).min())
    return float(ndtr(np.sqrt(patients / (patients - 1)) * stdtrit(patients - 1, 0.025)))


def cluster_interval(labels: np.ndarray, scores: np.ndarray, patients: np.ndarray) -> tuple[float, float]:
    """A 95% interval for the AUC or, with scores of (rows, classes), for the mean AUC against the rest."""
    codes, sizes = class_sizes(labels, patients)
    counts = resampled_counts(sizes > 0, RESAMPLES)
    columns = {1: scores} if scores.ndim == 1 else dict(enumerate(scores.T))
    areas = [
        resampled_wins(labels == label, own, codes, counts)
        / (counts @ sizes[label])
        / (counts @ (sizes.sum(0) - sizes[label]))
        for label, own in columns.items()
    ]
    low, high = np.quantile(np.mean(areas, 0), [tail(sizes), 1 - tail(sizes)])
    return float(low), float(high)


def resampled_wins(labels: np.ndarray, scores: np.ndarray, codes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Wins are counted once per pair of patients; a resample only reweights them."""
    order = np.argsort(scores, kind="stable")
    labels, scores, codes = labels[order], scores[order], codes[order]
    positives, their_patients = scores[labels == 1], codes[labels == 1]
    negatives = pd.Series(scores[labels == 0]).groupby(codes[labels == 0])
    rivals = [(code, group.to_numpy()) for code, group in negatives]
    wins = np.zeros(RESAMPLES)
    for start in range(0, len(rivals), PATIENTS_AT_ONCE):
        some = rivals[start : start + PATIENTS_AT_ONCE]
        pairs = [np.bincount(their_patients, outranked(positives, theirs), counts.shape[1]) for _, theirs in some]
        wins += (counts @ np.transpose(pairs) * counts[:, [code for code, _ in some]]).sum(axis=1)
    return wins


def roc_band(labels: np.ndarray, scores: np.ndarray, patients: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The pointwise 95% band of the true positive rate at the false positive rates `at`, as (2, len(at))."""
    rows = np.random.default_rng(0).permutation(len(labels))
    rows = np.concatenate([rows[labels[rows] == label][:BAND_MAX_ROWS] for label in (0, 1)])
    labels, scores = labels[rows], scores[rows]
    codes, sizes = class_sizes(labels, patients[rows])
    curves = [roc_curve(labels, scores, drawn[codes]) for drawn in resampled_counts(sizes > 0, BAND_RESAMPLES)]
    return np.quantile([np.interp(at, false, true) for false, true, _ in curves], [0.025, 0.975], axis=0)
