"""The cells and column names of a table, as people type them."""

import math
import re

MISSING = re.compile(r"|n/?a|#n/a|nan|null|unknown|not (tested|done|available)|\?")
"""The ways in which people write that a value is not known, in lower case."""


def column_name(header: str) -> str:
    """Return a column's header in lower case, with underscores for its spaces."""
    return re.sub(r"\s+", "_", header.strip().casefold())


def parse_number(cell: str) -> float:
    """Return the number in a cell. A comma is a decimal sign: scales and probabilities have no thousands."""
    return float(cell.replace(",", "."))


def as_number(cell: str) -> float:
    """Return the number in a cell, or NaN if the cell holds no finite number."""
    try:
        value = parse_number(cell)
    except ValueError:
        return math.nan
    return value if math.isfinite(value) else math.nan
