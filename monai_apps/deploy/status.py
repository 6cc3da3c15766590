"""`status.json`: how the app's run ended. Only the standard library, so that it can report a broken install."""

import json
from pathlib import Path
from typing import Any

from monai_apps.ownership import claim, replacing


def write_status(out: Path, status: str, exit_status: int | None, message: str, **details: Any) -> None:
    record = {"status": status, "exit_status": exit_status, "message": message, **details}
    with claim(out, ["status.json"], lock=False), replacing(out / "status.json") as partial:
        partial.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
