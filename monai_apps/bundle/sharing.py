"""A trained bundle as it leaves its folder, for MLflow, the registry, a package or another bundle. It names nobody."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from monai_apps.bundle.config import KEY_KINDS, KeyKind, as_yaml
from monai_apps.bundle.trained import METADATA, SHAREABLE_FOLDERS, read_finished, read_trained
from monai_apps.output.files import copy_file, write_text
from monai_apps.tracking.registry import register


def shareable_files(root: Path) -> Iterator[tuple[str, Path | str]]:
    """Yield each file's name in the bundle, with the file itself or with the text that stands in for it."""
    fusion = read_trained(root).fusion
    files = [file for folder in SHAREABLE_FOLDERS for file in (root / folder).rglob("[!.]*")]
    for file in sorted(files):
        name = file.relative_to(root).as_posix()
        if file.name == "train.yaml":
            config = yaml.safe_load(file.read_bytes())
            yield name, as_yaml(without_paths(config))
        elif name == METADATA and fusion and fusion.with_hashed_categories() != fusion:
            # Format 1 holds the values of a fusion's categories as plain text.
            metadata = json.loads(file.read_bytes())
            metadata["melapath"]["fusion"]["categories"] = fusion.with_hashed_categories().categories
            yield name, json.dumps(metadata, indent=2) + "\n"
        elif file.is_file() and "__pycache__" not in file.parts:
            yield name, file


def without_paths(config: Any, key: str = "") -> Any:
    """Return a config with its paths blanked, since a folder can be named after a patient or a surgeon.

    `key` is the key under which `config` stands. An encoder's folder keeps its last name, which is the encoder's.
    """
    if isinstance(config, dict):
        return {name: without_paths(value, str(name).rpartition("#")[2]) for name, value in config.items()}
    if isinstance(config, list):
        return [without_paths(value) for value in config]
    if not isinstance(config, str) or config.startswith("@"):
        return config
    if key == "backbone" and Path(config).is_dir():
        return Path(config).name
    if KEY_KINDS.get(key) is KeyKind.PATH or Path(config).is_absolute():
        return None
    return config


def copy_shareable(root: Path, to: Path, leave_out: tuple[str, ...] = ()) -> None:
    """Copy a bundle's shareable files, except those whose names start with one of `leave_out`."""
    for name, content in shareable_files(root):
        if name.startswith(leave_out):
            continue
        if isinstance(content, str):
            write_text(to / name, content)
        else:
            copy_file(content, to / name)


def publish_bundle(root: Path, name: str | None, alias: str) -> str:
    """Register a bundle as a new version in MLflow, and return the line to print. `name` defaults to the model's."""
    trained = read_finished(root)
    name = name or trained.model
    tags = {"training_run": trained.mlflow_run, "code_version": trained.code_version}
    version = register(dict(shareable_files(root)), name, alias, trained.note, tags)
    line = f"models:/{name}@{alias} is version {version}"
    return f"{line}, {trained.note}" if trained.note else line
