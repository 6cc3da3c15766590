"""A training's config files and keys, as far as they can be checked before torch is imported."""

import difflib
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from monai_apps.base.errors import UserError
from monai_apps.bundle.config import REFERENCE, is_text, shipped, steps_of, texts_in


def config_files(bundle: str, overlays: Sequence[str]) -> list[str]:
    """`train.yaml` and its overlays, each the name of one of the bundle's own or the path of a YAML file."""
    names = sorted(folder.name for folder in shipped("bundles").iterdir())
    folder = (shipped("bundles") / bundle if bundle in names else Path(bundle)) / "configs"
    if not (folder / "train.yaml").is_file():
        raise UserError(f"no bundle '{bundle}'; choose from {', '.join(names)}, or give a bundle's folder")
    files = [name if name.endswith((".yaml", ".yml")) else str(folder / f"{name}.yaml") for name in overlays]
    for name, file in zip(overlays, files, strict=True):
        if not Path(file).is_file():
            raise UserError(f"{bundle} has no overlay '{name}'; see {folder}, or give the path of a YAML file")
    return [str(folder / "train.yaml"), *files]


def parse_settings(assignments: Sequence[str], taken: Collection[str]) -> dict[str, Any]:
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
    """A key that the recipe lacks, and that nothing refers to. Training itself also refuses one that has no effect."""
    with suppress(yaml.YAMLError, TypeError, ValueError):  # Training names what is wrong with such a file.
        recipe, *others = (dict(yaml.safe_load(Path(file).read_bytes())) for file in config_files(bundle, overlays))
        texts = list(texts_in([recipe, *others, settings]))
        known = {*recipe, *(steps_of(name)[0] for text in texts for name in REFERENCE.findall(text))}
        plain = [
            key
            for own in others
            for key, value in own.items()
            if not isinstance(value, dict | list) and not str(value).startswith("$")
        ]
        for key in (steps_of(str(key).lstrip("+"))[0] for key in (*settings, *plain)):
            if key not in (*known, "bundle_root", "imports", "initialize", "finalize"):
                nearest = difflib.get_close_matches(key, sorted(known), 1)
                hint = f"did you mean {nearest[0]}?" if nearest else "leave it out"
                raise UserError(f"this training of {bundle} has no use for the key '{key}'; {hint}")
