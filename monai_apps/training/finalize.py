"""From the folds' weights to a calibrated bundle that runs on another machine."""

import json
from dataclasses import replace
from pathlib import Path

import torch

from monai_apps.base.parallel import map_ahead
from monai_apps.base.version import code_version
from monai_apps.bundle.config import Config, as_yaml
from monai_apps.bundle.loading import Parts, load_model
from monai_apps.bundle.saving import copy_bundle, with_checksums, write_configs, write_metadata
from monai_apps.bundle.trained import TRAINING_CONFIG, TUMORNET_FOLDER, Trained
from monai_apps.cohort.seen import SCANS_FILE
from monai_apps.networks.export import joined_weights
from monai_apps.networks.familiarity import Familiarities, Familiarity, FeatureFamiliarity, appearance_of
from monai_apps.networks.pretrained import read_weights, save_tensors
from monai_apps.output.files import copy_file, write_text
from monai_apps.pipeline.model import SlideModel
from monai_apps.results.prediction import Prediction
from monai_apps.runtime import ranks
from monai_apps.stats.calibration import DECIMALS, HELD_OUT
from monai_apps.stats.class_calibration import plain_rule
from monai_apps.training.features import sampled
from monai_apps.training.folder import Progress, kept_file
from monai_apps.training.held_out import held_out, labelled_scores, predict_all
from monai_apps.training.settings import Settings
from monai_apps.training.tiles import CohortTiles, SlideTiles
from monai_apps.transforms.stain import RandStain

SAMPLED_TILES, MAX_PER_SLIDE = 4000, 32


def fit_familiarity(tiles: CohortTiles, stain_augmentation: float = 0) -> Familiarities:
    """The stains that augmentation has shown the network count as familiar."""
    fold, augment = tiles.cohort.fits[0], RandStain(stain_augmentation)
    augment.set_random_state(0)
    # TumorNet's stray tiles would stretch the limit, and so make strange slides familiar.
    both = [tiles.in_role(role, fold, as_trained=True) for role in ("train", "val")]

    def per_slide(slides: list[SlideTiles]) -> int:
        return max(2, min(MAX_PER_SLIDE, SAMPLED_TILES // len(slides)))

    def sampled_appearance(slides: list[SlideTiles]) -> torch.Tensor:
        loaded = map_ahead(tiles.load, [record for own in slides for record in own.records(per_slide(slides))])
        return torch.cat([appearance_of(255 * augment(one["image"][None] / 255)) for one in loaded])

    def sampled_features(slides: list[SlideTiles]) -> torch.Tensor:
        return torch.cat([sampled(own.features, per_slide(slides)).features[:, 0] for own in slides if own.features])

    read_pixels = all(len(own.tiles) for slides in both for own in slides)
    return Familiarities(
        Familiarity.fit(*map(sampled_appearance, both)) if read_pixels else None,
        FeatureFamiliarity.fit(*map(sampled_features, both)) if tiles.imported else None,
    )


def write_files(root: Path, settings: Settings, parts: Parts, config: Config, progress: Progress) -> None:
    tiles = parts["tiles"]
    cohort = tiles.cohort
    for name in next(iter(progress.fitted.values()))["best"]:
        weights = [read_weights(kept_file(root, name, fold)) for fold in cohort.fits]
        save_tensors(joined_weights(weights) if cohort.folds else weights[0], root / f"models/{name}.pt")
    if tiles.imported:
        save_tensors(parts["network_def"].state_dict(), root / "models/model.pt")
    if cohort.tumornet:
        copy_bundle(cohort.tumornet.root, root / TUMORNET_FOLDER)
    for file in settings.scripts.rglob("*.py") if settings.scripts.resolve() != (root / "scripts").resolve() else ():
        copy_file(file, root / file.relative_to(settings.scripts.parent))
    save_tensors(parts["familiarity"].stored, root / "models/familiarity.pt")
    write_text(root / SCANS_FILE, json.dumps(cohort.seen_scans, sort_keys=True))
    write_text(root / TRAINING_CONFIG, as_yaml(settings.config))
    write_configs(root, parts["recipe"], config)


def finalize(
    root: Path, settings: Settings, parts: Parts, config: Config, progress: Progress
) -> tuple[SlideModel, dict[str, Prediction]]:
    """Returns the stored model, and the answers that calibrated it, so that those slides are scored once."""
    tiles, best = parts["tiles"], next(iter(progress.fitted.values()))["best"]
    cohort, task, answers = tiles.cohort, tiles.cohort.task, {}
    if ranks.is_writer():
        write_files(root, settings, parts, config, progress)
    ranks.wait_for_all()
    trained = Trained(
        recipe=parts["recipe"],
        model=task.name,
        classes=list(task.classes),
        tile_um=(tiles.tiling or tiles.imported).tile_um,
        tile_px=tiles.tiling and tiles.tiling.tile_px,
        threshold=max(round(best["model"]["val_threshold"], DECIMALS), 10**-DECIMALS) if task.outlined else None,
        calibration=None if task.outlined else plain_rule(len(task.classes)),
        folds=cohort.folds,
        has_tumornet=cohort.tumornet is not None,
        synthetic=tiles.synthetic,
        settings_digest=progress.settings_digest,
        code_version=code_version(),
        mlflow_run=progress.mlflow_run,
    )

    def stored_model() -> SlideModel:
        model = load_model(root, parts["device"], trained)
        model.encoder = tiles.encoder or model.encoder  # The same weights, with the features that are cached.
        return model

    if not task.outlined:
        split = "calibration" if any(entry.split == "calibration" for entry in tiles.used_entries) else "val"
        work = [(entry, fold) for entry, fold in held_out(tiles) if entry.split == split]
        answers = predict_all(stored_model(), work, "Calibrating")
        slides, scores = labelled_scores(task, [(entry, answers[entry.slide_id].score) for entry, _ in work])
        validation = "validation" if any(stage["chosen"] for stage in best.values()) else HELD_OUT
        rule = parts["calibration"](slides, scores, validation if split == "val" else split)
        trained = replace(trained, calibration=rule, threshold=getattr(rule, "threshold", None))
    trained = with_checksums(root, trained)
    model = stored_model()
    if ranks.is_writer():
        write_metadata(root, trained, model, settings.parameters(parts)["backbone"])
    ranks.wait_for_all()
    return model, answers
