"""A logistic regression over the image score, clinical columns and nuclear features."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from monai_apps.base.cells import MISSING, parse_number
from monai_apps.base.digests import digest
from monai_apps.base.errors import NoCall, UserError, some

IMAGE = "image score"
"""It is given as log odds. No manifest column has a space in its name, so this and the next cannot clash with one."""
NUCLEAR_PREFIX = "nuclear "
MAX_CATEGORIES = 30
MAX_DEVIATIONS = 6
"""A number that is further from the training's mean, in standard deviations, is taken for a mistake."""
THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True, kw_only=True)
class Fusion:
    """A fitted regression."""

    intercept: float
    numbers: dict[str, list[float]]
    """For each column of numbers: the mean, the standard deviation, and the weight of the standardised value."""
    categories: dict[str, dict[str, float]]
    """For each column of categories, the weight of each value. In a bundle the values are hashed."""

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Fusion":
        return cls(intercept=stored["intercept"], numbers=stored["numbers"], categories=stored["categories"])

    def to_stored(self) -> dict[str, Any]:
        """Return the fusion as a trained bundle's metadata holds it."""
        return {"intercept": self.intercept, "numbers": self.numbers, "categories": self.categories}

    @property
    def columns(self) -> list[str]:
        return [*self.numbers, *self.categories]

    def score(self, facts: Mapping[str, object]) -> float:
        """Return the probability for one slide's columns. A value that is missing or unlike training gives `NoCall`."""
        absent = [column for column in self.columns if known_value(facts.get(column, "")) is None]
        if absent:
            raise NoCall(f"no value for {some(absent)}, which this model needs", "give a manifest with it")
        logit = self.intercept
        for column in self.numbers:
            logit += self.number_term(column, facts[column])
        for column in self.categories:
            logit += self.category_term(column, facts[column])
        return float(expit(logit))

    def number_term(self, column: str, cell: object) -> float:
        """Return what a number adds to the log odds."""
        mean, deviation, weight = self.numbers[column]
        number = finite_number(normalize(cell))
        if number is None or (column != IMAGE and abs(number - mean) > MAX_DEVIATIONS * deviation):
            raise NoCall(f"{column} is '{cell}', unlike anything in training (about {mean:.3g})", "check it")
        return weight * (number - mean) / deviation

    def category_term(self, column: str, cell: object) -> float:
        """Return what a category adds to the log odds."""
        weights = self.categories[column]
        key = normalize(cell)
        if salt := salt_of(weights):
            key = hash_category(key, salt)
        if key not in weights:
            cause = f"{column} is '{cell}', none of the {len(weights)} values that the model was fitted on"
            raise NoCall(cause, "check its spelling")
        return weights[key]

    def with_hashed_categories(self) -> "Fusion":
        """Return a copy whose categories are salted hashes, which can be looked up but not read.

        A category may be a person's name.
        """
        salt = digest(self.intercept, self.numbers, self.categories)
        categories = {}
        for column, weights in self.categories.items():
            if salt_of(weights):
                categories[column] = weights
            else:
                hashed = {hash_category(value, salt): weight for value, weight in weights.items()}
                categories[column] = dict(sorted(hashed.items()))
        return replace(self, categories=categories)


class DesignMatrix:
    """A table with no gaps as a design matrix: standardised numbers, then a column of 0 and 1 for each category."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.numbers: dict[str, tuple[float, float]] = {}
        """For each column of numbers, its mean and its standard deviation."""
        self.categories: dict[str, list[str]] = {}
        standardized = []
        indicators = []
        for name, cells in table.map(known_value).items():
            column = str(name)
            if cells.nunique() < 2 and column != IMAGE:
                raise UserError(f"the column '{column}' has one value for all who can be fitted on", "leave it out")
            numbers = cells.map(finite_number).astype(float)
            # Sites are often numbered, and are categories all the same.
            if column != "site" and numbers.notna().mean() > 0.5:
                refuse_unclear_numbers(column, cells, numbers)
                mean = float(numbers.mean())
                deviation = float(numbers.std()) or 1.0
                self.numbers[column] = (mean, deviation)
                standardized.append((numbers - mean) / deviation)
            else:
                refuse_many_categories(column, cells)
                self.categories[column] = sorted(cells.unique())
                indicators += [cells == category for category in self.categories[column]]
        self.matrix = np.column_stack([*standardized, *indicators]).astype(float)

    def fit(self, labels: np.ndarray, weights: np.ndarray, rows: np.ndarray | slice = slice(None)) -> Fusion:
        """Fit the regression on the chosen rows, or on all."""
        from sklearn.linear_model import LogisticRegression

        # The default ridge penalty stays, since these cohorts are small, and often separable.
        regression = LogisticRegression(max_iter=1000)
        regression.fit(self.matrix[rows], labels[rows], sample_weight=weights[rows])

        # The coefficients come in the order of the matrix's columns.
        coefficients = iter(regression.coef_[0].tolist())
        numbers = {}
        for column, (mean, deviation) in self.numbers.items():
            numbers[column] = [mean, deviation, next(coefficients)]
        categories = {}
        for column, values in self.categories.items():
            categories[column] = {value: next(coefficients) for value in values}
        return Fusion(intercept=float(regression.intercept_[0]), numbers=numbers, categories=categories)


def refuse_unclear_numbers(column: str, cells: pd.Series, numbers: pd.Series) -> None:
    """Refuse a column of numbers that also holds a text, or whose commas may mark thousands as well as decimals."""
    texts = cells[numbers.isna()]
    if len(texts):
        raise UserError(f"the column '{column}' holds numbers, and also '{texts.iloc[0]}'", "correct that")
    with_comma = [cell for cell in cells if "," in cell]
    if with_comma and all(THOUSANDS_OR_DECIMALS.fullmatch(cell) for cell in with_comma):
        cause = f"in the column '{column}', '{with_comma[0]}' can be read two ways"
        raise UserError(cause, "write it without a comma")


def refuse_many_categories(column: str, cells: pd.Series) -> None:
    """Refuse a column with too many categories to fit, such as one with fewer than two rows for each."""
    limit = min(MAX_CATEGORIES, max(2, len(cells) // 2))
    if cells.nunique() > limit:
        raise UserError(f"the column '{column}' has {cells.nunique()} different texts", "group them, or give numbers")


def normalize(cell: object) -> str:
    return str(cell).strip().casefold()


def known_value(cell: object) -> str | None:
    """Return a cell's text in lower case, or None if it marks a missing value."""
    text = normalize(cell)
    return None if MISSING.fullmatch(text) else text


def finite_number(text: str) -> float | None:
    """Return the number in a text, or None if it holds no finite one."""
    try:
        number = parse_number(text)
    except ValueError:
        return None
    return number if np.isfinite(number) else None


@lru_cache(maxsize=1024)
def hash_category(value: str, salt: str) -> str:
    """Return a category's salted hash. It is slow on purpose, against trying a list of names."""
    hashed = hashlib.scrypt(value.encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=16)
    return f"scrypt:{salt}:{hashed.hex()}"


def salt_of(weights: Mapping[str, float]) -> str | None:
    """Return the salt of a column's hashed categories, or None if they are plain text."""
    first_category = next(iter(weights))
    match = re.fullmatch(r"scrypt:(\w+):\w+", first_category)
    return match[1] if match else None
