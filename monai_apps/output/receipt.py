"""Receipts: small hidden files that hold a result together with the digest of what it was made from."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai_apps.output.files import write_text


@dataclass(frozen=True)
class Receipt:
    """A study keeps one for each fold, and the viewer one for each drawing."""

    path: Path

    def write(self, inputs: str, result: Any) -> None:
        # By these three keys, `conversion` knows a receipt in a folder that has lost its ledger.
        write_text(self.path, json.dumps({"inputs": inputs, "result": result, "sizes": {}}))

    def read(self, inputs: str | None) -> Any:
        """Return the result if the inputs, if given, are the same. Otherwise return None."""
        try:
            receipt = json.loads(self.path.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        return receipt["result"] if inputs in (None, receipt["inputs"]) else None
