"""What decides when a model does not answer: its familiarity with a slide, and the calibration of its scores."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch

from monai_apps.cohort.labels import CLASSES
from monai_apps.cohort.manifest import Case
from monai_apps.inference import ranks
from monai_apps.inference.call import predict_slide
from monai_apps.inference.model import SlideModel
from monai_apps.inference.stored import weights_name
from monai_apps.networks.familiarity import Familiarity, looks_of
from monai_apps.parallel import map_ahead
from monai_apps.progress import track
from monai_apps.stats.calibration import Calibration, fit_calibration
from monai_apps.training.checkpoint import save_tensors
from monai_apps.training.tiles import CohortTiles
from monai_apps.transforms.stain import RandStain, restain
from monai_apps.transforms.wsi import LoadTiled

SAMPLED_TILES, MAX_PER_SLIDE = 4000, 32


def fit_familiarity(root: Path, tiles: CohortTiles, stain_augmentation: float) -> None:
    """The stains that augmentation has shown the network count as familiar."""
    fold, augment = next(iter(tiles.cohort.folds), None), RandStain(stain_augmentation)
    augment.set_random_state(0)
    load = LoadTiled(tiles.tiling.tile_um, tiles.tiling.tile_px, tiles.cache)

    def sampled_looks(role: str) -> torch.Tensor:
        per_slide = max(2, min(MAX_PER_SLIDE, SAMPLED_TILES // len(tiles.in_role(role, fold, as_trained=True))))
        # TumorNet's stray tiles would stretch the limit, and so make strange slides familiar.
        loaded = map_ahead(load, tiles.records(role, fold, per_slide, as_trained=True))
        return torch.cat(
            [looks_of(255 * augment(restain(one["image"][None], one.get("stain")) / 255)) for one in loaded]
        )

    familiarity = Familiarity.fit(sampled_looks("train"), sampled_looks("val"))
    save_tensors(vars(familiarity), root / weights_name("familiarity", None))


def validation_sets(model: SlideModel, tiles: CohortTiles) -> Iterator[tuple[list[Case], SlideModel]]:
    """Validation slides, with the model or the fold that held them out."""
    cohort = tiles.cohort
    for member in model.members:
        own = [replace(case, split="val") for case in tiles.used_cases if cohort.role(case, member.fold) == "val"]
        yield own, model.only(member.fold)


def as_in_a_hospital(case: Case, model: SlideModel) -> Case:
    """Without its outlines, if TumorNet can stand in for them."""
    return replace(case, annotation=None) if model.tumornet else case


def calibrate(model: SlideModel, tiles: CohortTiles, error_rate: float) -> Calibration:
    work = [(case, model) for case in tiles.used_cases if case.split == "calibration"]
    fitted_on = "calibration" if work else "validation"
    work = work or [(case, member) for cases, member in validation_sets(model, tiles) for case in cases]
    mine = [(as_in_a_hospital(case, model), member) for case, member in ranks.my_share(work)]
    scores = ranks.rejoin([predict_slide(case, member).score for case, member in track(mine, len(mine), "Calibrating")])
    labels = [CLASSES[model.name].index(case.labels[model.name]) for case, _ in work]
    slides = pd.DataFrame({"patient": [case.patient for case, _ in work], "label": labels, "score": scores})
    return fit_calibration(slides.dropna().astype({"score": float}), error_rate, fitted_on)
