"""Whitening: a map of features under which they are uncorrelated, and each has a variance of 1."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

MAX_AXES = 256
"""The main axes that are kept. All other directions share one variance, so a wide encoder needs no large matrix."""
MIN_SHRINKAGE = 1e-3

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Whitening:
    """Standardises features, and whitens them by Ledoit and Wolf's covariance. It holds none of the fitted rows."""

    mean: np.ndarray
    spread: np.ndarray
    axes: np.ndarray
    """The main axes of the standardised features, as (axes, features)."""
    deviations: np.ndarray
    """The standard deviation along each axis, and last that in any other direction."""

    @classmethod
    def fit(cls, rows: np.ndarray) -> Self:
        from sklearn.covariance import ledoit_wolf_shrinkage  # Prediction goes without scikit-learn.
        from sklearn.utils.extmath import randomized_svd

        count, width = rows.shape
        mean = rows.mean(0)
        spread = rows.std(0) + 0.05 * rows.std(0).mean() + 1e-6
        standardized = ((rows - mean) / spread).astype(float)
        _, singular_values, axes = randomized_svd(standardized, min(count, width, MAX_AXES), n_iter=2, random_state=0)

        variances = singular_values**2 / count
        total_variance = np.square(standardized).sum() / count
        other_variance = max(0, total_variance - variances.sum()) / max(1, width - len(axes))
        shrinkage = max(MIN_SHRINKAGE, ledoit_wolf_shrinkage(standardized, assume_centered=True))
        shrunk = (1 - shrinkage) * np.append(variances, other_variance) + shrinkage * total_variance / width
        return cls(mean, spread, axes.astype(np.float32), np.sqrt(shrunk + 1e-12))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        standardized = (rows - self.mean) / self.spread
        along_axes = standardized @ self.axes.T
        gains = 1 / self.deviations
        return standardized * gains[-1] + (along_axes * (gains[:-1] - gains[-1])) @ self.axes

    def to_stored(self) -> dict[str, np.ndarray]:
        return {"centre": self.mean, "spread": self.spread, "axes": self.axes, "deviations": self.deviations}

    @classmethod
    def from_stored(cls, stored: Arrays) -> Self:
        return cls(stored["centre"], stored["spread"], stored["axes"], stored["deviations"])
