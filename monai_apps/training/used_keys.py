"""Which ids of a `train.yaml` a training uses. Only those shape its result, and only those may be set."""

from collections.abc import Iterable

from monai_apps.bundle.config import Config, needed_by
from monai_apps.bundle.handover import refuse_ignored

DRIVER_IDS = (
    "recipe",
    "tiles",
    "stages",
    "encoder",
    "head_def",
    "familiarity",
    "calibration",
    "run_name",
    "parent_run",
    "title",
    "output_dir",
)
"""The ids that the driver builds. Any other id is used only if one of these refers to it."""


def used_by(config: Config) -> Config:
    """Return the part of a config that its training uses."""
    return needed_by(config, DRIVER_IDS)


def refuse_unused(config: Config, options: Iterable[str]) -> None:
    """Refuse any of these keys that would have no effect on the training."""
    job = f"this training of {config['recipe']}"
    if "encoder" in config and config["encoder"] is None:
        job += " on the manifest's features"
    refuse_ignored(config, used_by(config), options, job)
