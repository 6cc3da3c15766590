"""What a reviewer asks of calls and probabilities: intervals, the calibration line, thresholds and net benefit."""

import numpy as np
import pandas as pd

from monai_apps.stats.calibration import MIN_PATIENTS_PER_CLASS, log_odds

LINE = ["calibration_slope", "calibration_intercept"]
THRESHOLDS = np.arange(1, 20) / 20
RISKS = np.arange(1, 100) / 100


def share_interval(hits: np.ndarray, patients: np.ndarray) -> tuple[float, float]:
    """Wilson's 95% interval. Slides of one patient count for less, the more alike they are."""
    from statsmodels.stats.proportion import proportion_confint  # Prediction needs none of statsmodels.

    share, codes = hits.mean(), pd.factorize(patients)[0]
    variance = np.square(np.bincount(codes, hits - share)).sum() / len(hits) ** 2
    count = min(len(hits), share * (1 - share) / variance) if variance > 1e-12 else codes.max() + 1
    low, high = proportion_confint(share * count, count, method="wilson")
    return float(np.clip(low, 0, share)), float(np.clip(high, share, 1))


def shares(positive: np.ndarray, called: np.ndarray) -> dict[str, np.ndarray]:
    """Among whom each figure counts the right answers."""
    return {"sensitivity": positive, "specificity": ~positive, "precision": called, "npv": ~called}


def share_intervals(positive: np.ndarray, called: np.ndarray, patients: np.ndarray) -> dict[str, float]:
    figures: dict[str, float] = {}
    for name, among in shares(positive, called).items():
        if among.any():
            ends = share_interval((positive == called)[among], patients[among])
            figures |= dict(zip((f"{name}_low", f"{name}_high"), ends, strict=True))
    return figures


def calibration_line(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """The slope of the labels on the log odds, and the intercept at a slope of 1. Ideally they are 1 and 0."""
    from statsmodels.genmod.families import Binomial
    from statsmodels.genmod.generalized_linear_model import GLM

    odds = log_odds(probabilities)
    negative, positive = odds[labels == 0], odds[labels == 1]
    if min(len(negative), len(positive)) < MIN_PATIENTS_PER_CLASS:
        return {}
    ones = np.ones((len(odds), 1))
    fits = {LINE[1]: GLM(labels, ones, Binomial(), offset=odds)}
    if positive.min() < negative.max() and negative.min() < positive.max():  # Or the slope has no finite value.
        fits[LINE[0]] = GLM(labels, np.column_stack([ones, odds]), Binomial())
    figures: dict[str, float] = {}
    for name, model in fits.items():
        fit = model.fit()
        figures |= dict(zip((name, f"{name}_low", f"{name}_high"), (fit.params[-1], *fit.conf_int()[-1]), strict=True))
    return figures


def threshold_table(rows: pd.DataFrame) -> pd.DataFrame:
    """`rows` has patient, label and probability."""
    positive, records = rows.label.to_numpy() == 1, []
    for threshold in THRESHOLDS:
        called = rows.probability.to_numpy() >= threshold
        figures = {
            name: (positive == called)[own].mean() for name, own in shares(positive, called).items() if own.any()
        }
        intervals = share_intervals(positive, called, rows.patient.to_numpy())
        records.append({"threshold": threshold, "called": int(called.sum())} | figures | intervals)
    names = [f"{name}{end}" for name in shares(positive, positive) for end in ("", "_low", "_high")]
    return pd.DataFrame(records, columns=["threshold", "called", *names])


def decision_curve(rows: pd.DataFrame) -> pd.DataFrame:
    """Vickers and Elkin's net benefit of acting from each probability up, and of acting on everyone."""
    positive, cost = rows.label.to_numpy() == 1, RISKS / (1 - RISKS)
    called = rows.probability.to_numpy() >= RISKS[:, None]
    benefit = (called & positive).mean(1) - cost * (called & ~positive).mean(1)
    everyone = positive.mean() - cost * (~positive).mean()
    return pd.DataFrame({"threshold": RISKS, "net_benefit": benefit, "net_benefit_of_all": everyone})
