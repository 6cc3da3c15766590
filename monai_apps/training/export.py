"""Make `output_dir` a bundle that runs on another machine."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import monai
import numpy as np
import torch
import yaml

from monai_apps.cohort.labels import CALL_THRESHOLD
from monai_apps.cohort.seen import SCANS_FILE
from monai_apps.digests import file_digest
from monai_apps.files import write_text
from monai_apps.inference.sharing import copy_shareable
from monai_apps.inference.stored import (
    INFERENCE_CONFIG,
    METADATA,
    TRAINING_CONFIG,
    TUMORNET_FOLDER,
    Trained,
    recipe_folder,
    trained_part,
    weights_name,
)
from monai_apps.stats.calibration import DECIMALS
from monai_apps.training.checkpoint import save_tensors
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


def checksums(root: Path) -> dict[str, str]:
    files = [
        *root.glob("models/[!.]*.pt"),
        *root.glob(SCANS_FILE),
        *root.glob("models/fold*/[!.]*.pt"),
        *root.glob(f"{TUMORNET_FOLDER}/{METADATA}"),
    ]
    return {file.relative_to(root).as_posix(): file_digest(file) for file in sorted(files)}


def write_files(root: Path, config: dict[str, Any], tiles: CohortTiles) -> None:
    """All but the metadata. What was trained is there already."""
    cohort, networks = tiles.cohort, config
    if cohort.tumornet:
        copy_shareable(cohort.tumornet.root, root / TUMORNET_FOLDER)
    if tiles.features:
        frozen: Any = tiles.features.encoder.networks[0]
        save_tensors(frozen.state_dict(), root / weights_name("model", None))
        networks = config | {"network_def": frozen.stored_config()}
    write_text(root / SCANS_FILE, json.dumps(cohort.seen_scans, sort_keys=True))
    write_config(root / TRAINING_CONFIG, config)
    write_config(root / INFERENCE_CONFIG, recipe(cohort.model, "inference.yaml") | trained_part(networks))
    logging_config = recipe_folder(cohort.model) / "configs/logging.conf"
    write_text(root / "configs/logging.conf", logging_config.read_text(encoding="utf-8"))


def describe(tiles: CohortTiles, progress: Progress) -> Trained:
    """The bundle before its guards are fitted and its files summed."""
    threshold = CALL_THRESHOLD
    if tiles.cohort.model == "tumornet":
        (only,) = progress.fitted.values()
        threshold = max(round(only["best"]["train"]["val_threshold"], DECIMALS), 10**-DECIMALS)
    return Trained(
        model=tiles.cohort.model,
        **vars(tiles.tiling),
        stain_normalization=tiles.stain_normalization,
        threshold=threshold,
        tumor_cover=tiles.tumor_cover,
        folds=tiles.cohort.folds,
        has_tumornet=tiles.cohort.tumornet is not None,
        synthetic=tiles.synthetic,
        checksums={},
        settings_digest=progress.settings_digest,
        code_version=code_version(),
        mlflow_run=progress.mlflow_run,
    )


def write_metadata(root: Path, trained: Trained) -> None:
    """This comes last: it is what makes the folder a trained bundle."""
    metadata = json.loads((recipe_folder(trained.model) / METADATA).read_bytes())
    metadata["network_data_format"]["inputs"]["image"]["spatial_shape"] = [trained.tile_px] * 2
    metadata |= {"monai_version": monai.__version__, "pytorch_version": torch.__version__}
    metadata |= {"numpy_version": np.__version__, "description": f"{metadata['description']} {trained.note}".strip()}
    replace(trained, checksums=checksums(root)).write(root, metadata)
