"""Wilcoxon's rank-sum test as R runs it, with an effect size."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import mannwhitneyu

# R is exact below this many values in each group, if there are no ties. SciPy's own rule differs.
EXACT_BELOW = 50


@dataclass(frozen=True)
class RankSum:
    """The result of a two-sided test."""

    w: float
    """In how many pairs the first group's value is the higher. A tie counts half."""
    p: float
    effect: float
    """The rank-biserial correlation, from -1 to 1: above 0 where the first group tends to be higher."""


def rank_sum(first: np.ndarray, second: np.ndarray) -> RankSum:
    """Test whether the values of one group tend to be higher than those of the other."""
    distinct_count = len(np.unique(np.concatenate([first, second])))
    has_ties = distinct_count < len(first) + len(second)
    is_small = max(len(first), len(second)) < EXACT_BELOW
    test = mannwhitneyu(first, second, method="exact" if is_small and not has_ties else "asymptotic")
    w = float(test.statistic)
    p = float(test.pvalue) if distinct_count > 1 else 1.0
    return RankSum(w=w, p=p, effect=2 * w / (len(first) * len(second)) - 1)
