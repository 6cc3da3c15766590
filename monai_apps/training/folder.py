"""A training's output folder while the run is under way: its checkpoints, and the record of what is done."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from monai_apps.base.errors import UserError
from monai_apps.bundle.trained import METADATA, WRITTEN_FOLDERS, read_trained
from monai_apps.output.files import write_text
from monai_apps.output.ownership import Output, discard_matching

CHECKPOINTS = "checkpoints"
PROGRESS = f"{CHECKPOINTS}/progress.json"
BUNDLE_FILES = [f"{folder}/**" for folder in (*WRITTEN_FOLDERS, "eval", CHECKPOINTS)]
"""Glob patterns for all that a training may write."""
USE_ANOTHER_FOLDER = "choose another --output_dir, or delete this one"


class FittedFold(TypedDict):
    """What progress.json keeps of a finished fold."""

    curves: list[dict[str, Any]]
    """A row for each epoch of each stage."""
    best: dict[str, Any]
    """For each network, the validation metrics of the epoch that was kept."""


@dataclass
class Progress:
    """What a run has done so far. Its file stands in the output folder from the start of a run until its very end."""

    settings_digest: str
    mlflow_run: str = ""
    fitted: dict[str, FittedFold] = field(default_factory=dict)
    """By the fold's number as text, which is "None" where there is no ensemble."""

    @property
    def best_metrics(self) -> dict[str, Any]:
        """The first fold's `best`. Every fold trains the same networks, and keeps an epoch by the same rule."""
        return next(iter(self.fitted.values()))["best"]

    def save(self, root: Path) -> None:
        write_text(root / PROGRESS, json.dumps(asdict(self)))


def checkpoint_file(root: Path, stage: str, fold: int | None) -> Path:
    """Return the file that holds a stage's whole state after its latest epoch."""
    return root / CHECKPOINTS / f"{stage}-{fold}.pt"


def kept_file(root: Path, weights: str, fold: int | None) -> Path:
    """Return the file that holds a finished stage's best weights. `weights` is `model` or `head`."""
    return checkpoint_file(root, f"best_{weights}", fold)


def open_progress(output: Output, settings_digest: str, digest_in_0_2: str | None = None) -> Progress | None:
    """Return where to go on from, or None if this very training has finished there. Another training is refused.

    `digest_in_0_2` is the one that release 0.2.0 gave the same training.
    """
    root = output.folder
    known_digests = (settings_digest, digest_in_0_2)
    if (root / PROGRESS).is_file():
        output.reserve([PROGRESS])
        progress = Progress(**json.loads((root / PROGRESS).read_bytes()))
        if progress.settings_digest in known_digests:
            return progress
        if progress.fitted or any((root / CHECKPOINTS).glob("*.pt")):
            raise UserError("holds an unfinished run with other settings or data", USE_ANOTHER_FOLDER, root)
    elif (root / METADATA).is_file() and (root / "models").is_dir():
        if read_trained(root).settings_digest in known_digests:
            return None
        raise UserError("holds a model trained with other settings or data", USE_ANOTHER_FOLDER, root)
    return Progress(settings_digest)


def close_progress(root: Path) -> None:
    """End the run, and remove its checkpoints."""
    discard_matching(root, [f"{CHECKPOINTS}/*"])
