"""Found nuclei against labelled ones."""

import numpy as np
import pandas as pd

COUNTS = ["labelled", "found", "matched"]
RESAMPLES = 2000


def match(truth: np.ndarray, found: np.ndarray) -> dict[str, int]:
    """A pair matches if its intersection is over half its union, so no nucleus has two partners.

    Where `truth` is negative nothing was labelled, and what lies mostly there does not count.
    """
    areas = np.bincount(found.ravel())
    counted = (areas > 0) & (2 * np.bincount(found[truth >= 0], minlength=len(areas)) >= areas)
    true_areas, both = np.bincount(truth.clip(0).ravel()), (truth > 0) & (found > 0)
    pairs, shared = np.unique(truth[both].astype(np.int64) * len(areas) + found[both], return_counts=True)
    union = true_areas[pairs // len(areas)] + areas[pairs % len(areas)] - shared
    counts = np.count_nonzero(true_areas[1:]), np.count_nonzero(counted[1:]), np.count_nonzero(2 * shared > union)
    return dict(zip(COUNTS, map(int, counts), strict=True))


def f1_of(counts: np.ndarray) -> np.ndarray:
    return 2 * counts[..., 2] / (counts[..., 0] + counts[..., 1]).clip(1)


def pooled(pictures: pd.DataFrame) -> dict[str, float]:
    """Over all nuclei. The 95% interval resamples patients, and takes at least three."""
    counts = pictures.groupby("patient")[COUNTS].sum().to_numpy()
    drawn = f1_of(counts[np.random.default_rng(0).integers(len(counts), size=(RESAMPLES, len(counts)))].sum(1))
    low, high = np.quantile(drawn, [0.025, 0.975]) if len(counts) > 2 else (np.nan, np.nan)
    labelled, found, matched = total = counts.sum(0)
    figures = {"f1": f1_of(total), "f1_low": low, "f1_high": high}
    figures |= {"precision": matched / max(1, found), "recall": matched / max(1, labelled)}
    return {"patients": len(counts), "nuclei": int(labelled)} | {
        key: round(float(own), 3) for key, own in figures.items()
    }
