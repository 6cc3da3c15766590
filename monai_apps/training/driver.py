"""The driver of `train.yaml`: prepare, fit each fold, finalize, evaluate. It owns the lock, resuming and MLflow."""

import gc
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from monai_apps.base.errors import SlideError, UserError
from monai_apps.base.progress import doing, never_silent, say
from monai_apps.bundle.handover import Request, output_folder
from monai_apps.bundle.loading import Parts
from monai_apps.cohort.seen import FITTED_SPLITS, SPLITS_FILE
from monai_apps.output.files import write_csv
from monai_apps.output.ownership import claim, discard
from monai_apps.pipeline.model import SlideModel
from monai_apps.reports.cohort.evaluation import Evaluation, flat_metrics
from monai_apps.results.prediction import Prediction
from monai_apps.runtime import ranks
from monai_apps.runtime.devices import usable
from monai_apps.tracking.runs import Run
from monai_apps.training.finalize import finalize
from monai_apps.training.folder import BUNDLE_FILES, Progress, checkpoint_file, close_progress, kept_file, open_progress
from monai_apps.training.held_out import evaluate_held_out
from monai_apps.training.record import closing_words, record_bundle, record_curves
from monai_apps.training.settings import Settings
from monai_apps.training.tiles import CohortTiles


@dataclass(frozen=True)
class Fitted:
    """A bundle that is calibrated, and not yet evaluated."""

    model: SlideModel
    tiles: CohortTiles
    calibrating: dict[str, Prediction]
    parameters: dict[str, Any]
    splits: pd.DataFrame
    progress: Progress
    run: Run | None
    fold_runs: dict[int, Run | None]


def start() -> None:
    settings = Settings.of(Request.of_monai("train.yaml"))
    with never_silent(), ranks.together():
        figures = train(settings)
    if figures:
        report(output_folder(Parts(settings.config)), figures)


def train(settings: Settings, crossval: pd.DataFrame | None = None) -> Evaluation | None:
    """The figures, for the rank that writes, unless the training had finished before."""
    with fitted(settings) as done:
        if done is None:
            return None
        root, run = done.model.root, done.run
        figures = evaluate_held_out(done.model, done.tiles, done.calibrating, done.parameters, done.splits, crossval)
        if run and figures:
            record_curves(root, done.progress, run)
            for fold, own in done.fold_runs.items():
                (own or run).log(metrics=flat_metrics(figures.metrics.query("split != 'crossval'"), f"fold{fold}"))
            record_bundle(root, run, done.parameters, done.splits, figures)
            close_progress(root)
        return figures


@contextmanager
def fitted(settings: Settings) -> Iterator[Fitted | None]:
    """Prepare, fit and finalize. The folder stays claimed, and the run open, while the block lasts."""
    if ranks.launched() != ranks.count():
        raise UserError("torchrun needs the overlay multi_gpu.yaml; add it to --config_file")
    parts = Parts(settings.config)
    usable(parts["device"])
    root, tiles = output_folder(parts, "manifest"), parts["tiles"]
    with claim(root, inputs=tiles.cohort.inputs, lock=ranks.is_writer()) as output:
        if progress := open_progress(output, settings.digest(tiles)):
            output.reserve(BUNDLE_FILES)
        ranks.wait_for_all()
        if progress is None:
            say(f"{root} already holds this training, finished")
            yield None
            return
        # Before any tiling, these refuse a wrong backbone, wrong weights and a step that cannot travel.
        parts["initial_network"]
        config, parameters = settings.for_inference(parts), settings.parameters(parts)
        name = parts["run_name"] or root.resolve().name
        run = Run.start(name, parts["parent_run"], resume=progress.mlflow_run) if ranks.is_writer() else None
        with run or nullcontext():
            splits = prepare(root, tiles, parameters, progress, run)
            runs = {fold: run and run.nested(f"fold{fold}", parameters | {"fold": fold}) for fold in tiles.cohort.folds}
            for fold in tiles.cohort.fits:
                if str(fold) not in progress.fitted:
                    fit(settings.for_fold(parts, fold), config, root, progress, runs.get(fold, run))
                    if not tiles.imported:  # Engines and their handlers refer to each other, and hold a tile network.
                        gc.collect()
            with doing("Calibrating"):
                model, calibrating = finalize(root, settings, parts, config, progress)
            yield Fitted(model, tiles, calibrating, parameters, splits, progress, run, runs)


def prepare(root: Path, tiles: CohortTiles, parameters: dict, progress: Progress, run: Run | None) -> pd.DataFrame:
    """Lists every slide's tiles, and returns the table of splits."""
    if run:
        run.log(params=parameters, tags={"model": tiles.cohort.task.name})
        progress.mlflow_run = run.id
        progress.save(root)
    splits = tiles.cohort.splits_table(tiles.left_out)
    if run:
        run.log(tags={"training_data": "synthetic" if tiles.synthetic else "user's cohort"})
        write_csv(root / SPLITS_FILE, splits)
        say(describe_splits(splits))
    return splits


def fit(parts: Parts, config: dict, root: Path, progress: Progress, run: Run | None) -> None:
    """One fold's stages in turn. Each leaves its best weights in a file."""
    fold, curves, best, checkpoints = parts["fold"], [], {}, []
    for number in range(len(parts.parser["stages"])):
        torch.manual_seed(parts["seed"] + (fold or 0))
        stage = parts[f"stages#{number}"]
        stage.require_same_path(config, parts["tiles"])
        checkpoints.append(checkpoint_file(root, stage.name, fold))
        with doing("Training and validating"):
            rows, best[stage.weights] = stage.run(checkpoints[-1], kept_file(root, stage.weights, fold), run, fold)
        curves += rows
    progress.fitted[str(fold)] = {"curves": curves, "best": best}
    if ranks.is_writer():
        progress.save(root)
        discard(checkpoints)


def report(root: Path, figures: Evaluation) -> None:
    say(closing_words(root, figures, FITTED_SPLITS))
    if figures.metrics.failed.any():
        say(f"error: held-out slides failed; the reasons are in {root / 'eval/predictions.csv'}")
        sys.exit(SlideError.exit_status)


def describe_splits(splits: pd.DataFrame) -> str:
    used = splits[splits.left_out == ""]
    parts = [f"{name} {own.patient.nunique()} ({len(own)} slides)" for name, own in used.groupby("split")]
    reasons = Counter(splits.left_out[(splits.left_out != "") & (splits.slide_id != "")])
    return "\n".join([f"Patients: {', '.join(parts)}", *(f"{n} slides left out: {why}" for why, n in reasons.items())])
