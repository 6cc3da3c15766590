"""`status.json`: how the app's run ended. Only the standard library, so that it can report a broken install."""

import json
from pathlib import Path
from typing import Any


def write_status(out: Path, status: str, exit_status: int | None, message: str, **details: Any) -> None:
    out.mkdir(parents=True, exist_ok=True)
    partial = out / ".partial-status.json"
    record = {"status": status, "exit_status": exit_status, "message": message, **details}
    partial.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    partial.replace(out / "status.json")
