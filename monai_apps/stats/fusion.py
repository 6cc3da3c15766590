"""A logistic regression over the image score, clinical columns and nuclear features."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pandas as pd
from scipy.special import expit

from monai_apps.base.cells import MISSING, parse_number
from monai_apps.base.digests import digest
from monai_apps.base.errors import NoCall, UserError, some

IMAGE = "image score"
"""As log odds. No manifest column has a space in its name, so this and the next cannot clash with one."""
NUCLEAR_PREFIX = "nuclear "
MAX_CATEGORIES = 30
MAX_DEVIATIONS = 6
THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2},\d{3}")


def known(cell: object) -> str | None:
    text = str(cell).strip().casefold()
    return None if MISSING.fullmatch(text) else text


def as_number(text: str) -> float | None:
    try:
        number = parse_number(text)
    except ValueError:
        return None
    return number if np.isfinite(number) else None


@lru_cache(maxsize=1024)
def seal(value: str, salt: str) -> str:
    """Slow on purpose, against trying a list of names."""
    return f"scrypt:{salt}:{hashlib.scrypt(value.encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=16).hex()}"


def salt_of(weights: Mapping[str, float]) -> str | None:
    found = re.fullmatch(r"scrypt:(\w+):\w+", next(iter(weights)))
    return found[1] if found else None


@dataclass(frozen=True, kw_only=True)
class Fusion:
    intercept: float
    numbers: dict[str, list[float]]
    """For each column: mean, standard deviation, and the weight of the standardised value."""
    categories: dict[str, dict[str, float]]
    """For each column, the weight of each value. In a bundle the values are `sealed`."""

    def sealed(self) -> "Fusion":
        """Values may be people's names. As salted hashes they can still be looked up, but not read."""
        salt = digest(self.intercept, self.numbers, self.categories)
        return replace(
            self,
            categories={
                column: weights if salt_of(weights) else dict(sorted((seal(v, salt), w) for v, w in weights.items()))
                for column, weights in self.categories.items()
            },
        )

    @property
    def columns(self) -> list[str]:
        return [*self.numbers, *self.categories]

    def score(self, facts: Mapping[str, object]) -> float:
        values = {column: known(facts.get(column, "")) for column in self.columns}
        if absent := [column for column, value in values.items() if value is None]:
            raise NoCall(f"no value for {some(absent)}, which this model needs; give a manifest with it")
        total = self.intercept
        for column, (mean, deviation, weight) in self.numbers.items():
            number = as_number(str(values[column]))
            if number is None or (column != IMAGE and abs(number - mean) > MAX_DEVIATIONS * deviation):
                raise NoCall(f"{column} is '{facts[column]}', unlike anything in training (about {mean:.3g}); check it")
            total += weight * (number - mean) / deviation
        for column, weights in self.categories.items():
            key = seal(str(values[column]), salt) if (salt := salt_of(weights)) else str(values[column])
            if key not in weights:
                raise NoCall(
                    f"{column} is '{facts[column]}', none of the {len(weights)} values that the model was fitted on; "
                    "check its spelling"
                )
            total += weights[key]
        return float(expit(total))


class Design:
    """A table of known values as a matrix: numbers standardised, and a column of 0 and 1 for each category."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.numbers: dict[str, tuple[float, float]] = {}
        self.categories: dict[str, list[str]] = {}
        numeric, indicators = [], []
        for column, cells in table.map(known).items():
            name, numbers = str(column), cells.map(as_number).astype(float)
            if cells.nunique() < 2 and name != IMAGE:
                raise UserError(f"the column '{name}' has one value for all who can be fitted on; leave it out")
            if name != "site" and numbers.notna().mean() > 0.5:
                refuse_unclear_numbers(name, cells, numbers)
                self.numbers[name] = (float(numbers.mean()), float(numbers.std()) or 1.0)
                numeric.append((numbers - self.numbers[name][0]) / self.numbers[name][1])
            elif cells.nunique() > min(MAX_CATEGORIES, max(2, len(cells) // 2)):
                raise UserError(
                    f"the column '{name}' has {cells.nunique()} different texts; group them, or give numbers"
                )
            else:
                self.categories[name] = sorted(cells.unique())
                indicators += [cells == category for category in self.categories[name]]
        self.matrix = np.column_stack([*numeric, *indicators]).astype(float)

    def fit(self, labels: np.ndarray, weights: np.ndarray, rows: np.ndarray | slice = slice(None)) -> Fusion:
        from sklearn.linear_model import LogisticRegression

        # With the default ridge penalty: these cohorts are small, and often separable.
        regression = LogisticRegression(max_iter=1000).fit(self.matrix[rows], labels[rows], weights[rows])
        found = iter(regression.coef_[0].tolist())
        return Fusion(
            intercept=float(regression.intercept_[0]),
            numbers={column: [*scale, next(found)] for column, scale in self.numbers.items()},
            categories={column: {name: next(found) for name in names} for column, names in self.categories.items()},
        )


def refuse_unclear_numbers(column: str, cells: pd.Series, numbers: pd.Series) -> None:
    if numbers.isna().any():
        raise UserError(
            f"the column '{column}' holds numbers, and also '{cells[numbers.isna()].iloc[0]}'; correct that"
        )
    commas = [cell for cell in cells if "," in cell]
    if commas and all(THOUSANDS_OR_DECIMALS.fullmatch(cell) for cell in commas):
        raise UserError(f"in the column '{column}', '{commas[0]}' can be read two ways; write it without a comma")
