"""The AUC with DeLong's interval and paired test, as pROC computes them. A higher score always means class 1."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

Z_95 = float(ndtri(0.975))


def outranked(scores: np.ndarray, sorted_others: np.ndarray) -> np.ndarray:
    """How many of the others each score beats; a tie counts half."""
    return (np.searchsorted(sorted_others, scores, "left") + np.searchsorted(sorted_others, scores, "right")) / 2


def placements(labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    positive, negative = scores[labels == 1], scores[labels == 0]
    return (
        outranked(positive, np.sort(negative)) / len(negative),
        1 - outranked(negative, np.sort(positive)) / len(positive),
    )


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    return float(placements(labels, scores)[0].mean())


def variance_of(positive: np.ndarray, negative: np.ndarray) -> float:
    return float(positive.var(ddof=1) / len(positive) + negative.var(ddof=1) / len(negative))


def delong_interval(labels: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    positive, negative = placements(labels, scores)
    reach = Z_95 * variance_of(positive, negative) ** 0.5
    return max(0.0, float(positive.mean() - reach)), min(1.0, float(positive.mean() + reach))


@dataclass(frozen=True)
class PairedTest:
    difference: float
    z: float | None
    """None where the AUCs differ and nothing varies, so that there is no test."""
    p: float | None


def mean_auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """`scores` is (rows, classes): the mean AUC of each class against the rest. Of two, the second's."""
    first = int(scores.shape[1] == 2)
    return float(np.mean([auc(labels == label, scores[:, label]) for label in range(first, scores.shape[1])]))


def influence(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Each row's part in `mean_auc`, from which DeLong's variance follows for any number of classes."""
    parts = np.zeros(scores.shape)
    for label, own in enumerate(labels == np.arange(scores.shape[1])[:, None]):
        for rows, placed in zip((own, ~own), placements(own, scores[:, label]), strict=True):
            parts[rows, label] = (placed - placed.mean()) / len(placed)
    return parts.mean(1)


def paired_delong(labels: np.ndarray, first: np.ndarray, second: np.ndarray) -> PairedTest:
    """The scores are those of class 1, or (rows, classes) for a test of the mean AUC."""
    first, second = (np.column_stack([-own, own]) if own.ndim == 1 else own for own in (first, second))
    parts, difference = (
        influence(labels, first) - influence(labels, second),
        mean_auc(labels, first) - mean_auc(labels, second),
    )
    spread = sum(parts[labels == label].var(ddof=1) * (labels == label).sum() for label in np.unique(labels)) ** 0.5
    if spread < 1e-12:
        return PairedTest(0.0, 0.0, 1.0) if abs(difference) < 1e-12 else PairedTest(difference, None, None)
    return PairedTest(difference, difference / spread, float(2 * ndtr(-abs(difference / spread))))


def roc_curve(
    labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """False and true positive rates from (0, 0), and the falling thresholds of the points after the first."""
    from sklearn import metrics  # Prediction goes without scikit-learn.

    false, true, thresholds = metrics.roc_curve(labels, scores, sample_weight=weights, drop_intermediate=False)
    return false, true, thresholds[1:]


def nearest_corner_threshold(labels: np.ndarray, scores: np.ndarray) -> float:
    """The threshold whose ROC point is nearest (0, 1), halfway between the two scores that it separates."""
    false, true, thresholds = roc_curve(labels, scores)
    best = int(np.argmin(np.hypot(false, 1 - true)[1:]))
    return float(thresholds[best : best + 2].mean())
