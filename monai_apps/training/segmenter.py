"""The driver of the `nuclei` bundle's train.yaml: read the labels, fit, write the trained bundle, and test it."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from monai_apps.base.digests import digest
from monai_apps.base.errors import UserError
from monai_apps.base.progress import doing, never_silent, say
from monai_apps.base.version import code_version
from monai_apps.bundle import trained as stored
from monai_apps.bundle.config import NUCLEI, as_yaml, is_incidental, recipe_file, trained_config
from monai_apps.bundle.handover import Request, output_folder
from monai_apps.bundle.loading import Parts, load_segmenter
from monai_apps.bundle.saving import with_checksums, write_configs
from monai_apps.bundle.sharing import shareable_files
from monai_apps.cohort.seen import SCANS_FILE, SPLITS_FILE, Seen, scans_of
from monai_apps.nuclei.matching import match, pooled
from monai_apps.nuclei.objects import Window
from monai_apps.nuclei.slide import TILING
from monai_apps.nuclei.training_pictures import LabelledPictures
from monai_apps.output.files import copy_file, write_csv, write_text
from monai_apps.output.ownership import claim
from monai_apps.reports.templating import render
from monai_apps.runtime import ranks
from monai_apps.runtime.devices import usable
from monai_apps.tracking.runs import RESULTS_ARTIFACT, Run
from monai_apps.training.folder import BUNDLE_FILES, Progress, checkpoint_file, close_progress, kept_file, open_progress
from monai_apps.training.record import record_curves
from monai_apps.training.settings import Settings, used_by

LICENCE = "docs/LICENCE.md"


def start_segmenter() -> None:
    settings = Settings.of(Request.of_monai("train.yaml"))
    if ranks.launched() > 1:
        raise UserError("the segmenter is small, and trains in one process; start it without torchrun")
    parts = Parts(settings.config)
    usable(parts["device"])
    root, pictures = output_folder(parts, "manifest"), parts["pictures"]
    shaping = {key: value for key, value in used_by(settings.config).items() if not is_incidental(key)}
    with never_silent(), claim(root, inputs=pictures.inputs) as output:
        if (progress := open_progress(output, digest(shaping, pictures.digest))) is None:
            return say(f"{root} already holds this training, finished")
        output.reserve(BUNDLE_FILES)
        name = parts["run_name"] or root.resolve().name
        parameters = {
            key: parts[key]
            for key, value in shaping.items()
            if isinstance(value, int | float) and key in settings.config
        }
        parameters |= {"pretrained": bool(pictures.donor), "cohort_digest": pictures.digest}
        with Run.start(name, parts["parent_run"], resume=progress.mlflow_run) as run:
            run.log(params=parameters | {"model": NUCLEI}, tags={"model": NUCLEI})
            progress.mlflow_run = run.id
            progress.save(root)
            write_csv(root / SPLITS_FILE, pictures.splits)
            torch.manual_seed(parts["seed"])
            stage = parts["stages#0"]
            with doing("Training and validating"):
                curves, best = stage.run(
                    checkpoint_file(root, stage.name, None), kept_file(root, "model", None), run, None
                )
            progress.fitted["None"] = {"curves": curves, "best": best}
            write_bundle(root, settings, pictures, progress)
            record_curves(root, progress, run)
            record(root, pictures, parameters, parts["title"], run)
            close_progress(root)


def write_bundle(root: Path, settings: Settings, pictures: LabelledPictures, progress: Progress) -> None:
    config, donor = settings.config, pictures.donor
    carried = {name: config[name] for name in ("network_def", "preprocessing", "inferer")}
    write_configs(root, NUCLEI, trained_config(NUCLEI, config, carried, 0))
    write_text(root / stored.TRAINING_CONFIG, as_yaml(config))
    copy_file(kept_file(root, "model", None), root / "models/model.pt")
    for file in settings.scripts.rglob("*.py"):
        copy_file(file, root / "scripts" / file.relative_to(settings.scripts))
    if donor and (donor / LICENCE).is_file():  # What is made from those weights is bound by it too.
        copy_file(donor / LICENCE, root / LICENCE)
    scans = Seen.by([donor] if donor else []).scans | scans_of(pictures.entries)
    write_text(root / SCANS_FILE, json.dumps(scans, sort_keys=True))
    trained = stored.Trained(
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
    write_text(
        root / stored.METADATA,
        json.dumps(metadata | {"melapath": asdict(with_checksums(root, trained))}, indent=2) + "\n",
    )


def record(root: Path, pictures: LabelledPictures, parameters: dict[str, Any], title: str, run: Run) -> None:
    """The trained bundle's own steps score the held-out pictures."""
    segmenter, rows = load_segmenter(root), []
    for picture in (one for one in pictures.pictures if one.entry.split != "train"):
        found = segmenter.finder(Window.of(picture.pixels, whole_only=False))().labels["nuclei"]
        about = {key: getattr(picture.entry, key) for key in ("slide_id", "patient", "split")}
        rows.append(about | match(picture.labels, found))
    write_csv(root / "eval/pictures.csv", table := pd.DataFrame(rows))
    figures = pd.DataFrame({"split": split} | pooled(own) for split, own in table.groupby("split"))
    write_csv(root / "eval/metrics.csv", figures)
    results = json.loads(figures.to_json(orient="records"))
    patients = pictures.splits.groupby("split").patient.nunique().to_dict()
    summary = {"name": title, "patients": patients, "results": results}
    trained = stored.read_trained(root)
    about = {"trained": trained, "parameters": parameters, "licence": (root / LICENCE).is_file()}
    write_text(root / "docs/README.md", render("nuclei_card.md", **summary, **about))
    write_text(root / stored.SUMMARY, json.dumps(summary, indent=2) + "\n")
    run.log(
        metrics={f"{row['split']}_object_{key}": row[key] for row in results for key in ("f1", "precision", "recall")}
    )
    run.upload(root / "eval/metrics.csv", RESULTS_ARTIFACT)
    for name, content in shareable_files(root):
        run.send(partial(run.put_in_bundle, name, content))
    for row in results:
        say(f"{row['split']}: object F1 {row['f1']:.3f}, on {row['nuclei']} nuclei of {row['patients']} patients")
    say(f"Trained bundle: {root}. Give it to melapath nuclei as --segmenter")
