"""What a reviewer asks of calls and probabilities: intervals, the calibration line, thresholds and net benefit."""

import numpy as np
import pandas as pd

from monai_apps.stats.calibration import MIN_PATIENTS_PER_CLASS, log_odds

SLOPE = "calibration_slope"
INTERCEPT = "calibration_intercept"
CALIBRATION_LINE_COLUMNS = [SLOPE, INTERCEPT]
RATES = ("sensitivity", "specificity", "precision", "npv")
TABLE_THRESHOLDS = np.arange(1, 20) / 20
CURVE_THRESHOLDS = np.arange(1, 100) / 100


def proportion_interval(hits: np.ndarray, patients: np.ndarray) -> tuple[float, float]:
    """Return Wilson's 95% interval for the proportion of hits.

    One patient's slides are alike, so the sample size is the effective one, from the variance clustered by patient.
    """
    from statsmodels.stats.proportion import proportion_confint  # Prediction needs none of statsmodels.

    share = hits.mean()
    patient_of_row, _ = pd.factorize(patients)
    residual_of_patient = np.bincount(patient_of_row, weights=hits - share)
    variance = np.square(residual_of_patient).sum() / len(hits) ** 2
    patient_count = len(residual_of_patient)
    effective_count = min(len(hits), share * (1 - share) / variance) if variance > 1e-12 else patient_count
    low, high = proportion_confint(share * effective_count, effective_count, method="wilson")
    return float(np.clip(low, 0, share)), float(np.clip(high, share, 1))


def denominators(positive: np.ndarray, called_positive: np.ndarray) -> dict[str, np.ndarray]:
    """Return a mask of the rows in each rate's denominator. A rate with no rows is left out."""
    masks = (positive, ~positive, called_positive, ~called_positive)
    return {name: rows for name, rows in zip(RATES, masks, strict=True) if rows.any()}


def rate_intervals(positive: np.ndarray, called_positive: np.ndarray, patients: np.ndarray) -> dict[str, float]:
    """Return the ends of the interval of each of `RATES`, as `<name>_low` and `<name>_high`."""
    is_right = positive == called_positive
    figures = {}
    for name, rows in denominators(positive, called_positive).items():
        figures[f"{name}_low"], figures[f"{name}_high"] = proportion_interval(is_right[rows], patients[rows])
    return figures


def calibration_line(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """Return the slope of the labels on the log odds, and the intercept at a slope of 1. Ideally they are 1 and 0.

    The arrays have one value for each patient.
    """
    from statsmodels.genmod.families import Binomial
    from statsmodels.genmod.generalized_linear_model import GLM

    logits = log_odds(probabilities)
    of_negatives = logits[labels == 0]
    of_positives = logits[labels == 1]
    if min(len(of_negatives), len(of_positives)) < MIN_PATIENTS_PER_CLASS:
        return {}

    ones = np.ones((len(logits), 1))
    models = {INTERCEPT: GLM(labels, ones, Binomial(), offset=logits)}
    # Unless the classes overlap, the slope has no finite value.
    if of_positives.min() < of_negatives.max() and of_negatives.min() < of_positives.max():
        models[SLOPE] = GLM(labels, np.column_stack([ones, logits]), Binomial())

    figures = {}
    for name, model in models.items():
        fit = model.fit()
        figures[name] = fit.params[-1]
        figures[f"{name}_low"], figures[f"{name}_high"] = fit.conf_int()[-1]
    return figures


def threshold_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Return `RATES` and their intervals at a range of thresholds. `rows` has patient, label and probability."""
    positive = rows.label.to_numpy() == 1
    records = []
    for threshold in TABLE_THRESHOLDS:
        called_positive = rows.probability.to_numpy() >= threshold
        is_right = positive == called_positive
        record = {"threshold": threshold, "called": int(called_positive.sum())}
        for name, counted in denominators(positive, called_positive).items():
            record[name] = is_right[counted].mean()
        records.append(record | rate_intervals(positive, called_positive, rows.patient.to_numpy()))

    columns = ["threshold", "called"]
    for name in RATES:
        columns += [name, f"{name}_low", f"{name}_high"]
    return pd.DataFrame(records, columns=columns)


def decision_curve(rows: pd.DataFrame) -> pd.DataFrame:
    """Return Vickers and Elkin's net benefit at each threshold: of acting on the calls, and on everyone."""
    positive = rows.label.to_numpy() == 1
    called_positive = rows.probability.to_numpy() >= CURVE_THRESHOLDS[:, None]
    cost_of_false_call = CURVE_THRESHOLDS / (1 - CURVE_THRESHOLDS)
    true_calls = (called_positive & positive).mean(axis=1)
    false_calls = (called_positive & ~positive).mean(axis=1)
    benefit = true_calls - cost_of_false_call * false_calls
    benefit_of_all = positive.mean() - cost_of_false_call * (~positive).mean()
    return pd.DataFrame({"threshold": CURVE_THRESHOLDS, "net_benefit": benefit, "net_benefit_of_all": benefit_of_all})
