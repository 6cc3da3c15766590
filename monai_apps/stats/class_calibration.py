"""From a slide's scores to the probabilities of three or more classes, with the conformal rule for close cases."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from monai_apps.stats.calibration import (
    DECIMALS,
    LOG_SLOPE_LIMITS,
    MIN_PATIENTS_PER_CLASS,
    SLOPE_PRIOR,
    FittedOn,
    conformal_bound,
    conformal_rank,
    slide_weights,
)


def log_scores(scores: np.ndarray) -> np.ndarray:
    """Return the logarithms of probabilities, which stay finite at 0."""
    return np.log(np.clip(scores, 10**-DECIMALS / 2, None))


@dataclass(frozen=True, kw_only=True)
class ClassCalibration:
    """The rule for three or more classes. Arrays have the shape (..., classes), and lists one number for each class."""

    slope: float = 1.0
    intercepts: list[float]
    thresholds: list[float]
    """Each class's share of the patients. The class that exceeds its share most leads, so a rare one can win."""
    limits: list[float] | None = None
    """From this probability a class cannot be ruled out. Too few patients leave it None."""
    error_rate: float = 0.1
    fitted_on: str = FittedOn.NOBODY

    @classmethod
    def plain(cls, classes: int) -> Self:
        """Return the rule that calls the likeliest class, uncalibrated."""
        return cls(intercepts=[0.0] * classes, thresholds=[round(1 / classes, DECIMALS)] * classes)

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        return softmax(self.slope * log_scores(scores) + self.intercepts, -1).round(DECIMALS)

    def lead(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the number of each case's leading class."""
        return np.argmax(probabilities / self.thresholds, -1)

    def is_close(self, probabilities: np.ndarray) -> np.ndarray:
        """Return whether, for each case, a class other than the leading one cannot be ruled out."""
        is_other = np.arange(len(self.thresholds)) != self.lead(probabilities)[..., None]
        is_possible = probabilities >= np.array(self.limits or np.inf)
        return (is_other & is_possible).any(-1)


def fit_class_calibration(
    slides: pd.DataFrame, scores: np.ndarray, error_rate: float, fitted_on: str
) -> ClassCalibration:
    """Fit as much of the rule as there are patients for. `slides` has patient and label, and `scores` a row each."""
    classes = range(scores.shape[1])
    labels = slides.label.to_numpy(int)
    patients = np.array([slides.patient[labels == label].nunique() for label in classes])
    if patients.min() < MIN_PATIENTS_PER_CLASS:
        return replace(ClassCalibration.plain(len(classes)), error_rate=error_rate)

    slope, intercepts = temperature_scaling(log_scores(scores), labels, slide_weights(slides), patients)
    shares = (patients / patients.sum()).round(DECIMALS).tolist()
    rule = ClassCalibration(
        slope=slope, intercepts=intercepts, thresholds=shares, error_rate=error_rate, fitted_on=fitted_on
    )
    if conformal_rank(error_rate, patients.min()) < 1:
        return rule

    probabilities = rule.probabilities(scores)
    limits = []
    for label in classes:
        in_class = labels == label
        limits.append(conformal_bound(slides[in_class], probabilities[in_class, label], error_rate, fitted_on))
    return replace(rule, limits=limits)


def temperature_scaling(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, patients: np.ndarray
) -> tuple[float, list[float]]:
    """Return one slope, and an intercept for each class. The labels are softened as Platt's are."""
    classes = len(patients)
    class_sizes = patients[labels, None]
    targets = (np.eye(classes)[labels] * class_sizes + 1) / (class_sizes + classes)
    centre = logits.mean(0)

    def offsets_in(parameters: np.ndarray) -> np.ndarray:
        """The parameters are the slope's logarithm, and then an offset for each class but the first."""
        return np.r_[0, parameters[1:]]

    def loss(parameters: np.ndarray) -> float:
        log_slope = parameters[0]
        fitted = log_softmax(np.exp(log_slope) * (logits - centre) + offsets_in(parameters), 1)
        return float(SLOPE_PRIOR * log_slope**2 / 2 - weights @ (targets * fitted).sum(1))

    start = [np.clip(-np.log((logits - centre).std() + 1e-9), *LOG_SLOPE_LIMITS), *np.zeros(classes - 1)]
    bounds = [LOG_SLOPE_LIMITS, *[(None, None)] * (classes - 1)]
    best = minimize(loss, start, bounds=bounds).x
    slope = math.exp(best[0])
    return slope, (offsets_in(best) - slope * centre).tolist()
