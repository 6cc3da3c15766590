"""The driver of the `nuclei` bundle's train.yaml: read the labels, fit, write the trained bundle, and test it."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from monai_apps.base.digests import digest
from monai_apps.base.errors import UserError
from monai_apps.base.progress import never_silent, say
from monai_apps.base.version import code_version
from monai_apps.bundle.config import NUCLEI, as_yaml, is_incidental, recipe_file, trained_config
from monai_apps.bundle.handover import Request, output_folder
from monai_apps.bundle.loading import Parts, load_segmenter
from monai_apps.bundle.saving import with_checksums, write_configs, write_json
from monai_apps.bundle.sharing import shareable_files
from monai_apps.bundle.trained import LICENCE, METADATA, SUMMARY, TRAINING_CONFIG, Trained, read_trained
from monai_apps.cohort.seen import SCANS_FILE, SPLITS_FILE, Seen, scans_of
from monai_apps.nuclei.matching import count_matches, detection_metrics
from monai_apps.nuclei.measurement import TILING
from monai_apps.nuclei.segmenter import Window
from monai_apps.nuclei.training_cohort import LabelledPictures
from monai_apps.output.files import copy_file, write_csv, write_text
from monai_apps.output.ownership import claim
from monai_apps.reports.templating import render
from monai_apps.runtime import ranks
from monai_apps.runtime.devices import usable_device
from monai_apps.tracking.runs import RESULTS_ARTIFACT, Run
from monai_apps.training import release_0_2
from monai_apps.training.folder import BUNDLE_FILES, Progress, checkpoint_file, close_progress, kept_file, open_progress
from monai_apps.training.publish import copy_scripts
from monai_apps.training.record import record_curves
from monai_apps.training.settings import Settings
from monai_apps.training.used_keys import used_by

METRICS = "eval/metrics.csv"
CARRIED_IDS = ("network_def", "preprocessing", "inferer")
"""These travel from train.yaml into the trained bundle's inference.yaml."""


def start_segmenter(settings: Settings | None = None) -> None:
    """Train a segmenter. Without `settings`, they are those of the MONAI workflow that runs this."""
    settings = settings or Settings.from_request(Request.from_running_workflow("train.yaml"))
    if ranks.launched_count() > 1:
        raise UserError("the segmenter is small, and trains in one process", "start it without torchrun")
    parts = Parts(settings.config)
    usable_device(parts["device"])
    root = output_folder(parts, "manifest")
    pictures = parts["pictures"]

    with never_silent(), claim(root, inputs=pictures.inputs) as output:
        progress = open_progress(
            output,
            settings_digest=digest(settings.config_digest(), pictures.digest),
            digest_in_0_2=release_0_2.segmenter_digest(settings.config, settings.recipe_root, root, pictures.digest),
        )
        if progress is None:
            say(f"{root} already holds this training, finished")
            return
        output.reserve(BUNDLE_FILES)
        parameters = segmenter_parameters(settings, parts)
        run_name = parts["run_name"] or root.resolve().name
        with Run.start(run_name, parts["parent_run"], resume=progress.mlflow_run) as run:
            run.log(params=parameters | {"model": NUCLEI}, tags={"model": NUCLEI})
            progress.mlflow_run = run.id
            progress.save(root)
            write_csv(root / SPLITS_FILE, pictures.splits)
            fit_segmenter(root, parts, progress, run)
            write_bundle(root, settings, pictures, progress)
            record_curves(root, progress, run)
            results = evaluate_held_out(root, pictures)
            write_card(root, parts["title"], pictures, parameters, results)
            record_results(root, results, run)
            close_progress(root)


def segmenter_parameters(settings: Settings, parts: Parts) -> dict[str, Any]:
    """Return the numbers that shaped the training, for MLflow and the model card."""
    used = used_by(settings.config)
    parameters = {}
    for key in settings.config:
        if isinstance(used.get(key), int | float) and not is_incidental(key):
            parameters[key] = parts[key]
    pictures = parts["pictures"]
    return parameters | {"pretrained": bool(pictures.pretrained_bundle), "cohort_digest": pictures.digest}


