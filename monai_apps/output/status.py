"""`status.json`, which says how a run stands. It needs only the standard library, so it can report a broken install.

The file is kept out of the folder's ledger, which a heartbeat would fill. It is known by its first keys instead.
"""

import json
import os
from pathlib import Path
from typing import Any

from monai_apps.base.errors import UserError
from monai_apps.output.ownership import overwrite_problem, partial_path, require_folder

STATUS = "status.json"
FIRST_KEYS = ["status", "exit_status", "message"]


def write_status(out: Path, status: str, exit_status: int | None, message: str, **details: Any) -> None:
    """Write the folder's status, unless a stranger's file has its name."""
    path = out / STATUS
    require_folder(out)
    if os.path.lexists(path) and not read_status(out):
        raise UserError.of(overwrite_problem(path, "melapath did not write it"))

    record = {"status": status, "exit_status": exit_status, "message": message, **details}
    out.mkdir(parents=True, exist_ok=True)
    partial = partial_path(path)
    partial.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    partial.replace(path)


def read_status(out: Path) -> dict[str, Any]:
    """Return the folder's last status. It is empty if there is none, or if the file is a stranger's."""
    path = out / STATUS
    if not path.is_file():
        return {}
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    is_ours = isinstance(record, dict) and list(record)[: len(FIRST_KEYS)] == FIRST_KEYS
    return record if is_ours else {}
