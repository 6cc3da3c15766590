"""A trained bundle as it leaves its folder, for MLflow, the registry, a package or another bundle: naming nobody."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from monai_apps.bundle.config import KINDS, PATH, as_yaml
from monai_apps.bundle.trained import METADATA, SHAREABLE_FOLDERS, read_finished, read_trained
from monai_apps.output.files import copy_file, write_text
from monai_apps.tracking.registry import register


def without_paths(config: Any, key: str = "") -> Any:
    """A folder can be named after a patient or a surgeon."""
    if isinstance(config, dict):
        return {own: without_paths(value, str(own).rpartition("#")[2]) for own, value in config.items()}
    if isinstance(config, list):
        return [without_paths(value) for value in config]
    if not isinstance(config, str) or config.startswith("@"):
        return config
    if key == "backbone" and Path(config).is_dir():
        return Path(config).name
    return None if KINDS.get(key) == PATH or Path(config).is_absolute() else config


def shareable_files(root: Path) -> Iterator[tuple[str, Path | str]]:
    """Each file's name in the bundle, and the file itself or the text that stands in for it."""
    fusion = read_trained(root).fusion
    for file in sorted(file for folder in SHAREABLE_FOLDERS for file in (root / folder).rglob("[!.]*")):
        name = file.relative_to(root).as_posix()
        if file.name == "train.yaml":
            yield name, as_yaml(without_paths(yaml.safe_load(file.read_bytes())))
        elif name == METADATA and fusion and (sealed := fusion.sealed()) != fusion:  # Format 1 holds them as text.
            metadata = json.loads(file.read_bytes())
            metadata["melapath"]["fusion"]["categories"] = sealed.categories
            yield name, json.dumps(metadata, indent=2) + "\n"
        elif file.is_file() and "__pycache__" not in file.parts:
            yield name, file


def copy_shareable(root: Path, to: Path, leave_out: tuple[str, ...] = ()) -> None:
    """`leave_out` holds the starts of names."""
    for name, content in shareable_files(root):
        if name.startswith(leave_out):
            continue
        if isinstance(content, str):
            write_text(to / name, content)
        else:
            copy_file(content, to / name)


def publish_bundle(root: Path, name: str | None, alias: str) -> str:
    trained = read_finished(root)
    name = name or trained.model
    tags = {"training_run": trained.mlflow_run, "code_version": trained.code_version}
    version = register(dict(shareable_files(root)), name, alias, trained.note, tags)
    return f"models:/{name}@{alias} is version {version}" + (f", {trained.note}" if trained.note else "")
