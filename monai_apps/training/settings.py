"""A run's settings: as MLflow parameters, and as a digest that tells one training from another."""

from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from monai_apps.cohort.labels import CLASSES
from monai_apps.digests import digest, file_digest
from monai_apps.inference.sharing import without_paths
from monai_apps.inference.stored import recipe_folder
from monai_apps.training.cohort import TrainingCohort
from monai_apps.training.tiles import CohortTiles

# Paths, for which the digests of the cohort and the donors stand, and what is only about this machine.
INCIDENTAL = {
    *("bundle_root", "dataset_dir", "manifest", "output_dir", "tumornet", "pretrained"),
    *("device", "amp", "cache_gb", "feature_cache", "run_name", "parent_run", "_meta_"),
}


def recipe(model: str, name: str = "train.yaml") -> dict[str, Any]:
    return ConfigParser.load_config_file(recipe_folder(model) / "configs" / name)


def is_setting(key: str, value: Any) -> bool:
    return key not in {*INCIDENTAL, "run", "network", "initial_network", "head_def"} and isinstance(
        value, str | int | float | None
    )


def weights_origin(pretrained: bool | str, cohort: TrainingCohort) -> str:
    if not isinstance(pretrained, str):
        return "imagenet" if pretrained else "scratch"
    return cohort.weights_donor.trained.model if cohort.weights_donor else "file"


def optimizer_name(parser: ConfigParser) -> str:
    # Building the network now refuses a wrong backbone or wrong weights before any tiling.
    parser.get_parsed_content("initial_network")
    optimizer = parser["optimizer"]
    return str(optimizer.get("_target_") if isinstance(optimizer, dict) else optimizer).rpartition(".")[2]


def parameters(parser: ConfigParser, cohort: TrainingCohort) -> dict[str, Any]:
    """The same names for every bundle, so that MLflow lines them up; None where a bundle has no such key."""
    recipes = [*map(recipe, CLASSES), recipe("braf", "foundation.yaml")]
    names = {key: None for one in recipes for key, value in one.items() if is_setting(key, value) and "#" not in key}
    own = {key: parser.get_parsed_content(key) for key, value in parser.get().items() if is_setting(key, value)}
    origin = weights_origin(parser.get_parsed_content("pretrained"), cohort)
    return (
        names
        | own
        | {
            "pretrained": "frozen" if "encoder" in parser.get() else origin,
            "backbone": without_paths(own["backbone"], "backbone"),
            "optimizer": optimizer_name(parser),
            "tumornet": cohort.tumornet and cohort.tumornet.trained.identity,
            "cohort_digest": cohort.digest,
        }
    )


def settings_digest(config: dict[str, Any], pretrained: bool | str, tiles: CohortTiles) -> str:
    cohort = tiles.cohort
    is_file = isinstance(pretrained, str) and Path(pretrained).is_file()
    return digest(
        {key: value for key, value in config.items() if key not in INCIDENTAL},
        file_digest(Path(str(pretrained))) if is_file else weights_origin(pretrained, cohort),
        [donor.trained.identity for donor in cohort.donors],
        cohort.digest,
        tiles.features and tiles.features.weights_digest,
    )
