"""Writing text, tables and receipts. None is ever half there, and no cell becomes a formula in a spreadsheet."""

import json
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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


def escape(cell: object) -> object:
    """Put an apostrophe before a text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def unescape(cell: str) -> str:
    """Return a text as it was before `escape`."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


@dataclass(frozen=True)
class Receipt:
    """A hidden record of what a slide's files were computed from, by which a later run can keep them."""

    path: Path

    def write(self, inputs: str, result: Any, files: Iterable[Path]) -> None:
        """Record the result, the digest of its inputs and the sizes of its files. Call it after they are written."""
        sizes = {file.name: file.stat().st_size for file in files if file.is_file()}
        write_text(self.path, json.dumps({"inputs": inputs, "result": result, "sizes": sizes}))

    def read(self, inputs: str | None) -> Any:
        """Return the result if every file is still whole and the inputs, if given, are the same. Otherwise None."""
        try:
            receipt = json.loads(self.path.read_bytes())
            for name, size in receipt["sizes"].items():
                if self.path.with_name(name).stat().st_size != size:
                    return None
        except (FileNotFoundError, ValueError):
            return None
        if inputs is not None and inputs != receipt["inputs"]:
            return None
        return receipt["result"]
