"""From a slide's score to a probability, the call's threshold, and the conformal rule that declines close cases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.optimize import brentq, minimize
from scipy.special import betaincinv, expit, log_ndtr, logit, logsumexp

from monai_apps.tasks.task import CALL_THRESHOLD, Task

DECIMALS = 6
MIN_PATIENTS_PER_CLASS = 3
# A weak pull towards leaving the score as it is. The slope stays positive, so calibration never changes a ranking.
SLOPE_PRIOR = 0.2
LOG_SLOPE_LIMITS = (-4, 6)
SMEAR = 0.3
"""Of the standard deviation within the classes."""
HELD_OUT = "held out"
"""Validation patients who chose no epoch."""
SCREEN = "a screen"
TOO_FEW = "too few patients were available to know how often this model is wrong"
BY_HAND = "no guarantee: the threshold was set by hand"


def log_odds(scores: np.ndarray | float) -> np.ndarray:
    return logit(np.clip(scores, 10**-DECIMALS / 2, 1 - 10**-DECIMALS / 2))


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Of two classes. Arrays are (..., classes)."""

    slope: float = 1.0
    intercept: float = 0.0
    threshold: float = CALL_THRESHOLD
    """The probability from which the call is the finding."""
    low: float | None = None
    high: float | None = None
    """From `low` to `high`, both included, a probability is indeterminate. None with too few patients for the rule."""
    error_rate: float = 0.1
    fitted_on: str = ""
    """`calibration`, `validation`, `HELD_OUT`, or nothing where there were too few patients even to calibrate."""
    screen: str = ""
    """What is promised, where the threshold aims at a sensitivity."""

    def probability(self, score: float) -> float:
        return round(float(expit(self.slope * log_odds(score) + self.intercept)), DECIMALS)

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        return np.array([1 - (finding := self.probability(scores[1])), finding])

    def lead(self, probabilities: np.ndarray) -> np.ndarray:
        return (probabilities[..., 1] >= self.threshold).astype(int)

    def is_close(self, probabilities: np.ndarray) -> np.ndarray:
        low, high = (1, 0) if self.low is None or self.high is None else (self.low, self.high)
        return (low <= probabilities[..., 1]) & (probabilities[..., 1] <= high)

    def cells(self, target: Task) -> dict[str, float | None]:
        """For a row of predictions.csv."""
        return {"threshold": self.threshold, "indeterminate_from": self.low, "indeterminate_to": self.high}

    def at(self, threshold: float) -> "Calibration":
        """The band was fitted around another threshold, so it goes."""
        if threshold == self.threshold:
            return self
        return replace(self, threshold=threshold, low=None, high=None, fitted_on=BY_HAND, screen="")

    @property
    def guarantee(self) -> str:
        instead = f"so calls divide at {self.threshold:.3g}" if self.low is None else ""
        return (
            BY_HAND if self.fitted_on == BY_HAND else self.screen or promise(self.error_rate, self.fitted_on, instead)
        )


def promise(error_rate: float, fitted_on: str, instead: str) -> str:
    """`instead` says how calls are made where there were too few patients for the conformal rule."""
    if instead:
        needed = patients_needed(error_rate)
        uncalibrated = "" if fitted_on else ", and probabilities are not calibrated"
        return f"no guarantee: {TOO_FEW} (that takes {needed} of each class), {instead}{uncalibrated}"
    words = f"at most {error_rate * 100:g}% of each class get the wrong call, among patients like those of"
    if fitted_on == "calibration":
        return f"{words} the calibration split"
    if fitted_on == HELD_OUT:
        return f"approximate: {words} its training, who were held out to fit the rule"
    return f"approximate: {words} the validation split, which also chose the weights"


def patients_needed(error_rate: float) -> int:
    return math.ceil(1 / error_rate - 1e-9) - 1


def conformal_rank(error_rate: float, patients: int) -> int:
    return math.floor(error_rate * (patients + 1) + 1e-9)


