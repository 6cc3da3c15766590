"""`melapath demo`: the whole path, from a cohort to calls, with the commands that a user would type."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_apps.base.progress import say
from monai_apps.bundle.config import recipe
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.manifest import SlideEntry, read_manifest
from monai_apps.demo.cohort import generate_cohort
from monai_apps.demo.large import write_large_slide
from monai_apps.output.ownership import claim
from monai_apps.pipeline.batch import exit_status, predict
from monai_apps.training.launch import train

# The tiles are the papers' size on the glass; fewer pixels for each is what makes the demo quick.
SETTINGS: dict[str, dict[str, Any]] = {
    "tumornet": {"tile_px": 64},
    "bap1": {"tile_px": 96, "tiles_per_epoch": 256, "folds": 3},
    "braf": {"tile_px": 64},
}
LARGE = "synthetic-large.svs"


def run_demo(out: Path) -> int:
    manifest = out / "cohort" / "cohort.csv"
    if not manifest.is_file():
        say(f"Drawing a synthetic cohort in {manifest.parent}")
        with claim(manifest.parent, ["cohort.csv", "slides/synthetic-*", "outlines/synthetic-*"]):
            generate_cohort(manifest.parent)
    for model, settings in SETTINGS.items():
        settings = {"run_name": f"demo-{model}", **settings}
        if "tumornet" in recipe(model):
            settings["tumornet"] = str(out / "tumornet")
        words = [
            "melapath",
            "train",
            model,
            "--manifest",
            str(manifest),
            "--out",
            str(out / model),
            "--overlay",
            "quick",
        ]
        words += [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
        say(f"\n$ {shlex.join(words)}")
        train(model, ["quick"], settings | {"manifest": manifest, "output_dir": out / model})
    slides = [replace(entry, annotation=None) for entry in read_manifest(manifest) if entry.split == "test"]
    if not (large := manifest.parent / LARGE).is_file():
        with claim(manifest.parent, [LARGE]):
            write_large_slide(large)
    say(f"\nPredicting one slide of ordinary size and {len(slides)} small test slides, without their outlines")
    slides.insert(0, SlideEntry(slide=large, slide_id=large.stem, patient="P-large"))
    table = predict(slides, [load_model(out / model) for model in SETTINGS], out / "predictions")
    say(f"To see the slides, run: melapath view {shlex.quote(str(out / 'predictions'))}. `melapath ui` shows the runs.")
    return exit_status(table)
