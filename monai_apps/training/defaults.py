"""The keys whose default depends on what the manifest holds."""

from pathlib import Path

from monai_apps.base.errors import UserError
from monai_apps.bundle.config import Config
from monai_apps.bundle.loading import Parts
from monai_apps.cohort.manifest import SlideEntry, read_manifest
from monai_apps.tiling.selection import TISSUE

TUMOR = "tumor"


def with_defaults(config: Config) -> Config:
    """With `region` and `backbone` filled in where an overlay leaves them open."""
    config = dict(config)
    choices, parts = config.pop("without_backbone", None), Parts(config)
    if not parts["manifest"]:
        return config
    entries: list[SlideEntry] = (
        read_manifest(Path(parts["dataset_dir"]) / parts["manifest"], labelled=False) if choices else []
    )
    if choices and config["backbone"] is None:
        config |= choices[
            "features" if any(entry.features for entry in entries) and config["pretrained"] is True else "slides"
        ]
    if config.get("region", TUMOR) is None:
        marked = config["tumornet"] or any(entry.annotation for entry in entries)
        config["region"] = TISSUE if config.get("head") == "attention" and not marked else TUMOR
    if isinstance(region := config.get("region", TUMOR), dict):
        raise UserError("region is tumor or tissue; in your overlay, the ids of BAP1's second stage begin with unet#")
    if "region" in config:
        config["region"] = str(region).casefold().replace("tumour", TUMOR)
        if config["region"] not in (TUMOR, TISSUE):
            raise UserError(f"region is {region!r}; give tumor or tissue")
    return config
