"""`status.json`, which says how a run stands. It needs only the standard library, so it can report a broken install.

The file is kept out of the folder's ledger, which a heartbeat would fill. It is known by its first keys instead.
"""

import json
import os
from pathlib import Path
from typing import Any

from monai_apps.base.errors import UserError, is_disk_full
from monai_apps.output.ownership import overwrite_problem, require_folder
from monai_apps.output.partials import writing_whole

STATUS = "status.json"
FIRST_KEYS = ["status", "exit_status", "message"]


def write_status(out: Path, status: str, exit_status: int | None, message: str, **details: Any) -> None:
    """Write the folder's status, unless a stranger's file has its name."""
    path = out / STATUS
    require_folder(out)
    if os.path.lexists(path) and not read_status(out):
        raise UserError.of(overwrite_problem(path, "melapath did not write it"))

    record = {"status": status, "exit_status": exit_status, "message": message, **details}
    try:
        with writing_whole(path) as partial:
            partial.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        if not is_disk_full(error) or not path.is_file():
            raise
        overwrite_on_full_disk(path, record)


def overwrite_on_full_disk(path: Path, record: dict[str, Any]) -> None:
    """Write the status into the room that its file has already. To fit there, each list keeps its first item alone."""
    short = {key: value[:1] if isinstance(value, list) else value for key, value in record.items()}
    with path.open("r+b", buffering=0) as file:
        file.write(json.dumps(short, indent=2).encode().ljust(path.stat().st_size))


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
