"""A slide's encoded tiles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch


@dataclass(frozen=True)
class Bag:
    """One slide's encoded tiles, on the CPU. `logits` and `features` are (tiles, networks, width), which may be 0."""

    cells: np.ndarray
    logits: torch.Tensor
    features: torch.Tensor
    appearance: torch.Tensor
    remark: str = ""
    left_out: pd.DataFrame | None = None

    @classmethod
    def joined(cls, parts: Sequence["Bag"]) -> "Bag":
        """Row by row."""
        if not parts:
            return cls(np.empty((0, 2), int), torch.empty(0, 1, 0), torch.empty(0, 1, 0), torch.empty(0, 0))
        cells, logits, features, appearance, *_ = zip(*(vars(part).values() for part in parts), strict=True)
        whole = cls(np.concatenate(cells), torch.cat(logits), torch.cat(features), torch.cat(appearance))
        return whole.rows(np.lexsort(whole.cells.T))

    def rows(self, chosen: np.ndarray) -> "Bag":
        return Bag(self.cells[chosen], self.logits[chosen], self.features[chosen], self.appearance[chosen])

    @property
    def is_finite(self) -> bool:
        return bool(self.logits.isfinite().all() and self.features.isfinite().all())

    def less(self, other: "Bag") -> "Bag":
        return replace(self, logits=self.logits - other.logits, features=self.features - other.features)

    def correct(self, errors: "Bag") -> "Bag":
        """In place, by their mean."""
        self.logits.sub_(errors.logits.mean(0))
        self.features.sub_(errors.features.mean(0))
        return self


def corrected_by_halves(rough: Bag, true: Bag) -> list[Bag]:
    """Each is as far off as a slide that the whole sample corrects."""
    rows, errors = np.arange(len(rough.cells)), rough.less(true)
    return [rough.rows(rows).correct(errors.rows(rows >> bit & 1 == 1)) for bit in range(4)]
