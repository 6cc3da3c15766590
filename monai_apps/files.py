"""Writing files so that none is ever half there or written by two runs, and no cell becomes a formula."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from monai_apps.errors import UserError

# Text that already looks escaped is escaped again, so that `unescape` restores every value.
FORMULA = re.compile(r"'*[=+\-@\t\r]")
LOCK_NAME = ".melapath.lock"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name, which becomes `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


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


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Keep other runs out of an output folder. The system drops the claim if this process dies."""
    lock = FileLock(folder / LOCK_NAME, timeout=0, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise UserError(f"{folder}: another run is writing here; wait for it, or choose another folder") from error
    except OSError as error:
        raise UserError(f"{folder}: cannot write here ({error.strerror}); choose another folder") from error
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class Receipt:
    """Written after a slide's files, it says what they were computed from, so that a later run can keep them."""

    path: Path

    def write(self, inputs: str, result: Any, files: Iterable[Path]) -> None:
        sizes = {file.name: file.stat().st_size for file in files if file.is_file()}
        write_text(self.path, json.dumps({"inputs": inputs, "result": result, "sizes": sizes}))

    def read(self, inputs: str) -> Any:
        """The result, or None unless the inputs are the same and every file is still whole."""
        try:
            receipt = json.loads(self.path.read_bytes())
            whole = all(self.path.with_name(name).stat().st_size == size for name, size in receipt["sizes"].items())
        except (FileNotFoundError, ValueError):
            return None
        return receipt["result"] if whole and receipt["inputs"] == inputs else None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(path: Path) -> tuple[str, int, int] | None:
    """Tells versions of a file apart without reading gigabytes."""
    try:
        status = path.stat()
    except OSError:
        return None
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]
