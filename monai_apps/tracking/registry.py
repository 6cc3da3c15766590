"""Trained bundles in MLflow's model registry."""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from monai_apps.base.digests import digest
from monai_apps.base.errors import UserError
from monai_apps.tracking.client import connect, tracking_uri, without_passwords
from monai_apps.tracking.runs import BUNDLE_ARTIFACT, Run

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

ADDRESS = re.compile(r"models:/(?P<name>[^/@]+)(@(?P<alias>[^/@]+)|/(?P<version>\d+))")
ALIAS = re.compile(r"(?!latest$|v\d+$)[\w-]+", re.IGNORECASE | re.ASCII)


def find_version(client: "MlflowClient", model: str) -> "ModelVersion":
    from mlflow.exceptions import MlflowException

    if (address := ADDRESS.fullmatch(model)) is None:
        raise UserError(f"{model}: not a registry address; write models:/NAME@ALIAS or models:/NAME/VERSION")
    try:
        if address["alias"]:
            version = client.get_model_version_by_alias(address["name"], address["alias"])
        else:
            version = client.get_model_version(address["name"], address["version"])
    except MlflowException as error:
        where = without_passwords(tracking_uri())
        raise UserError(f"{model}: not in the registry at {where}; check the name, or run melapath publish") from error
    if "training_run" not in version.tags:
        raise UserError(f"{model}: not a melapath bundle; register one with melapath publish")
    return version


def model_folder(model: str | Path) -> Path:
    """A folder as it is; `models:/name@alias` or `models:/name/3` after a download, which is kept."""
    if not str(model).startswith("models:"):
        return Path(model)
    client = connect()
    from mlflow.exceptions import MlflowException

    version = find_version(client, str(model))
    # Each version has a run of its own, which never changes, so the run names the files.
    cache = Path(os.environ.get("MELAPATH_CACHE") or Path.home() / ".cache/melapath")
    folder = cache / digest(version.run_id, version.source)
    if not folder.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as partial:
            try:
                download = Path(client.download_artifacts(version.run_id or "", BUNDLE_ARTIFACT, partial))
            except MlflowException as error:
                raise UserError(f"{model}: its files cannot be downloaded; try again, or publish it again") from error
            if not folder.is_dir():
                download.rename(folder)
    return folder


def register(files: Mapping[str, Path | str], name: str, alias: str, description: str, tags: dict[str, str]) -> str:
    """Upload `files` as a new version of `name`, point `alias` at it, and return the version."""
    if not ALIAS.fullmatch(alias) or not re.fullmatch(r"[\w.-]+", name):
        raise UserError(f"'{name}@{alias}' cannot be registered; use letters, digits, - and _, and no 'latest'")
    from mlflow.exceptions import MlflowException

    run = Run.start(f"publish {name}@{alias}", experiment="melapath-published")
    client = run.client
    try:
        for file, content in files.items():
            run.put_in_bundle(file, content)
        if not client.search_registered_models(f"name = '{name}'"):
            client.create_registered_model(name)
        source = f"{client.get_run(run.id).info.artifact_uri}/{BUNDLE_ARTIFACT}"
        version = client.create_model_version(name, source, run.id, tags, description=description).version
        client.set_registered_model_alias(name, alias, version)
    except MlflowException as error:
        run.end("FAILED")
        raise UserError(without_passwords(f"MLflow did not take the model ({error.message}); try again")) from error
    run.end()
    return str(version)
