"""`melapath demo`: the whole path, from a cohort to calls, with the commands that a user would type."""

import shlex
from dataclasses import replace
from pathlib import Path

from monai_apps.base.progress import say, track
from monai_apps.bundle.config import read_recipe
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.manifest import read_manifest
from monai_apps.demo.cohort import generate_cohort
from monai_apps.demo.large_slide import write_large_slide
from monai_apps.output.ownership import claim
from monai_apps.pipeline.batch import exit_status, predict
from monai_apps.training.launch import train

# The tiles are the papers' size on the glass; fewer pixels for each is what makes the demo quick.
MODEL_SETTINGS = {
    "tumornet": {"tile_px": 64},
    "bap1": {"tile_px": 96, "tiles_per_epoch": 256, "folds": 3},
    "braf": {"tile_px": 64},
}
LARGE_SLIDE = "synthetic-large.svs"


def run_demo(out: Path) -> int:
    """Draw a cohort unless it is there already, train each model on it, and predict. Return the exit status."""
    manifest = out / "cohort" / "cohort.csv"
    if not manifest.is_file():
        say(f"Drawing a synthetic cohort in {manifest.parent}")
        with claim(manifest.parent, ["cohort.csv", "slides/synthetic-*", "outlines/synthetic-*"]):
            generate_cohort(manifest.parent)
    for model in track(MODEL_SETTINGS, len(MODEL_SETTINGS), "The demo's models"):
        train_model(model, manifest, out)
    return predict_test_slides(manifest, out)


def train_model(model: str, manifest: Path, out: Path) -> None:
    """Print the command that trains one model, and do what it does."""
    settings: dict[str, object] = {"run_name": f"demo-{model}", **MODEL_SETTINGS[model]}
    if "tumornet" in read_recipe(model):
        settings["tumornet"] = str(out / "tumornet")
    command = ["melapath", "train", model, "--manifest", str(manifest), "--out", str(out / model), "--overlay", "quick"]
    for key, value in settings.items():
        command += ["--set", f"{key}={value}"]
    say(f"\n$ {shlex.join(command)}")
    train(model, ["quick"], settings | {"manifest": manifest, "output_dir": out / model})


def predict_test_slides(manifest: Path, out: Path) -> int:
    """Predict a slide of ordinary size and the cohort's test slides with every model, and return the exit status."""
    test_slides = [replace(entry, annotation=None) for entry in read_manifest(manifest) if entry.split == "test"]
    large_file = manifest.parent / LARGE_SLIDE
    if not large_file.is_file():
        with claim(manifest.parent, [LARGE_SLIDE]):
            write_large_slide(large_file)
    large_slide = SlideEntry(slide=large_file, slide_id=large_file.stem, patient="P-large")

    say(f"\nPredicting one slide of ordinary size and {len(test_slides)} small test slides, without their outlines")
    models = [load_model(out / model) for model in MODEL_SETTINGS]
    predictions = out / "predictions"
    table = predict([large_slide, *test_slides], models, predictions)
    say(f"To see the slides, run: melapath view {shlex.quote(str(predictions))}. `melapath ui` shows the runs.")
    return exit_status(table)
