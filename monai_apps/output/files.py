"""Writing text and tables. None is ever half there, and no cell becomes a formula in a spreadsheet."""

import csv
import io
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from monai_apps.output.ownership import replacing

# Text that already looks escaped is escaped again, so that `unescape` restores every value.
FORMULA = re.compile(r"'*[=+\-@\t\r]")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def copy_file(source: Path, path: Path) -> None:
    with replacing(path) as partial:
        shutil.copyfile(source, partial)


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a table without its index, and with its texts escaped."""
    table = table.copy()
    for column in table.select_dtypes(exclude=["number", "bool"]):
        cells = [escape(cell) for cell in table[column]]
        table[column] = pd.Series(cells, index=table.index, dtype=object)
    with replacing(path) as partial:
        table.to_csv(partial, index=False, lineterminator="\n")


def csv_line(cells: Iterable[object]) -> str:
    """Return one row as `write_csv` would write it, for a table whose other rows are not written anew."""
    line = io.StringIO()
    # Only NaN differs from itself.
    csv.writer(line, lineterminator="\n").writerow("" if cell != cell else escape(cell) for cell in cells)
    return line.getvalue()


def escape(cell: object) -> object:
    """Put an apostrophe before a text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def unescape(cell: str) -> str:
    """Return a text as it was before `escape`."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell
