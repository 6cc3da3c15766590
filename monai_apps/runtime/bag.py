"""A slide's encoded tiles. Multiple-instance learning calls them a bag."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch


@dataclass(frozen=True)
class Bag:
    """One slide's encoded tiles, on the CPU. Every array has one row for each tile."""

    cells: np.ndarray
    """Each tile's (col, row) in the grid."""
    logits: torch.Tensor
    """Shaped (tiles, networks, classes). A frozen encoder has no classes."""
    features: torch.Tensor
    """Shaped (tiles, networks, width). The width is 0 where features were not asked for."""
    appearance: torch.Tensor
    """Each tile's colour and texture, for the check of familiarity."""
    remark: str = ""
    """What the reader has to say about the slide."""
    left_out: pd.DataFrame | None = None
    """The tiles that the reader did not pass on."""

    @classmethod
    def concatenate(cls, parts: Sequence["Bag"]) -> "Bag":
        """Return the tiles of all the parts in one bag, sorted by row and then by column."""
        if not parts:
            return cls(
                cells=np.empty((0, 2), int),
                logits=torch.empty(0, 1, 0),
                features=torch.empty(0, 1, 0),
                appearance=torch.empty(0, 0),
            )
        unsorted = cls(
            cells=np.concatenate([part.cells for part in parts]),
            logits=torch.cat([part.logits for part in parts]),
            features=torch.cat([part.features for part in parts]),
            appearance=torch.cat([part.appearance for part in parts]),
        )
        return unsorted.rows(np.lexsort(unsorted.cells.T))

    def rows(self, chosen: np.ndarray) -> "Bag":
        """Return a copy of the tiles that an array of indices or a mask chooses, without the reader's notes."""
        return Bag(self.cells[chosen], self.logits[chosen], self.features[chosen], self.appearance[chosen])

    @property
    def is_finite(self) -> bool:
        return bool(self.logits.isfinite().all() and self.features.isfinite().all())

    def errors_against(self, exact: "Bag") -> "Bag":
        """Return how far the logits and features lie from those of an exact encoding of the same tiles."""
        return replace(self, logits=self.logits - exact.logits, features=self.features - exact.features)

    def subtract_mean(self, errors: "Bag") -> None:
        """Take the mean of `errors` off every tile. It works in place, since a slide's features can be large."""
        self.logits.sub_(errors.logits.mean(0))
        self.features.sub_(errors.features.mean(0))
