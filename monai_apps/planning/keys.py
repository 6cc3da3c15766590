"""A recipe's keys, as far as they can be known without MONAI, which imports torch."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from monai_apps.base.errors import UserError
from monai_apps.bundle.config import KEY_KINDS, REFERENCE, Config, split_id, value_at
from monai_apps.bundle.overlays import config_files, refuse_unknown
from monai_apps.bundle.values import intended_value
from monai_apps.cohort.manifest import read_manifest
from monai_apps.tiling.selection import TISSUE_REGION

TUMOR_REGION = "tumor"
DEFAULT_REGION = "@default_region"

Keys = Callable[[str], Any]
"""Returns the value of an id in a config."""


class NeedsMonai(Exception):
    """Only MONAI can tell this value, or what is wrong with this config."""


class PlainKeys:
    """The values that a recipe's files and a user's settings state outright. Making one refuses a wrong value."""

    def __init__(self, bundle: str, overlays: Sequence[str], settings: Mapping[str, Any]) -> None:
        refuse_unknown(bundle, overlays, dict(settings))
        try:
            layers = [dict(yaml.safe_load(Path(file).read_bytes())) for file in config_files(bundle, overlays)]
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise NeedsMonai from error
        recipe = layers[0]
        self.config: Config = {}
        self.partly_changed = set()
        for layer in (*layers, settings):
            for key, value in layer.items():
                top_level, *nested = split_id(str(key).lstrip("+"))
                if nested or top_level != key:
                    self.partly_changed.add(top_level)
                elif isinstance(value, str) and value.startswith("%"):
                    self.partly_changed.add(key)
                else:
                    self.config[key] = str(value) if isinstance(value, Path) else value
        for key in self.config.keys() & {*recipe, *KEY_KINDS}:
            self.config[key] = intended_value(key, self.config[key], recipe.get(key))

    def __call__(self, config_id: str) -> Any:
        key = split_id(config_id)[0]
        if key in self.partly_changed:
            raise NeedsMonai
        if key not in self.config:
            return None
        value = value_at(self.config, config_id)
        if config_id == "region":
            return self.default_region() if value in (None, DEFAULT_REGION) else checked_region(self.plain(value))
        return self.plain(value)

    def plain(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.plain(item) for item in value]
        if isinstance(value, str) and (reference := REFERENCE.fullmatch(value)):
            return self(reference[1])
        if isinstance(value, dict) or (isinstance(value, str) and value.startswith(("$", "@", "%"))):
            raise NeedsMonai
        return value

    def default_region(self) -> str:
        """Return the region that refuses least, unless a recipe surely looks for tumour."""
        if "default_region" not in self.config:
            raise NeedsMonai
        if self("tumornet"):
            return TUMOR_REGION
        entries = read_manifest(Path(self("dataset_dir")) / self("manifest"), labelled=False)
        return TUMOR_REGION if any(entry.annotation for entry in entries) else TISSUE_REGION


def checked_region(region: Any) -> str:
    """Return `tumor` or `tissue`, however it is spelt. Null means `tumor`."""
    if isinstance(region, dict):  # In release 0.1.0, `region` was the id of that stage.
        remedy = "in your overlay, the ids of BAP1's second stage begin with unet#"
        raise UserError("region is tumor or tissue", remedy)
    if region is None:
        return TUMOR_REGION
    name = str(region).casefold().replace("tumour", TUMOR_REGION)
    if name not in (TUMOR_REGION, TISSUE_REGION):
        raise UserError(f"region is {region!r}", "give tumor or tissue")
    return name
