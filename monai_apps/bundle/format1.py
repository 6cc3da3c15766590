"""The one migration: each part of a bundle of format 1, release 0.1.0's, as format 2 has it."""

import re
from pathlib import Path
from typing import Any

from monai_apps.bundle.config import Config, recipe, trained_config
from monai_apps.tasks.task import BUILT_IN, CALL_THRESHOLD

CAUTION = "this older model may favour whichever class was commoner in training; train it again, into a new folder"
NOW_IN_THE_CONFIG = ("max_background", "min_focus", "stain_normalization", "tumor_cover")
REPLACED = ("configs/", "models/fold")
"""The files that an upgrade writes anew."""


def section(stored: dict[str, Any]) -> dict[str, Any]:
    """Of the metadata. Its biomarkers were calibrated to call at 0.5."""
    own = {key: value for key, value in stored.items() if key not in NOW_IN_THE_CONFIG}
    if stored["calibration"]:
        own |= {"calibration": stored["calibration"] | {"threshold": CALL_THRESHOLD}, "caution": CAUTION}
    return own | {"recipe": stored["model"], "classes": list(BUILT_IN[stored["model"]].classes)}


def config(old: Config, stored: dict[str, Any]) -> Config:
    """Today's steps, around the networks and preprocessing of the old inference.yaml."""
    today = recipe(stored["model"], "inference.yaml")
    today["tile_steps"][-1]["whole_slide"] = True
    parts: Config = {
        name: today[name] for name in ("tiling", "tile_steps", "tile_transform", "feature_kind") if name in today
    }
    parts |= {name: old.get(name) for name in ("network_def", "head_def", "preprocessing", "inferer")}
    settings = {key: stored[key] for key in ("tile_um", "tile_px", *NOW_IN_THE_CONFIG)}
    return trained_config(stored["model"], old | settings | {"region": "tumor"}, parts, len(stored["folds"]))


def fold_files(root: Path, name: str, folds: list[int]) -> list[Path]:
    """Each fold had its own weights, but for a frozen encoder's."""
    return [file for fold in folds if (file := root / f"models/fold{fold}/{name}.pt").is_file()]


def summary(old: dict[str, Any]) -> dict[str, Any]:
    """It held each interval, and a cut in training, only as text."""
    cut = re.search(r"cut short at (\d+)", " ".join(old["warnings"]))
    lows = [re.search(r"\((.*) to ", result["auc"]) for result in old["results"]]
    results = [one | {"auc_low": low and float(low[1])} for one, low in zip(old["results"], lows, strict=True)]
    return old | {"results": results, "max_steps": cut and int(cut[1])}
