"""Make `output_dir` a bundle that runs on another machine."""

import json
from pathlib import Path
from typing import Any

import monai
import numpy as np
import torch
import yaml

from monai_apps.cohort.labels import CALL_THRESHOLD
from monai_apps.files import file_digest, write_text
from monai_apps.inference.stored import (
    INFERENCE_CONFIG,
    METADATA,
    TUMORNET_FOLDER,
    Trained,
    copy_shareable,
    recipe_folder,
    trained_part,
)
from monai_apps.reports.prediction import DECIMALS
from monai_apps.training.folder import Progress
from monai_apps.training.settings import recipe
from monai_apps.training.tiles import CohortTiles
from monai_apps.version import code_version


class ConfigDumper(yaml.SafeDumper):
    """Writes what a Python caller put into the config, such as a Path or a device, as text."""


ConfigDumper.add_multi_representer(object, lambda dumper, value: dumper.represent_str(str(value)))


def write_config(path: Path, config: dict[str, Any]) -> None:
    config = {key: value for key, value in config.items() if key != "_meta_"}
    write_text(path, yaml.dump(config, Dumper=ConfigDumper, sort_keys=False, allow_unicode=True, width=120))


def write_bundle(root: Path, config: dict[str, Any], tiles: CohortTiles, progress: Progress) -> None:
    """The weights are there already. The metadata comes last: it is what makes the folder a trained bundle."""
    cohort, tiling = tiles.cohort, tiles.tiling
    files = sorted([*root.glob("models/*.pt"), *root.glob("models/fold*/*.pt")])
    if cohort.tumornet:
        copy_shareable(cohort.tumornet.root, root / TUMORNET_FOLDER)
        files.append(root / TUMORNET_FOLDER / METADATA)
    write_config(root / "configs/train.yaml", config)
    write_config(root / INFERENCE_CONFIG, recipe(cohort.model, "inference.yaml") | trained_part(config))
    logging_config = recipe_folder(cohort.model) / "configs/logging.conf"
    write_text(root / "configs/logging.conf", logging_config.read_text(encoding="utf-8"))
    threshold = CALL_THRESHOLD
    if cohort.model == "tumornet":
        (only,) = progress.fitted.values()
        threshold = max(round(only["best"]["train"]["val_threshold"], DECIMALS), 10**-DECIMALS)
    trained = Trained(
        model=cohort.model,
        tile_um=tiling.tile_um,
        tile_px=tiling.tile_px,
        max_background=tiling.max_background,
        threshold=threshold,
        tumor_cover=tiles.tumor_cover,
        folds=cohort.folds,
        synthetic=tiles.synthetic,
        checksums={file.relative_to(root).as_posix(): file_digest(file) for file in files if file.name[0] != "."},
        settings_digest=progress.settings_digest,
        code_version=code_version(),
        mlflow_run=progress.mlflow_run,
    )
    metadata = json.loads((recipe_folder(cohort.model) / METADATA).read_bytes())
    metadata["network_data_format"]["inputs"]["image"]["spatial_shape"] = [tiling.tile_px] * 2
    metadata |= {"monai_version": monai.__version__, "pytorch_version": torch.__version__}
    metadata |= {"numpy_version": np.__version__, "description": f"{metadata['description']} {trained.note}".strip()}
    trained.write(root, metadata)
