"""A run's settings: as MLflow parameters, and as a digest that tells one training from another."""

from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from monai_apps.cohort.labels import CLASSES
from monai_apps.files import digest, file_digest
from monai_apps.inference.stored import recipe_folder
from monai_apps.training.cohort import TrainingCohort

# Paths, for which the digests of the cohort and the donors stand, and what is only about this machine.
INCIDENTAL = {
    *("bundle_root", "dataset_dir", "manifest", "output_dir", "tumornet", "pretrained"),
    *("device", "amp", "cache_gb", "run_name", "parent_run", "_meta_"),
}


def recipe(model: str, name: str = "train.yaml") -> dict[str, Any]:
    return ConfigParser.load_config_file(recipe_folder(model) / "configs" / name)


def is_setting(key: str, value: Any) -> bool:
    return key not in {*INCIDENTAL, "run", "network"} and isinstance(value, str | int | float | None)


def weights_origin(pretrained: bool | str, cohort: TrainingCohort) -> str:
    if not isinstance(pretrained, str):
        return "imagenet" if pretrained else "scratch"
    return "file" if Path(pretrained).is_file() else cohort.donors[-1].trained.model


def parameters(parser: ConfigParser, cohort: TrainingCohort) -> dict[str, Any]:
    """The same names for every bundle, so that MLflow lines them up; None where a bundle has no such key."""
    names = {key: None for model in CLASSES for key, value in recipe(model).items() if is_setting(key, value)}
    own = {key: parser.get_parsed_content(key) for key, value in parser.get().items() if is_setting(key, value)}
    return (
        names
        | own
        | {
            "pretrained": weights_origin(parser.get_parsed_content("pretrained"), cohort),
            "optimizer": type(parser.get_parsed_content("optimizer")).__name__,
            "tumornet": cohort.tumornet and cohort.tumornet.trained.identity,
            "cohort_digest": cohort.digest,
        }
    )


def settings_digest(config: dict[str, Any], pretrained: bool | str, cohort: TrainingCohort) -> str:
    is_file = isinstance(pretrained, str) and Path(pretrained).is_file()
    return digest(
        {key: value for key, value in config.items() if key not in INCIDENTAL},
        file_digest(Path(str(pretrained))) if is_file else weights_origin(pretrained, cohort),
        [donor.trained.identity for donor in cohort.donors],
        cohort.digest,
    )
