"""What a model made of one slide's tiles, and the tile table that stores it."""

import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from monai_apps.stats.calibration import DECIMALS
from monai_apps.tasks.task import Task

PLACES = ["col", "row", "x", "y", "width", "height"]
INDEPENDENT = "independent"
"""The variant without a head, in which each tile is scored on its own."""
STORED_VARIANT = re.compile(rf"probability_(fold\d+_{INDEPENDENT}|fold\d+|{INDEPENDENT})")


def as_columns(task: Task, values: np.ndarray, stem: str = "probability") -> dict[str, np.ndarray]:
    """`values` is (..., classes)."""
    return dict(zip(task.columns(stem), values.T[1:] if task.is_binary else values.T, strict=True))


def as_matrix(task: Task, table: pd.DataFrame, stem: str = "probability") -> np.ndarray:
    """The inverse of `as_columns`."""
    values = table[task.columns(stem)].to_numpy(float)
    return np.hstack([1 - values, values]) if task.is_binary else values


@dataclass(frozen=True)
class TileScores:
    """`places` has the columns `PLACES` where the tiles have any, and `probabilities` is (tiles, classes)."""

    places: pd.DataFrame
    probabilities: np.ndarray
    attention: np.ndarray | None = None
    strangeness: np.ndarray | None = None
    variants: dict[str, "TileScores"] = field(default_factory=dict)
    """By each fold and stage of an ensemble."""

    def __len__(self) -> int:
        return len(self.places)

    def pooled(self) -> "TileScores":
        """Only the number of tiles and their mean: a cohort's tiles would not fit in memory."""
        variants = {name: own.pooled() for name, own in self.variants.items()}
        return TileScores(pd.DataFrame(index=range(len(self))), self.mean()[None], variants=variants)

    @property
    def cells(self) -> np.ndarray:
        return self.places[["col", "row"]].to_numpy()

    def mean(self) -> np.ndarray:
        return np.average(self.probabilities, 0, self.attention).round(DECIMALS)

    def table(self, task: Task, shown: int) -> pd.DataFrame:
        """`probability` is that of the class `shown`."""
        columns = {"probability": self.probabilities[:, shown]}
        for suffix, own in [("", self), *((f"_{name}", own) for name, own in self.variants.items())]:
            columns |= as_columns(task, own.probabilities, f"probability{suffix}")
            columns |= {} if own.attention is None else {f"attention{suffix}": own.attention}
        columns |= {} if self.strangeness is None else {"strangeness": self.strangeness}
        return pd.concat([self.places, pd.DataFrame(columns)], axis=1)

    @classmethod
    def from_table(cls, task: Task, table: pd.DataFrame) -> "TileScores":
        def part(suffix: str, **more: dict[str, "TileScores"]) -> "TileScores":
            attention = table[f"attention{suffix}"].to_numpy() if f"attention{suffix}" in table else None
            return cls(table.filter(PLACES), as_matrix(task, table, f"probability{suffix}"), attention, None, **more)

        names = [found[1] for column in table if (found := STORED_VARIANT.match(column))]
        return part("", variants={name: part(f"_{name}") for name in names})
