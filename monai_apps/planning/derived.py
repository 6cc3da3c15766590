"""The folder of a bundle that has another's weights and a new decision."""

from pathlib import Path

from monai_apps.base.errors import UserError
from monai_apps.bundle.trained import METADATA


def refuse_finished(out: Path, unfinished_mark: str) -> None:
    """Refuse a folder that holds a bundle, unless it also holds the file that marks the command as unfinished."""
    if (out / METADATA).is_file() and not (out / unfinished_mark).exists():
        raise UserError("the bundle there would be overwritten", "choose another --out", out)
