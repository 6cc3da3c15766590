"""How the AUC grows with the size of the training cohort."""

import math
from dataclasses import dataclass

import numpy as np

MIN_SIZES = 3
# Past this no cohort will ever exist, and the number would only mislead.
MAX_COHORT = 10_000_000


@dataclass(frozen=True)
class PowerLaw:
    """The curve AUC = a * size ** b."""

    a: float
    b: float
    r2: float | None
    """How well the line fits the logarithms. It is None where all the AUCs are equal."""

    def auc_at(self, sizes: np.ndarray) -> np.ndarray:
        return self.a * sizes**self.b

    def size_for(self, auc: float) -> float | None:
        """Return the size that reaches `auc`, or None if the AUC does not rise, or too slowly to get there."""
        if self.b <= 1e-9 or math.log(auc / self.a) / self.b > math.log(MAX_COHORT):
            return None
        return (auc / self.a) ** (1 / self.b)


def fit_power_law(sizes: np.ndarray, aucs: np.ndarray) -> PowerLaw | None:
    """Fit a line through the logarithms. Return None if there are too few different sizes."""
    usable = aucs > 0
    if len(set(sizes[usable])) < MIN_SIZES:
        return None
    log_sizes = np.log(sizes[usable])
    log_aucs = np.log(aucs[usable])
    slope, intercept = np.polyfit(log_sizes, log_aucs, deg=1)
    r2 = float(np.corrcoef(log_sizes, log_aucs)[0, 1] ** 2) if np.ptp(log_aucs) else None
    return PowerLaw(a=math.exp(intercept), b=float(slope), r2=r2)
