"""The third step of a training: write the model that is in memory as a bundle that runs on another machine."""

import json
from pathlib import Path

from monai_apps.base.progress import doing
from monai_apps.bundle.config import as_yaml
from monai_apps.bundle.loading import BundleInMemory
from monai_apps.bundle.saving import copy_bundle, with_checksums, write_configs, write_metadata
from monai_apps.bundle.trained import TRAINING_CONFIG, TUMORNET_FOLDER
from monai_apps.cohort.seen import SCANS_FILE
from monai_apps.networks.pretrained import save_tensors
from monai_apps.output.files import copy_file, write_text
from monai_apps.pipeline.model import SlideModel
from monai_apps.runtime import ranks
from monai_apps.training.prepare import Training


def publish(training: Training, model: SlideModel) -> None:
    """Write the trained bundle. The model takes on its checksums, and with them the version of the bundle."""
    root = training.root
    bundle = model.bundle
    assert isinstance(bundle, BundleInMemory)
    with doing("Writing the bundle"):
        if ranks.is_writer():
            write_files(training, bundle)
        ranks.wait_for_all()
        bundle.trained = with_checksums(root, bundle.trained)
        if ranks.is_writer():  # Last, since it is the metadata that makes the folder a trained bundle.
            write_metadata(root, bundle.trained, model, training.parameters["backbone"])
        ranks.wait_for_all()


def write_files(training: Training, bundle: BundleInMemory) -> None:
    """Write models/, scripts/ and configs/, all but the metadata."""
    root = training.root
    for name, weights in bundle.tensors.items():
        save_tensors(weights, root / f"models/{name}.pt")
    if bundle.tumornet_root:
        copy_bundle(bundle.tumornet_root, root / TUMORNET_FOLDER)
    write_text(root / SCANS_FILE, json.dumps(bundle.seen_scans, sort_keys=True))
    copy_scripts(training.settings.scripts, root / "scripts")
    write_text(root / TRAINING_CONFIG, as_yaml(training.settings.config))
    write_configs(root, bundle.trained.recipe, training.inference_config)


def copy_scripts(source: Path, destination: Path) -> None:
    """Copy the user's own steps, unless they lie in the trained bundle already."""
    if source.resolve() == destination.resolve():
        return
    for file in source.rglob("*.py"):
        copy_file(file, destination / file.relative_to(source))
