"""The steps that `train.yaml` lists under `training`. The components that they run stand in the config."""

import gc
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from monai.bundle import ConfigParser

from monai_apps.cohort.seen import FITTED_SPLITS, SPLITS_FILE
from monai_apps.errors import SlideError, UserError
from monai_apps.files import write_csv
from monai_apps.inference import ranks
from monai_apps.inference.stored import caution_of, read_trained, weights_name
from monai_apps.inference.workflow import running_config
from monai_apps.ownership import claim, discard
from monai_apps.progress import say
from monai_apps.reports.evaluation import Evaluation, flat_metrics
from monai_apps.reports.plots import plot_learning_curves
from monai_apps.tracking.runs import RESULTS_ARTIFACT, Run
from monai_apps.training import export, guards, settings
from monai_apps.training.folder import BUNDLE_FILES, CHECKPOINTS, Progress, close_progress, open_progress
from monai_apps.training.held_out import evaluate_held_out, load_stored
from monai_apps.training.record import record_bundle
from monai_apps.training.tiles import CohortTiles


def step(method: Callable[..., None]) -> Callable[..., None]:
    """MONAI skips `finalize` after an error, so each step closes the run and frees the folder itself."""

    @wraps(method)
    def guarded(job: "TrainingJob", *arguments: Any) -> None:
        if job.finished:
            return
        try:
            method(job, *arguments)
        except BaseException as error:
            job.close("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
            raise

    return guarded


class TrainingJob:
    progress: Progress
    evaluation: Evaluation | None

    def __init__(
        self, tiles: CohortTiles, output_dir: str, run_name: str | None = None, parent_run: str | None = None
    ) -> None:
        self.tiles = tiles
        self.cohort = tiles.cohort
        self.root = Path(output_dir)
        self.run_name = run_name or self.root.resolve().name
        self.parent_run = parent_run
        self.run: Run | None = None
        self.fold_runs: dict[int | None, Run] = {}
        self.claims = ExitStack()
        self.finished = False

    def parser(self, fold: int | None) -> ConfigParser:
        """The config anew for one fold: its own networks and engines, on the cohort and cache that all share."""
        shared = {"job": self, "tiles": self.tiles, "cohort": self.cohort, "cache": self.tiles.cache}
        if self.tiles.features:
            shared |= {"network_def": self.tiles.features.encoder.networks[0]}
        return ConfigParser(running_config() | shared | ({} if fold is None else {"fold": fold}))

    def weights_file(self, network: str, fold: int | None = None) -> Path:
        return self.root / weights_name(network, fold)

    def checkpoint_file(self, stage: str, fold: int | None = None) -> Path:
        return self.root / CHECKPOINTS / f"{stage}-{fold}.pt"

    def run_of(self, fold: int | None = None) -> Run | None:
        if self.run and fold is not None and fold not in self.fold_runs:
            self.fold_runs[fold] = self.run.nested(f"fold{fold}")
            self.fold_runs[fold].log(params=self.parameters | {"fold": fold})
        return self.fold_runs.get(fold, self.run)

    @step
    def begin(self) -> None:
        """Everything that can be refused quickly, and then the tiling."""
        if ranks.launched() != ranks.count():
            raise UserError("torchrun needs the overlay multi_gpu.yaml; add it to --config_file")
        parser = self.parser(None)
        pretrained = parser.get_parsed_content("pretrained")
        inputs = [*self.cohort.inputs, *([Path(pretrained)] if Path(str(pretrained)).is_file() else [])]
        output = self.claims.enter_context(claim(self.root, inputs=inputs, lock=ranks.is_writer()))
        progress = open_progress(output, settings.settings_digest(running_config(), pretrained, self.tiles))
        if progress is not None:
            output.reserve(BUNDLE_FILES)
        ranks.wait_for_all()
        if progress is None:
            say(f"{self.root} already holds this training, finished")
            self.close()
            return
        self.progress = progress
        self.parameters = settings.parameters(parser, self.cohort)
        if ranks.is_writer():
            self.run = Run.start(self.run_name, self.parent_run, resume=progress.mlflow_run)
            self.run.log(params=self.parameters, tags={"model": self.cohort.model})
            progress.mlflow_run = self.run.id
            progress.save(self.root)
        self.splits = self.cohort.splits_table(self.tiles.left_out)
        if self.run:
            self.run.log(tags={"training_data": "synthetic" if self.tiles.synthetic else "user's cohort"})
            write_csv(self.root / SPLITS_FILE, self.splits)
            say(describe_splits(self.splits))

    @step
    def fit(self, *stages: str) -> None:
        """Run each stage's `trainer`, for each fold. A stage is a section with `network`, `best` and `curves`."""
        folds: list[int | None] = [*self.cohort.folds] or [None]
        for fold in folds:
            if str(fold) in self.progress.fitted:
                continue
            parser, curves, best = self.parser(fold), [], {}
            for stage in stages:
                # The network first: MONAI builds the other components in no fixed order, and some draw numbers.
                torch.manual_seed(parser.get_parsed_content("seed") + (fold or 0))
                parser.get_parsed_content(f"{stage}#network")
                parser.get_parsed_content(f"{stage}#trainer").run()
                curves += parser.get_parsed_content(f"{stage}#curves").rows
                best[stage] = parser.get_parsed_content(f"{stage}#best").metrics
            self.progress.fitted[str(fold)] = {"curves": curves, "best": best}
            if ranks.is_writer():
                self.progress.save(self.root)
                discard([self.checkpoint_file(stage, fold) for stage in stages])
            del parser
            gc.collect()  # Engines and their handlers refer to each other, and hold the fold's networks.

    @step
    def save_bundle(self, stain_augmentation: float, error_rate: float | None = None) -> None:
        """Fit what the model needs to decline a slide. A biomarker's conformal rule errs at `error_rate`."""
        if ranks.is_writer():
            export.write_files(self.root, running_config(), self.tiles)
            guards.fit_familiarity(self.root, self.tiles, stain_augmentation)
        ranks.wait_for_all()
        trained = export.describe(self.tiles, self.progress)
        if error_rate is not None:
            model = load_stored(self.root, self.tiles, trained)
            calibration = guards.calibrate(model, self.tiles, error_rate)
            trained = replace(trained, calibration=calibration, threshold=calibration.threshold)
        if ranks.is_writer():
            export.write_metadata(self.root, trained)
        ranks.wait_for_all()

    @step
    def evaluate(self) -> None:
        model = load_stored(self.root, self.tiles, read_trained(self.root))
        self.evaluation = evaluate_held_out(self.root, model, self.tiles)

    @step
    def publish_results(self) -> None:
        """The learning curves, the model card, and the run's record in MLflow."""
        if self.run is None or self.evaluation is None:
            self.close()
            return
        trained, out = read_trained(self.root), self.root / "eval"
        curves = pd.DataFrame([row for fitted in self.progress.fitted.values() for row in fitted["curves"]])
        write_csv(out / "curves.csv", curves.astype({"fold": "Int64"}))
        plot_learning_curves(out / "learning_curves.png", curves, trained.model, trained.note)
        record_bundle(self.root, self.run, self.parameters, self.splits, self.evaluation)
        for fold in self.cohort.folds:
            (self.run_of(fold) or self.run).log(metrics=flat_metrics(self.evaluation.metrics, f"fold{fold}"))
        for name in ("curves.csv", "learning_curves.png"):
            self.run.upload(out / name, RESULTS_ARTIFACT)
        close_progress(self.root)
        self.close()
        guarantee = [f"Calls: {trained.calibration.guarantee}"] if trained.calibration else []
        cautions = [f"Caution: {caution}"] if (caution := caution_of(self.root, trained)) else []
        say(
            "\n".join(
                [self.evaluation.summary(apart=FITTED_SPLITS), *guarantee, *cautions, f"Trained bundle: {self.root}"]
            )
        )
        if self.evaluation.metrics.failed.any():
            say(f"error: held-out slides failed; the reasons are in {out / 'predictions.csv'}")
            sys.exit(SlideError.exit_status)

    def close(self, status: str = "FINISHED") -> None:
        for run in filter(None, [self.run, *self.fold_runs.values()]):
            run.end(status)
        self.run, self.fold_runs, self.finished = None, {}, True
        self.claims.close()


def describe_splits(splits: pd.DataFrame) -> str:
    used = splits[splits.left_out == ""]
    parts = [f"{name} {own.patient.nunique()} ({len(own)} slides)" for name, own in used.groupby("split")]
    reasons = Counter(splits.left_out[(splits.left_out != "") & (splits.slide_id != "")])
    return "\n".join([f"Patients: {', '.join(parts)}", *(f"{n} slides left out: {why}" for why, n in reasons.items())])
