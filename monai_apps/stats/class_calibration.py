"""The calibration and the conformal rule of `calibration`, for more than two classes."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from monai_apps.stats.calibration import (
    DECIMALS,
    LOG_SLOPE_LIMITS,
    MIN_PATIENTS_PER_CLASS,
    SLOPE_PRIOR,
    Calibration,
    conformal_rank,
    fit_calibration,
    promise,
    slide_weights,
)
from monai_apps.tasks.task import CALL_THRESHOLD, Task

BAND_COLUMNS = ("indeterminate_from", "indeterminate_to")


def logs(scores: np.ndarray) -> np.ndarray:
    return np.log(np.clip(scores, 10**-DECIMALS / 2, None))


@dataclass(frozen=True, kw_only=True)
class ClassCalibration:
    """Arrays are (..., classes), and each list has one number for each class."""

    slope: float = 1.0
    intercepts: list[float]
    thresholds: list[float]
    """Each class's share of the patients. The class that exceeds its share most leads, so a rare one can win."""
    limits: list[float] | None = None
    """From this probability a class cannot be ruled out. None with too few patients for the rule."""
    error_rate: float = 0.1
    fitted_on: str = ""

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        return softmax(self.slope * logs(scores) + self.intercepts, -1).round(DECIMALS)

    def lead(self, probabilities: np.ndarray) -> np.ndarray:
        return np.argmax(probabilities / self.thresholds, -1)

    def is_close(self, probabilities: np.ndarray) -> np.ndarray:
        others = np.arange(len(self.thresholds)) != self.lead(probabilities)[..., None]
        return (others & (probabilities >= np.array(self.limits or np.inf))).any(-1)

    def cells(self, target: Task) -> dict[str, float | None]:
        names = [*target.columns("threshold"), *target.columns(BAND_COLUMNS[0])]
        limits: list[Any] = self.limits or [None] * len(self.thresholds)
        return dict(zip(names, [*self.thresholds, *limits], strict=True))

    @property
    def guarantee(self) -> str:
        return promise(self.error_rate, self.fitted_on, "" if self.limits else "so no call is indeterminate")


Rule = Calibration | ClassCalibration


def plain_rule(classes: int) -> Rule:
    """The likeliest class, uncalibrated."""
    even = [round(1 / classes, DECIMALS)] * classes
    return Calibration() if classes == 2 else ClassCalibration(intercepts=[0.0] * classes, thresholds=even)


def rule_of(target: Task, row: Any) -> Rule:
    """The inverse of `cells`: enough to call the probabilities of a row of predictions.csv."""

    def numbers(names: list[str]) -> Any:
        return None if any(pd.isna(row.get(name)) for name in names) else [row[name] for name in names]

    rule, thresholds = plain_rule(len(target.classes)), numbers(target.columns("threshold"))
    if isinstance(rule, ClassCalibration):
        return replace(rule, thresholds=thresholds or rule.thresholds, limits=numbers(target.columns(BAND_COLUMNS[0])))
    low, high = numbers([*BAND_COLUMNS]) or (None, None)
    return Calibration(threshold=thresholds[0] if thresholds else CALL_THRESHOLD, low=low, high=high)


def fit_rule(slides: pd.DataFrame, scores: np.ndarray, fitted_on: str, error_rate: float) -> Rule:
    """`slides` has patient and label, and `scores` is (slides, classes)."""
    rule, classes = plain_rule(scores.shape[1]), range(scores.shape[1])
    if isinstance(rule, Calibration):
        return fit_calibration(slides.assign(score=scores[:, 1]), error_rate, fitted_on)
    labels = slides.label.to_numpy(int)
    patients = np.array([slides.patient[labels == label].nunique() for label in classes])
    if patients.min() < MIN_PATIENTS_PER_CLASS:
        return replace(rule, error_rate=error_rate)
    slope, intercepts = scaling(logs(scores), labels, slide_weights(slides), patients)
    shares = (patients / patients.sum()).round(DECIMALS).tolist()
    rule = ClassCalibration(
        slope=slope, intercepts=intercepts, thresholds=shares, error_rate=error_rate, fitted_on=fitted_on
    )
    ranks = [conformal_rank(error_rate, count) for count in patients]
    if min(ranks) < 1:
        return rule
    # Each patient counts with their worst slide, so that the bound holds for slides and for patients' means.
    own = slides.assign(own=rule.probabilities(scores)[np.arange(len(labels)), labels])
    worst = own.groupby(["label", "patient"]).own.min()
    return replace(rule, limits=[float(np.sort(worst[label])[ranks[label] - 1]) for label in classes])


def scaling(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, patients: np.ndarray) -> tuple[float, list]:
    """One slope, and an intercept for each class. The labels are softened as Platt's are."""
    count = len(patients)
    targets = (np.eye(count)[labels] * patients[labels, None] + 1) / (patients[labels, None] + count)
    centre = logits.mean(0)

    def loss(guess: np.ndarray) -> float:
        fitted = log_softmax(np.exp(guess[0]) * (logits - centre) + np.r_[0, guess[1:]], 1)
        return float(SLOPE_PRIOR * guess[0] ** 2 / 2 - weights @ (targets * fitted).sum(1))

    start = np.clip(-np.log((logits - centre).std() + 1e-9), *LOG_SLOPE_LIMITS)
    found = minimize(loss, [start, *[0] * (count - 1)], bounds=[LOG_SLOPE_LIMITS, *[(None, None)] * (count - 1)]).x
    return math.exp(found[0]), (np.r_[0, found[1:]] - math.exp(found[0]) * centre).tolist()
