"""Text, tables and receipts. None is ever half there, and no cell becomes a formula."""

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


def escape(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def write_csv(path: Path, table: pd.DataFrame) -> None:
    table = table.copy()
    for column in table.select_dtypes(exclude=["number", "bool"]):
        table[column] = pd.Series([escape(cell) for cell in table[column]], index=table.index, dtype=object)
    with replacing(path) as partial:
        table.to_csv(partial, index=False, lineterminator="\n")


@dataclass(frozen=True)
class Receipt:
    """Written after a slide's files, it says what they were computed from, so that a later run can keep them."""

    path: Path

    def write(self, inputs: str, result: Any, files: Iterable[Path]) -> None:
        sizes = {file.name: file.stat().st_size for file in files if file.is_file()}
        write_text(self.path, json.dumps({"inputs": inputs, "result": result, "sizes": sizes}))

    def read(self, inputs: str | None) -> Any:
        """The result, or None unless every file is still whole and the inputs, if given, are the same."""
        try:
            receipt = json.loads(self.path.read_bytes())
            whole = all(self.path.with_name(name).stat().st_size == size for name, size in receipt["sizes"].items())
        except (FileNotFoundError, ValueError):
            return None
        return receipt["result"] if whole and inputs in (None, receipt["inputs"]) else None
