"""A training's config files and keys, as far as they can be checked before torch is imported."""

import difflib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import yaml

from monai_apps.base.errors import UserError
from monai_apps.bundle.config import REFERENCE, Config, is_text, shipped_folder, texts_in, top_level_key

MONAI_KEYS = ("bundle_root", "imports", "initialize", "finalize")
"""MONAI gives these a meaning, though nothing refers to them."""


def config_files(bundle: str, overlays: Sequence[str]) -> list[str]:
    """Return the paths of a bundle's `train.yaml` and of its overlays.

    `bundle` is the name of a shipped recipe, or a folder. An overlay is the name of one of that bundle's, or the
    path of a YAML file.
    """
    recipes = {file.parents[1].name: file.parents[1] for file in shipped_folder("bundles").glob("*/configs/train.yaml")}
    folder = recipes.get(bundle, Path(bundle)) / "configs"
    if not (folder / "train.yaml").is_file():
        raise UserError(f"no bundle '{bundle}'", f"choose from {', '.join(sorted(recipes))}, or give a bundle's folder")
    files = [str(folder / "train.yaml")]
    for overlay in overlays:
        file = overlay if overlay.endswith((".yaml", ".yml")) else str(folder / f"{overlay}.yaml")
        if not Path(file).is_file():
            raise UserError(f"{bundle} has no overlay '{overlay}'", f"see {folder}, or give the path of a YAML file")
        files.append(file)
    return files


def parse_settings(assignments: Sequence[str], taken: Collection[str]) -> dict[str, Any]:
    """Read the KEY=VALUE of each `--set`. The keys in `taken` are the command's to set, and are refused."""
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or key in taken:
            raise UserError(f"--set {assignment}: write KEY=VALUE, for a key other than {', '.join(sorted(taken))}")
        try:
            settings[key] = value if is_text(key) else yaml.safe_load(value)
        except yaml.YAMLError:
            settings[key] = value
    return settings


def refuse_unknown(bundle: str, overlays: Sequence[str], settings: dict[str, Any]) -> None:
    """Refuse a key that the recipe lacks and that nothing refers to, which is most likely mistyped.

    This spares the user the wait for torch. Training itself also refuses a known key that has no effect.
    """
    files = config_files(bundle, overlays)
    try:
        recipe, *overlay_configs = [dict(yaml.safe_load(Path(file).read_bytes())) for file in files]
    except (yaml.YAMLError, TypeError, ValueError):
        return  # Training names what is wrong with such a file.

    known = set(recipe)
    for text in texts_in([recipe, *overlay_configs, settings]):
        known.update(top_level_key(config_id) for config_id in REFERENCE.findall(text))

    given = list(settings)
    for overlay in overlay_configs:
        given += keys_of_plain_values(overlay)
    for config_id in given:
        key = top_level_key(str(config_id).lstrip("+"))  # MONAI merges a value whose id starts with +.
        if key not in known and key not in MONAI_KEYS:
            nearest = difflib.get_close_matches(key, sorted(known), n=1)
            remedy = f"did you mean {nearest[0]}?" if nearest else "leave it out"
            raise UserError(f"this training of {bundle} has no use for the key '{key}'", remedy)


def keys_of_plain_values(config: Config) -> list[str]:
    """Return the keys that hold no component, list or expression."""
    scalars = {key: value for key, value in config.items() if not isinstance(value, dict | list)}
    return [key for key, value in scalars.items() if not str(value).startswith("$")]
