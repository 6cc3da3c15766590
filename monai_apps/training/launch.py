"""Start a bundle's training from Python."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai.bundle import run

from monai_apps.errors import UserError
from monai_apps.inference.stored import recipe_folder
from monai_apps.inference.workflow import TEXT_KEYS, literal


def config_files(model: str, overlays: Sequence[str]) -> list[str]:
    """`train.yaml` and its overlays, each the name of one of the bundle's own or the path of a YAML file."""
    folder = recipe_folder(model) / "configs"
    files = [
        name if name.endswith((".yaml", ".yml")) else str(folder / f"{name}.yaml") for name in ("train", *overlays)
    ]
    for name, file in zip(("train", *overlays), files, strict=True):
        if not Path(file).is_file():
            raise UserError(f"{model} has no overlay '{name}'; see {folder}, or give the path of a YAML file")
    return files


def train(model: str, overlays: Sequence[str], settings: Mapping[str, Any]) -> None:
    """What `python -m monai.bundle run training` does, without another ten seconds of imports."""
    logging.getLogger("monai.bundle.workflows").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        # MONAI warns that a config can run code; these are the package's own, or the user's.
        warnings.filterwarnings("ignore", "parsing config_file")
        exact = {key: literal(value) for key, value in settings.items() if key in TEXT_KEYS and isinstance(value, str)}
        run("training", config_file=config_files(model, overlays), **{**settings, **exact})
