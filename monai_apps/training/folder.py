"""`output_dir` while a run is under way: what is done."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from monai_apps.base.errors import UserError
from monai_apps.bundle.trained import METADATA, WRITTEN_FOLDERS, read_trained
from monai_apps.output.files import write_text
from monai_apps.output.ownership import PARTIAL_PREFIX, Output, discard_matching

CHECKPOINTS = "checkpoints"
PROGRESS = f"{CHECKPOINTS}/progress.json"
BUNDLE_FILES = [f"{folder}/**" for folder in (*WRITTEN_FOLDERS, "eval", CHECKPOINTS)]


@dataclass
class Progress:
    """Stands in `output_dir` from the start of a run until its very end."""

    settings_digest: str
    mlflow_run: str = ""
    fitted: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each finished fold: its `curves`, and the validation metrics of each network's `best` epoch."""

    def save(self, root: Path) -> None:
        write_text(root / PROGRESS, json.dumps(asdict(self)))


def checkpoint_file(root: Path, stage: str, fold: int | None) -> Path:
    return root / CHECKPOINTS / f"{stage}-{fold}.pt"


def kept_file(root: Path, weights: str, fold: int | None) -> Path:
    return checkpoint_file(root, f"best_{weights}", fold)


def open_progress(output: Output, settings_digest: str) -> Progress | None:
    """Where to go on from, or None if this very training has finished there."""
    root, elsewhere = output.folder, "choose another --output_dir, or delete this one"
    if (root / PROGRESS).is_file():
        output.reserve([PROGRESS])
        progress = Progress(**json.loads((root / PROGRESS).read_bytes()))
        if progress.settings_digest == settings_digest:
            return progress
        if progress.fitted or any((root / CHECKPOINTS).glob("*.pt")):
            raise UserError(f"{root}: holds an unfinished run with other settings or data; {elsewhere}")
    elif (root / METADATA).is_file() and (root / "models").is_dir():
        if read_trained(root).settings_digest == settings_digest:
            return None
        raise UserError(f"{root}: holds a model trained with other settings or data; {elsewhere}")
    return Progress(settings_digest)


def close_progress(root: Path) -> None:
    for leftover in (file for pattern in BUNDLE_FILES for file in root.glob(f"{pattern}/{PARTIAL_PREFIX}[0-9]*-*")):
        leftover.unlink()
    discard_matching(root, [f"{CHECKPOINTS}/*"])