def fit_calibration(slides: pd.DataFrame, error_rate: float, fitted_on: str) -> Calibration:
    """`slides` has patient, label and score."""
    patients = [slides.patient[slides.label == label].nunique() for label in (0, 1)]
    rule = Calibration(error_rate=error_rate)
    if not min(patients):
        return rule
    if min(patients) >= MIN_PATIENTS_PER_CLASS:
        slope, intercept = platt(slides, patients)
        rule = replace(rule, slope=slope, intercept=intercept, fitted_on=fitted_on)
    rule = replace(rule, threshold=max(rule.probability(equal_error_score(slides)), 10**-DECIMALS))
    ranks = [conformal_rank(error_rate, count) for count in patients]
    if min(ranks) < 1 or not rule.fitted_on:
        return rule
    # Each patient counts with their worst slide, so that the bound holds for slides and for patients' means.
    negative, positive = (slides[slides.label == label].groupby("patient").score for label in (0, 1))
    low = min(rule.threshold, rule.probability(np.sort(positive.min())[ranks[1] - 1]))
    high = max(rule.threshold, rule.probability(np.sort(negative.max())[-ranks[0]]))
    return replace(rule, low=low, high=high)


def as_screen(rule: Calibration, slides: pd.DataFrame, sensitivity: float, classes: Sequence[str]) -> Calibration:
    """The highest threshold that finds `sensitivity` of the positive patients on average, each by their worst slide."""
    positive, negative = (slides[slides.label == label].groupby("patient").score for label in (1, 0))
    count, rank = positive.ngroups, conformal_rank(1 - sensitivity, positive.ngroups)
    threshold = max(rule.probability(np.sort(positive.min())[max(rank, 1) - 1]), 10**-DECIMALS)
    flagged = np.mean([rule.probability(score) >= threshold for score in negative.max()])
    least = betaincinv(count + 1 - max(rank, 1), max(rank, 1), 0.05)
    (other, finding), aim = classes, f"{sensitivity * 100:g}%"
    words = f"on average it finds at least {aim} of {finding} patients like the {count} that it was fitted on"
    if not rank:
        words = f"no guarantee: too few patients, since {aim} takes {patients_needed(1 - sensitivity)} {finding} ones"
    words += f", and the true share may be as low as {math.floor(least * 100)}%"
    words += f"; {flagged:.0%} of {other} patients were called {finding} too"
    return replace(rule, threshold=threshold, low=None, high=None, screen=f"{SCREEN}: {words}")


def slide_weights(slides: pd.DataFrame) -> np.ndarray:
    """So that each patient counts once."""
    return 1 / slides.groupby("patient").label.transform("size").to_numpy()


def equal_error_score(slides: pd.DataFrame) -> float:
    """Where both classes are missed equally often, however rare one is. A probability of 0.5 favours the commoner.

    Each score is smeared a little, so that the point is steady with few patients, and central in a gap between classes.
    """
    odds, positive = log_odds(slides.score.to_numpy()), slides.label.to_numpy() == 1
    weights = slide_weights(slides)
    within = np.concatenate([odds[own] - odds[own].mean() for own in (positive, ~positive)]).std()
    width = SMEAR * within + 1e-3 * odds.std() + 1e-9

    def log_share(distances: np.ndarray, own: np.ndarray) -> float:
        return float(logsumexp(log_ndtr(distances[own] / width), b=weights[own] / weights[own].sum()))

    def imbalance(cut: float) -> float:
        return log_share(cut - odds, positive) - log_share(odds - cut, ~positive)

    return float(expit(brentq(imbalance, odds.min() - 10 * width, odds.max() + 10 * width)))


def platt(slides: pd.DataFrame, patients: list[int]) -> tuple[float, float]:
    """With Platt's softened labels, so that a few cleanly separated patients do not give certainty."""
    targets = np.where(slides.label == 1, (patients[1] + 1) / (patients[1] + 2), 1 / (patients[0] + 2))
    weights = slide_weights(slides)
    odds = log_odds(slides.score.to_numpy())
    centre = odds.mean()

    def loss(guess: np.ndarray) -> float:
        logits = np.exp(guess[0]) * (odds - centre) + guess[1]
        return float(weights @ (np.logaddexp(0, logits) - targets * logits) + SLOPE_PRIOR * guess[0] ** 2 / 2)

    # From a slope that spreads the scores: where they all lie close together, the loss is flat around a slope of 1.
    start = np.clip(-np.log(odds.std() + 1e-9), *LOG_SLOPE_LIMITS)
    log_slope, offset = minimize(loss, [start, 0], bounds=[LOG_SLOPE_LIMITS, (None, None)]).x
    return math.exp(log_slope), float(offset - math.exp(log_slope) * centre)
