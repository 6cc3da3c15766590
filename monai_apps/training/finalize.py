"""The end of fitting: the folds' weights become one model in memory, which is then calibrated.

The model is built from the config that the trained bundle will hold, by the code that opens a trained bundle. So it
gives the answers that the published bundle will give.
"""

from dataclasses import dataclass, replace

import torch

from monai_apps.base.parallel import map_ahead
from monai_apps.base.version import code_version
from monai_apps.bundle.config import Config
from monai_apps.bundle.loading import BundleInMemory, assemble, expanded
from monai_apps.bundle.trained import Trained
from monai_apps.networks.export import joined_weights
from monai_apps.networks.familiarity import Familiarities, Familiarity, FeatureFamiliarity, appearance_of
from monai_apps.networks.pretrained import Weights, read_weights
from monai_apps.pipeline.model import SlideModel
from monai_apps.runtime import ranks
from monai_apps.runtime.devices import usable
from monai_apps.stats.calibration import DECIMALS, HELD_OUT
from monai_apps.stats.class_calibration import Rule, plain_rule
from monai_apps.training.features import sampled
from monai_apps.training.folder import kept_file
from monai_apps.training.held_out import Answers, held_out_slides, labelled_scores, predict_all
from monai_apps.training.prepare import Training
from monai_apps.training.tiles import CohortTiles, SlideTiles
from monai_apps.transforms.stain import RandStain

# Familiarity is fitted on about this many tiles of each split, spread evenly over its slides within these bounds.
SAMPLED_TILES = 4000
MIN_TILES_PER_SLIDE = 2
MAX_TILES_PER_SLIDE = 32


@dataclass(frozen=True)
class Fitted:
    """A calibrated model whose weights are in memory."""

    model: SlideModel
    calibration_answers: Answers
    """For the slides that calibrated it, so that the evaluation need not score them again."""


def finalize(training: Training) -> Fitted:
    """Return the calibrated model of a training whose folds are all fitted."""
    cohort = training.tiles.cohort
    bundle = BundleInMemory(
        root=training.root,
        trained=uncalibrated_metadata(training),
        tensors=gather_tensors(training),
        seen_scans=cohort.seen_scans,
        tumornet_root=cohort.tumornet.root if cohort.tumornet else None,
    )
    model = build_model(training, bundle)
    if cohort.task.outlined:
        return Fitted(model, calibration_answers={})

    rule, answers = calibrate(training, model)
    trained = replace(bundle.trained, calibration=rule, threshold=getattr(rule, "threshold", None))
    model = build_model(training, replace(bundle, trained=trained), ready=reusable_steps(model))
    return Fitted(model, answers)


def uncalibrated_metadata(training: Training) -> Trained:
    """Return what training has found. A tumour map has its threshold already, and classes have a plain rule."""
    tiles = training.tiles
    task = tiles.cohort.task
    threshold = None
    calibration = None
    if task.outlined:
        val_threshold = training.progress.best_metrics["model"]["val_threshold"]
        threshold = max(round(val_threshold, DECIMALS), 10**-DECIMALS)  # A threshold must be above 0.
    else:
        calibration = plain_rule(len(task.classes))
    tile_source = tiles.tiling or tiles.imported
    assert tile_source
    return Trained(
        recipe=training.parts["recipe"],
        model=task.name,
        classes=list(task.classes),
        tile_um=tile_source.tile_um,
        tile_px=tiles.tiling.tile_px if tiles.tiling else None,
        threshold=threshold,
        calibration=calibration,
        folds=tiles.cohort.folds,
        has_tumornet=tiles.cohort.tumornet is not None,
        synthetic=tiles.synthetic,
        settings_digest=training.progress.settings_digest,
        code_version=code_version(),
        mlflow_run=training.progress.mlflow_run,
    )


def gather_tensors(training: Training) -> dict[str, Weights]:
    """Return the weights of each network and of the familiarity, by their names in the trained bundle."""
    cohort = training.tiles.cohort
    # One rank fits it for all. The others wait here, and so until the last fold's weights have been saved.
    familiarity = training.parts["familiarity"].stored if ranks.is_writer() else {}
    tensors = {"familiarity": ranks.from_all(familiarity)[0]}
    for name in training.progress.best_metrics:
        by_fold = [read_weights(kept_file(training.root, name, fold)) for fold in cohort.fits]
        tensors[name] = joined_weights(by_fold) if cohort.folds else by_fold[0]
    if training.tiles.imported:
        tensors["model"] = training.parts["network_def"].state_dict()  # The frozen encoder's own tensors, not a copy.
    return tensors


