"""Intervals for tiles and slides. Those of one patient are alike, so it is patients who are resampled."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtrit

from monai_apps.stats.auc import count_wins

RESAMPLES = 2000
# A band takes a whole ROC curve for each resample, and is only drawn, so it gets fewer resamples and rows.
BAND_RESAMPLES = 200
BAND_MAX_ROWS = 20_000
PATIENTS_AT_ONCE = 256
"""This bounds the memory of the table of wins between patients."""


class ClassSizes(NamedTuple):
    """How the rows are shared among the patients."""

    patient_of_row: np.ndarray
    """Each row's patient, as a number."""
    sizes: np.ndarray
    """How many rows of each class each patient has, as (classes, patients)."""


def cluster_interval(labels: np.ndarray, scores: np.ndarray, patients: np.ndarray) -> tuple[float, float]:
    """Return a 95% interval for the AUC or, with scores of (rows, classes), for the mean AUC against the rest."""
    patient_of_row, sizes = class_sizes(labels, patients)
    draws = resampled_counts(sizes > 0, RESAMPLES)
    scores_of_class = {1: scores} if scores.ndim == 1 else dict(enumerate(scores.T))

    aucs = []
    for label, class_scores in scores_of_class.items():
        wins = resampled_wins(labels == label, class_scores, patient_of_row, draws)
        positives = draws @ sizes[label]
        negatives = draws @ (sizes.sum(axis=0) - sizes[label])
        aucs.append(wins / positives / negatives)
    tail_share = tail_probability(sizes)
    low, high = np.quantile(np.mean(aucs, axis=0), [tail_share, 1 - tail_share])
    return float(low), float(high)


def roc_band(labels: np.ndarray, scores: np.ndarray, patients: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Return the pointwise 95% band of the true positive rate at the false positive rates `at`, as (2, len(at))."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    rows = np.concatenate([shuffled[labels[shuffled] == label][:BAND_MAX_ROWS] for label in (0, 1)])
    patient_of_row, sizes = class_sizes(labels[rows], patients[rows])

    # The rows are sorted once, from the highest score down. A resample only weights them anew.
    order = np.argsort(-scores[rows])
    is_positive = labels[rows][order] == 1
    ends_a_tie = np.append(np.diff(scores[rows][order]) != 0, True)
    rates = []
    for draw in resampled_counts(sizes > 0, BAND_RESAMPLES):
        weights = draw[patient_of_row[order]]
        true_positives = np.append(0, np.cumsum(weights * is_positive)[ends_a_tie])
        false_positives = np.append(0, np.cumsum(weights * ~is_positive)[ends_a_tie])
        rates.append(np.interp(at, false_positives / false_positives[-1], true_positives / true_positives[-1]))
    return np.quantile(rates, [0.025, 0.975], axis=0)


def class_sizes(labels: np.ndarray, patients: np.ndarray) -> ClassSizes:
    patient_of_row, names = pd.factorize(patients, sort=True)
    sizes = [np.bincount(patient_of_row[labels == label], minlength=len(names)) for label in np.unique(labels)]
    return ClassSizes(patient_of_row, np.stack(sizes))


def resampled_counts(has_class: np.ndarray, resamples: int) -> np.ndarray:
    """Return how often each patient is drawn, as (resamples, patients). `has_class` is (classes, patients).

    Patients are drawn among those who have the same classes, so that every resample holds every class.
    """
    random = np.random.default_rng(0)
    strata = 2 ** np.arange(len(has_class)) @ has_class  # Each class is one bit of a patient's stratum.
    draws = np.zeros((resamples, len(strata)))
    for stratum in np.unique(strata):
        in_stratum = strata == stratum
        size = int(in_stratum.sum())
        draws[:, in_stratum] = random.multinomial(size, np.full(size, 1 / size), resamples)
    return draws


def tail_probability(sizes: np.ndarray) -> float:
    """Return the share of the resamples to cut off at each end, by Hesterberg's expanded interval.

    It is less than 2.5%, since with few patients the plain percentiles are too narrow.
    """
    patients = int((sizes > 0).sum(axis=1).min())
    return float(ndtr(np.sqrt(patients / (patients - 1)) * stdtrit(patients - 1, 0.025)))


def resampled_wins(labels: np.ndarray, scores: np.ndarray, patient_of_row: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return, for each resample, in how many pairs a positive row beats a negative one.

    The wins are counted once for each pair of patients, and a resample only weights them anew.
    """
    order = np.argsort(scores, kind="stable")
    labels = labels[order]
    scores = scores[order]
    patient_of_row = patient_of_row[order]

    positive_scores = scores[labels == 1]
    positive_patients = patient_of_row[labels == 1]
    negatives = pd.Series(scores[labels == 0]).groupby(patient_of_row[labels == 0])
    negative_scores = {patient: group.to_numpy() for patient, group in negatives}
    negative_patients = list(negative_scores)

    wins = np.zeros(len(draws))
    for start in range(0, len(negative_patients), PATIENTS_AT_ONCE):
        rivals = negative_patients[start : start + PATIENTS_AT_ONCE]
        wins_over_rivals = []
        for rival in rivals:
            wins_of_rows = count_wins(positive_scores, negative_scores[rival])
            wins_over_rivals.append(np.bincount(positive_patients, weights=wins_of_rows, minlength=draws.shape[1]))
        wins += (draws @ np.transpose(wins_over_rivals) * draws[:, rivals]).sum(axis=1)
    return wins
