"""Time to an event in groups of patients. The tests and fits are statsmodels'."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.stats.bootstrap import RESAMPLES
from monai_apps.stats.calibration import MIN_PATIENTS_PER_CLASS

COLUMNS = [
    *("patients", "events", "logrank_p", "hazard_ratio", "hazard_ratio_low", "hazard_ratio_high"),
    *("concordance", "concordance_low", "concordance_high", "note"),
]
PATIENTS_AT_ONCE = 512


def kaplan_meier(rows: pd.DataFrame) -> pd.DataFrame:
    """time, share, low and high, as steps up to the last follow-up. The band is Greenwood's, on the log-log scale."""
    from statsmodels.duration.survfunc import SurvfuncRight

    with np.errstate(all="ignore"):
        fit = SurvfuncRight(rows.time.to_numpy(), rows.event.to_numpy())
        share = np.r_[1, fit.surv_prob]
        width = np.exp(1.96 * np.nan_to_num(np.r_[0, fit.surv_prob_se] / (share * np.abs(np.log(share)))))
    steps = pd.DataFrame(
        {"time": np.r_[0, fit.surv_times], "share": share, "low": share**width, "high": share ** (1 / width)}
    )
    return pd.concat([steps, steps[-1:].assign(time=rows.time.max())], ignore_index=True)


def concordance(time: np.ndarray, event: np.ndarray, risk: np.ndarray) -> dict[str, float]:
    """Harrell's, which statsmodels lacks: how often the earlier event of two is that with the higher risk."""
    draws = np.random.default_rng(0).multinomial(len(time), np.full(len(time), 1 / len(time)), RESAMPLES)
    counts, (agree, pairs) = np.vstack([np.ones(len(time)), draws]), np.zeros((2, 1 + RESAMPLES))
    with_event = np.flatnonzero(event)
    for own in np.array_split(with_event, len(with_event) // PATIENTS_AT_ONCE + 1):
        later = (time[:, None] > time[own]) | ((time[:, None] == time[own]) & (event[:, None] == 0))
        pairs += (counts @ later * counts[:, own]).sum(1)
        agree += (counts @ (later * (1 + np.sign(risk[own] - risk[:, None])) / 2) * counts[:, own]).sum(1)
    if not pairs[0]:
        return {}
    low, high = np.quantile(agree[1:][pairs[1:] > 0] / pairs[1:][pairs[1:] > 0], [0.025, 0.975])
    return {"concordance": agree[0] / pairs[0], "concordance_low": low, "concordance_high": high}


def logrank_p(rows: pd.DataFrame, groups: np.ndarray) -> float | None:
    from statsmodels.duration.survfunc import survdiff

    if len(set(groups)) < 2 or not rows.event.any():
        return None
    try:
        return float(survdiff(rows.time.to_numpy(), rows.event.to_numpy(), groups)[1])
    except np.linalg.LinAlgError:  # A group has nobody at risk at any event.
        return None


def compare_survival(rows: pd.DataFrame, flagged: np.ndarray, risk: np.ndarray) -> dict[str, Any]:
    """The `flagged` patients against the others. A hazard ratio above 1 means that their events come sooner."""
    from statsmodels.duration.hazard_regression import PHReg

    time, event = rows.time.to_numpy(float), rows.event.to_numpy(int)
    figures: dict[str, Any] = {"patients": len(rows), "events": int(event.sum()), "note": ""}
    if event.sum() < MIN_PATIENTS_PER_CLASS:
        return figures | {"note": f"too few events (it takes {MIN_PATIENTS_PER_CLASS})"}
    figures |= concordance(time, event, risk) | {"logrank_p": logrank_p(rows, flagged)}
    if flagged.all() or not flagged.any():
        return figures | {"note": "all patients are in one group"}
    # Each group needs an event while some of the other is still at risk, or the ratio is 0 or infinite.
    if not all((event[own] & (time[own] <= time[~own].max())).any() for own in (flagged, ~flagged)):
        return figures | {"note": "one group has no event while the other is followed, so no hazard ratio"}
    with warnings.catch_warnings(action="ignore"):
        fit = PHReg(time, flagged[:, None].astype(float), event, ties="efron").fit()
    names = ("hazard_ratio", "hazard_ratio_low", "hazard_ratio_high")
    return figures | dict(zip(names, np.exp([fit.params[0], *fit.conf_int()[0]]), strict=True))