def build_model(training: Training, bundle: BundleInMemory, ready: Config | None = None) -> SlideModel:
    """Return the `slide_model` of the inference config. `ready` holds steps that are built already."""
    config = expanded(training.inference_config) | {"device": usable(training.parts["device"])}
    ready = ready or {}
    if training.frozen_encoder:
        # The training's encoder joins the model only once that is built. Building checks an encoder's engine against
        # the head, and may choose another engine, for which no features are cached.
        ready = ready | training.frozen_encoder | {"encoder": None}
    model = assemble(bundle, config, training.settings.scripts.parent, ready)["slide_model"]
    model.encoder = training.tiles.encoder or model.encoder
    return model


def reusable_steps(model: SlideModel) -> Config:
    """Return the steps that hold a model's networks, by their ids. Calibration changes none of them."""
    steps: Config = {"tile_steps": model.tile_steps, "scorer": model.scorer}
    # An engine that was rejected under the plain rule may pass under the calibrated one, so that encoder starts anew.
    if model.encoder and not model.encoder.rejected:
        steps["encoder"] = model.encoder
    return steps


def calibrate(training: Training, model: SlideModel) -> tuple[Rule, Answers]:
    """Fit the rule on the calibration split or, with none, on the validation slides. Return their answers too."""
    tiles = training.tiles
    if any(entry.split == "calibration" for entry in tiles.used_entries):
        split = "calibration"
        fitted_on = "calibration"
    else:
        split = "val"
        chose_an_epoch = any(metrics["chosen"] for metrics in training.progress.best_metrics.values())
        fitted_on = "validation" if chose_an_epoch else HELD_OUT

    slides = [slide for slide in held_out_slides(tiles) if slide.entry.split == split]
    answers = predict_all(model, slides, "Calibrating")
    scored = [(slide.entry, answers[slide.entry.slide_id].score) for slide in slides]
    labels, scores = labelled_scores(tiles.cohort.task, scored)
    fit_rule = training.parts["calibration"]
    return fit_rule(labels, scores, fitted_on), answers


def fit_familiarity(tiles: CohortTiles, stain_augmentation: float = 0) -> Familiarities:
    """Return what the training tiles are like, so that the model can decline a slide that is unlike them.

    The stains that augmentation has shown the network count as familiar.
    """
    fold = tiles.cohort.fits[0]
    # By their outlines: TumorNet's stray tiles would stretch the limit, and so make strange slides familiar.
    train = tiles.in_role("train", fold, as_trained=True)
    val = tiles.in_role("val", fold, as_trained=True)

    appearance = None
    if all(len(slide.tiles) for slide in (*train, *val)):  # Slides that are given as features have no pixels.
        augment = RandStain(stain_augmentation)
        augment.set_random_state(0)
        appearance = Familiarity.fit(sample_appearance(tiles, train, augment), sample_appearance(tiles, val, augment))
    features = None
    if tiles.imported:
        features = FeatureFamiliarity.fit(sample_features(train), sample_features(val))
    return Familiarities(appearance, features)


def tiles_per_slide(slides: list[SlideTiles]) -> int:
    return max(MIN_TILES_PER_SLIDE, min(MAX_TILES_PER_SLIDE, SAMPLED_TILES // len(slides)))


def sample_appearance(tiles: CohortTiles, slides: list[SlideTiles], augment: RandStain) -> torch.Tensor:
    """Return the appearance of a sample of the slides' tiles, after stain augmentation."""
    records = [record for slide in slides for record in slide.records(tiles_per_slide(slides))]
    appearances = []
    for tile in map_ahead(tiles.load, records):
        batch = tile["image"][None] / 255
        appearances.append(appearance_of(255 * augment(batch)))
    return torch.cat(appearances)


def sample_features(slides: list[SlideTiles]) -> torch.Tensor:
    """Return the features of a sample of the slides' tiles."""
    count = tiles_per_slide(slides)
    return torch.cat([sampled(slide.features, count).features[:, 0] for slide in slides if slide.features])
