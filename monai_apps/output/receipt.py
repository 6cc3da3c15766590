"""Receipts, by which a command knows the work that an earlier run has finished."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai_apps.output.files import write_text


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