def fit_segmenter(root: Path, parts: Parts, progress: Progress, run: Run) -> None:
    """Run the recipe's one stage, which leaves its best weights in a file."""
    torch.manual_seed(parts["seed"])
    stage = parts["stages#0"]
    checkpoint = checkpoint_file(root, stage.name, fold=None)
    curves, best = stage.run(checkpoint, kept_file(root, "model", fold=None), run, fold=None)
    progress.fitted["None"] = {"curves": curves, "best": best}


def write_bundle(root: Path, settings: Settings, pictures: LabelledPictures, progress: Progress) -> None:
    """Write the configs, the weights, and last the metadata, which makes the folder a trained bundle."""
    config = settings.config
    carried = {name: config[name] for name in CARRIED_IDS}
    write_configs(root, NUCLEI, trained_config(NUCLEI, config, carried, folds=0))
    write_text(root / TRAINING_CONFIG, as_yaml(config))
    copy_file(kept_file(root, "model", fold=None), root / "models/model.pt")
    copy_scripts(settings.scripts, root / "scripts")

    pretrained_from = [pictures.pretrained_bundle] if pictures.pretrained_bundle else []
    for source in pretrained_from:
        if (source / LICENCE).is_file():  # What is made from those weights is bound by it too.
            copy_file(source / LICENCE, root / LICENCE)
    scans = Seen.read(pretrained_from).scans | scans_of(pictures.entries)
    write_text(root / SCANS_FILE, json.dumps(scans, sort_keys=True))

    trained = Trained(
        recipe=NUCLEI,
        model=NUCLEI,
        classes=["background", "inside", "edge"],
        tile_um=TILING.tile_um,
        tile_px=TILING.tile_px,
        threshold=None,
        folds=[],
        has_tumornet=False,
        synthetic=False,
        settings_digest=progress.settings_digest,
        code_version=code_version(),
        mlflow_run=progress.mlflow_run,
    )
    metadata = json.loads(recipe_file(NUCLEI, "metadata.json").read_bytes())
    write_json(root / METADATA, metadata | {"melapath": with_checksums(root, trained).to_stored()})


def evaluate_held_out(root: Path, pictures: LabelledPictures) -> list[dict[str, Any]]:
    """Score the held-out pictures by the trained bundle's own steps. Write the tables, and return each split's row."""
    segmenter = load_segmenter(root)
    rows = []
    for picture in pictures.pictures:
        entry = picture.entry
        if entry.split == "train":
            continue
        find_nuclei = segmenter.finder(Window.from_pixels(picture.pixels, whole_only=False))
        found = find_nuclei().labels["nuclei"]
        row = {"slide_id": entry.slide_id, "patient": entry.patient, "split": entry.split}
        rows.append(row | count_matches(picture.labels, found))
    by_picture = pd.DataFrame(rows)
    write_csv(root / "eval/pictures.csv", by_picture)
    by_split = pd.DataFrame({"split": split} | detection_metrics(group) for split, group in by_picture.groupby("split"))
    write_csv(root / METRICS, by_split)
    return json.loads(by_split.to_json(orient="records"))


def write_card(
    root: Path, title: str, pictures: LabelledPictures, parameters: dict[str, Any], results: list[dict[str, Any]]
) -> None:
    """Write the model card, and then the summary, which marks the training as finished."""
    patients = pictures.splits.groupby("split").patient.nunique().to_dict()
    summary = {"name": title, "patients": patients, "results": results}
    has_licence = (root / LICENCE).is_file()
    card = render("nuclei_card.md", **summary, trained=read_trained(root), parameters=parameters, licence=has_licence)
    write_text(root / "docs/README.md", card)
    write_json(root / SUMMARY, summary)


def record_results(root: Path, results: list[dict[str, Any]], run: Run) -> None:
    """Send the figures and the bundle to MLflow, and print the figures."""
    metrics = {}
    for row in results:
        for name in ("f1", "precision", "recall"):
            metrics[f"{row['split']}_object_{name}"] = row[name]
    run.log(metrics=metrics)
    run.upload(root / METRICS, RESULTS_ARTIFACT)
    for name, content in shareable_files(root):
        run.send(partial(run.put_in_bundle, name, content))
    for row in results:
        say(f"{row['split']}: object F1 {row['f1']:.3f}, on {row['nuclei']} nuclei of {row['patients']} patients")
    say(f"Trained bundle: {root}. Give it to melapath nuclei as --segmenter")
