"""AUC = a * n ** b, fitted as a line through the logarithms."""

import math
from dataclasses import dataclass

import numpy as np

MIN_SIZES = 3
# Past this no cohort will ever exist, and the number would only mislead.
MAX_COHORT = 10_000_000


@dataclass(frozen=True)
class PowerLaw:
    a: float
    b: float
    r2: float | None

    def auc_at(self, sizes: np.ndarray) -> np.ndarray:
        return self.a * sizes**self.b

    def size_for(self, auc: float) -> float | None:
        """None if the AUC does not rise with the cohort, or too slowly to get there."""
        if self.b <= 1e-9 or math.log(auc / self.a) / self.b > math.log(MAX_COHORT):
            return None
        return (auc / self.a) ** (1 / self.b)


def fit_power_law(sizes: np.ndarray, aucs: np.ndarray) -> PowerLaw | None:
    """None with too few different sizes."""
    usable = aucs > 0
    if len(set(sizes[usable])) < MIN_SIZES:
        return None
    x, y = np.log(sizes[usable]), np.log(aucs[usable])
    slope, intercept = np.polyfit(x, y, 1)
    return PowerLaw(math.exp(intercept), float(slope), float(np.corrcoef(x, y)[0, 1] ** 2) if np.ptp(y) else None)
