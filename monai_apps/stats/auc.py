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


def paired_delong(labels: np.ndarray, first: np.ndarray, second: np.ndarray) -> PairedTest:
    positive, negative = (a - b for a, b in zip(placements(labels, first), placements(labels, second), strict=True))
    difference, spread = float(positive.mean()), variance_of(positive, negative) ** 0.5
    if spread < 1e-12:
        return PairedTest(0.0, 0.0, 1.0) if abs(difference) < 1e-12 else PairedTest(difference, None, None)
    return PairedTest(difference, difference / spread, float(2 * ndtr(-abs(difference / spread))))


def roc_curve(
    labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """False and true positive rates from (0, 0), and the falling thresholds of the points after the first."""
    thresholds, rank = np.unique(-scores, return_inverse=True)
    weights = np.ones(len(labels)) if weights is None else weights
    false, true = (np.r_[0, np.bincount(rank, weights * (labels == label)).cumsum()] for label in (0, 1))
    return false / false[-1], true / true[-1], -thresholds


def nearest_corner_threshold(labels: np.ndarray, scores: np.ndarray) -> float:
    """The threshold whose ROC point is nearest (0, 1), halfway between the two scores that it separates."""
    false, true, thresholds = roc_curve(labels, scores)
    best = int(np.argmin(np.hypot(false, 1 - true)[1:]))
    return float(thresholds[best : best + 2].mean())
