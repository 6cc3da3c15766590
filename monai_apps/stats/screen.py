"""A threshold that aims at a sensitivity, for a screen before sequencing."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from monai_apps.stats.calibration import (
    SMALLEST_THRESHOLD,
    Calibration,
    conformal_rank,
    patients_needed,
    slide_weights,
    value_at_rank,
)

WITHOUT_GUARANTEE = "a screen: no guarantee"
"""A stored rule has only its statement, which begins so if there were too few patients."""


def as_screen(rule: Calibration, slides: pd.DataFrame, sensitivity: float, classes: Sequence[str]) -> Calibration:
    """Return the rule with the highest threshold that finds `sensitivity` of the positive patients on average.

    `slides` has the columns patient, label, score and tiles.
    """
    probabilities = np.array([rule.probability(score) for score in slides.score])
    is_positive = slides.label.to_numpy() == 1
    positives = slides.patient[is_positive].nunique()
    has_enough_patients = conformal_rank(1 - sensitivity, positives) >= 1
    rank = max(conformal_rank(1 - sensitivity, positives), 1)
    threshold = max(value_at_rank(slides[is_positive], probabilities[is_positive], rank), SMALLEST_THRESHOLD)

    weighted = pd.Series(probabilities * slide_weights(slides))[~is_positive]
    false_alarms = (weighted.groupby(slides.patient.to_numpy()[~is_positive]).sum() >= threshold).mean()
    lowest_sensitivity = betaincinv(positives + 1 - rank, rank, 0.05)
    other, finding = classes
    aim = f"{sensitivity * 100:g}%"
    if has_enough_patients:
        promise = f"on average it finds at least {aim} of {finding} patients like the {positives} that it was fitted on"
    else:
        promise = f"no guarantee: too few patients, since {aim} takes {patients_needed(1 - sensitivity)} {finding} ones"
    statement = (
        f"a screen: {promise}, and the true share may be as low as {math.floor(lowest_sensitivity * 100)}%; "
        f"{false_alarms:.0%} of {other} patients were called {finding} too"
    )
    return replace(rule, threshold=threshold, low=None, high=None, screen=statement)
