"""Wilcoxon's rank-sum test as R runs it, with an effect size."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import mannwhitneyu

# R is exact below this many values in each group, if there are no ties. SciPy's own rule differs.
EXACT_BELOW = 50


@dataclass(frozen=True)
class RankSum:
    w: float
    p: float
    effect: float
    """The rank-biserial correlation, from -1 to 1: above 0 where the first group tends to be higher."""


def rank_sum(first: np.ndarray, second: np.ndarray) -> RankSum:
    distinct = len(np.unique(np.concatenate([first, second])))
    exact = max(len(first), len(second)) < EXACT_BELOW and distinct == len(first) + len(second)
    test = mannwhitneyu(first, second, method="exact" if exact else "asymptotic")
    w = float(test.statistic)
    return RankSum(w, float(test.pvalue) if distinct > 1 else 1.0, 2 * w / (len(first) * len(second)) - 1)
