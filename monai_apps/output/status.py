"""`status.json`: how a run stands. Only the standard library, so that it can report a broken install."""

import json
import os
from pathlib import Path
from typing import Any

from monai_apps.base.errors import UserError
from monai_apps.output.ownership import PARTIAL_PREFIX, refusal, require_folder
from monai_apps.output.release_files import written_by_release

STATUS = "status.json"


def write_status(out: Path, status: str, exit_status: int | None, message: str, **details: Any) -> None:
    """It is known by its form, and kept out of the folder's ledger, which a heartbeat would fill."""
    record, path = {"status": status, "exit_status": exit_status, "message": message, **details}, out / STATUS
    require_folder(out)
    if os.path.lexists(path) and not written_by_release(path):
        raise UserError(refusal(path, "melapath did not write it"))
    out.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-{STATUS}")
    partial.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    partial.replace(path)


def read_status(out: Path) -> dict[str, Any]:
    return json.loads((out / STATUS).read_bytes()) if written_by_release(out / STATUS) else {}
