"""A bundle's config as data: what its keys mean, and which of them a component depends on. This needs no MONAI."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

Config = dict[str, Any]
PATH, NAME, MACHINE, TEXT, COUNT = "path", "name", "machine", "text", "count"
KINDS = {
    **dict.fromkeys(["manifest", "dataset_dir", "output_dir", "bundle_root", "feature_cache"], PATH),
    **dict.fromkeys(["tumornet", "pretrained", "study_splits"], PATH),
    **dict.fromkeys(["run_name", "parent_run"], NAME),
    **dict.fromkeys(["device", "amp", "cache_gb"], MACHINE),
    **dict.fromkeys(["backbone", "title", "target", "classes", "tumor_label"], TEXT),
    **dict.fromkeys(["max_steps", "tiles_per_epoch", "val_tiles_per_slide", "patience", "folds"], COUNT),
}
"""The keys whose default does not say what they are. Any other key needs no entry but its line in the config."""
FROZEN = (".FrozenEncoder", ".NoEncoder")
NUCLEI = "nuclei"
"""The recipe of a segmenter."""
TRAINED_MARK = "# --- As trained."
REFERENCE = re.compile(r"@(\w+(?:(?:#|::)\w+)*)")


def is_text(key: str) -> bool:
    return KINDS.get(key) in (PATH, NAME, TEXT)


def is_incidental(key: str) -> bool:
    """Whether it leaves the result as it is. For a path, the digest of what lies there counts."""
    return KINDS.get(key) in (PATH, NAME, MACHINE)


def shipped(folder: str) -> Path:
    """`bundles`, `models` or `mlflow`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder


def recipe_file(bundle: str, name: str) -> Path:
    return shipped("bundles") / bundle / "configs" / name


def recipe(bundle: str, name: str = "train.yaml") -> Config:
    """A config of an untrained bundle."""
    return yaml.safe_load(recipe_file(bundle, name).read_bytes())


class Dumper(yaml.SafeDumper):
    """Writes what a Python caller put into the config, such as a Path or a device, as text."""


Dumper.add_multi_representer(object, lambda dumper, value: dumper.represent_str(str(value)))


def as_yaml(config: Config) -> str:
    return yaml.dump(mapped(config, lambda leaf: leaf), Dumper=Dumper, sort_keys=False, allow_unicode=True, width=120)


def mapped(config: Any, change: Any) -> Any:
    """A copy, with `change` applied to each value that is no list or dictionary."""
    if isinstance(config, dict):
        return {key: mapped(value, change) for key, value in config.items()}
    return [mapped(value, change) for value in config] if isinstance(config, list | tuple) else change(config)


def texts_in(config: Any) -> Iterator[str]:
    if isinstance(config, dict | list):
        for value in config.values() if isinstance(config, dict) else config:
            yield from texts_in(value)
    elif isinstance(config, str):
        yield config


def steps_of(name: str) -> list[str]:
    return re.split("#|::", name)


def needed_by(config: Config, roots: Iterable[str], given: Collection[str] = ()) -> Config:
    """The ids `roots` and all that they refer to, short of those that are `given`. Nested ids are joined by _."""
    found: Config = {}

    def flat(value: Any) -> Any:
        if not isinstance(value, str) or not value.startswith(("@", "$")):
            return value
        return REFERENCE.sub(lambda reference: "@" + visit(reference[1]), value)

    def visit(name: str) -> str:
        if (key := "_".join(steps_of(name))) not in found and key not in given and steps_of(name)[0] in config:
            value: Any = config
            for step in steps_of(name):
                value = value.get(step) if isinstance(value, dict) else value[int(step)]
            found[key] = None  # MONAI refuses a circle; it must not hang this.
            found[key] = mapped(value, flat)
        return key

    imports = [key for key, own in config.items() if any(re.match(r"\$(import|from) ", text) for text in texts_in(own))]
    for root in (*imports, *roots):
        visit(root)
    return {key: found[key] for key in (*config, *found) if key in found}


def trained_config(bundle: str, source: Config, parts: Config, folds: int) -> Config:
    """The recipe's inference.yaml, with `parts` for the ids of its last section and what they need of `source`."""
    fixed = yaml.safe_load(recipe_file(bundle, "inference.yaml").read_text(encoding="utf-8").partition(TRAINED_MARK)[0])
    trained = needed_by(source | parts, parts, given=fixed)
    shared = str(trained["network_def"].get("_target_")).endswith(FROZEN)  # Folds differ in their heads alone.
    for name in ("network_def", "head_def")[shared:]:
        if folds and trained.get(name):
            trained[name] = {"_target_": "monai_apps.networks.Folds", "count": folds, "member": trained[name]}
    return fixed | trained
