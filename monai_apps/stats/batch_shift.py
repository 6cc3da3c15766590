"""Whether a batch of patients differs from those that a model's rule was fitted on, as another lab's would.

A patient's profile is the mean of their tiles' features. Once profiles are whitened, patients like the fitted ones lie
in unrelated directions from the centre, while those of another lab all lie in about the same one. So the measure of a
shift is the mean cosine between a batch's patients.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.linalg import orth
from scipy.optimize import nnls

from monai_apps.stats.whitening import Arrays, Whitening

MIN_PATIENTS = 10
"""It takes this many to make a summary, and this many to compare with one."""
MIN_PATIENTS_OF_LAB = 3
"""The centre of a lab with fewer would come close to one patient's own values."""
SMALLEST_SHIFT = 0.03
DEVIATIONS = 3.3
"""A batch differs if its shift is this many standard deviations of chance, and is not too small to matter."""
CENTRE_ERROR_MARGIN = 1.5
OWN_LAB_MARGIN = 2
"""One of the cohort's several labs is known only by some patients, so its batch must differ this much more."""
FOLDS = 5


@dataclass(frozen=True)
class CohortSummary:
    """What a bundle keeps of the patients that its rule was fitted on. It holds no patient's own values."""

    whitening: Whitening
    class_axes: np.ndarray
    """The directions between the classes, as columns. They are ignored, so a batch of one class is no shift."""
    lab_centres: np.ndarray
    """The centre of the whole cohort, and that of each of its labs. A batch may be any mixture of these."""
    lab_sizes: np.ndarray
    labs: np.ndarray
    """A number that stands for each lab of the cohort, however small."""
    limit: float = np.inf
    """A batch with a larger shift differs."""

    @classmethod
    def fit(cls, profiles: np.ndarray, classes: np.ndarray, labs: np.ndarray) -> Self | None:
        """Return the summary of a cohort, given a row for each patient. Too few patients have none."""
        if len(profiles) < MIN_PATIENTS:
            return None
        folds = np.random.default_rng(0).permutation(len(profiles)) % FOLDS
        held_out = np.empty(profiles.shape)
        for fold in range(FOLDS):
            others = folds != fold
            summary = cls.without_limit(profiles[others], classes[others], labs[others])
            held_out[~others] = summary.positions(profiles[~others])

        # By chance, a batch's mean cosine varies with that of single pairs, and with the errors of both centres.
        directions = unit_rows(held_out)
        cosines = (directions @ directions.T)[np.triu_indices(len(profiles), 1)]
        deviation = np.sqrt(2) * cosines.std() * (1 / MIN_PATIENTS + 1 / len(profiles))
        limit = max(SMALLEST_SHIFT, DEVIATIONS * float(deviation))
        return replace(cls.without_limit(profiles, classes, labs), limit=limit)

    @classmethod
    def without_limit(cls, profiles: np.ndarray, classes: np.ndarray, labs: np.ndarray) -> Self:
        whitening = Whitening.fit(profiles)
        whitened = pd.DataFrame(whitening(profiles))
        class_centres = large_groups(whitened, classes).mean().to_numpy()
        class_axes = orth((class_centres[1:] - class_centres[:1]).T)
        by_lab = large_groups(whitened, without_lone_patients(labs))
        centres = np.vstack([whitened.mean(), by_lab.mean()])
        return cls(
            whitening=whitening,
            class_axes=class_axes,
            lab_centres=centres - centres @ class_axes @ class_axes.T,
            lab_sizes=np.append(len(profiles), by_lab.size()),
            labs=np.unique(labs),
        )

    def positions(self, profiles: np.ndarray) -> np.ndarray:
        whitened = self.whitening(profiles)
        return whitened - whitened @ self.class_axes @ self.class_axes.T

    def shift(self, profiles: np.ndarray) -> float:
        """Return the mean cosine between a batch's patients, as seen from the nearest mixture of the cohort's labs."""
        positions = self.positions(profiles)
        shares = nearest_mixture(self.lab_centres, positions.mean(0))
        # A centre is only the mean of some patients. Its own error lies between it and every patient of the batch.
        from_error_of_centres = CENTRE_ERROR_MARGIN * (shares**2 / self.lab_sizes).sum()
        return mean_cosine(unit_rows(positions - shares @ self.lab_centres)) - from_error_of_centres

    def excess(self, profiles: np.ndarray, lab: int | None = None) -> float:
        """Return a batch's shift as a multiple of the limit. `lab` is given if all its patients are of that one."""
        is_one_of_several = len(self.labs) > 1 and lab in self.labs.tolist()
        return self.shift(profiles) / self.limit / (OWN_LAB_MARGIN if is_one_of_several else 1)

    def differs(self, profiles: np.ndarray) -> bool:
        return self.excess(profiles) > 1

    def to_stored(self) -> dict[str, np.ndarray]:
        return self.whitening.to_stored() | {
            "class_axes": self.class_axes,
            "lab_centres": self.lab_centres,
            "lab_sizes": self.lab_sizes,
            "labs": self.labs,
            "limit": np.array(self.limit),
        }

    @classmethod
    def from_stored(cls, stored: Arrays) -> Self:
        return cls(
            whitening=Whitening.from_stored(stored),
            class_axes=stored["class_axes"],
            lab_centres=stored["lab_centres"],
            lab_sizes=stored["lab_sizes"],
            labs=stored["labs"],
            limit=float(stored["limit"]),
        )


def large_groups(rows: pd.DataFrame, groups: np.ndarray) -> "pd.api.typing.DataFrameGroupBy":
    """Return the rows by their groups, without the groups that have only one or two."""
    is_large = rows.groupby(groups).transform("size").to_numpy() >= MIN_PATIENTS_OF_LAB
    return rows[is_large].groupby(groups[is_large])


def without_lone_patients(labs: np.ndarray) -> np.ndarray:
    """Put one or two patients of small labs with the largest. Subtracting the centres would give their values away."""
    names, numbers, sizes = np.unique(labs, return_inverse=True, return_counts=True)
    is_of_small_lab = sizes[numbers] < MIN_PATIENTS_OF_LAB
    if is_of_small_lab.sum() >= MIN_PATIENTS_OF_LAB:
        return labs
    return np.where(is_of_small_lab, names[sizes.argmax()], labs)


def nearest_mixture(centres: np.ndarray, point: np.ndarray) -> np.ndarray:
    """Return the shares, which add up to 1, of the mixture of the centres that lies nearest to a point."""
    differences = np.vstack([(centres - point).T, np.ones(len(centres))])
    weights, _ = nnls(differences, np.append(np.zeros(len(point)), 1))
    return weights / weights.sum()


def unit_rows(rows: np.ndarray) -> np.ndarray:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12)


def mean_cosine(directions: np.ndarray) -> float:
    """Return the mean cosine over all pairs of different rows, which must have a length of 1."""
    count = len(directions)
    return float((np.square(directions.sum(0)).sum() - np.square(directions).sum()) / (count * (count - 1)))
