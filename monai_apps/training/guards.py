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
from monai_apps.inference.encoder import read_encoded
from monai_apps.inference.model import SlideModel
from monai_apps.inference.stored import weights_name
from monai_apps.networks.familiarity import Familiarity
from monai_apps.progress import track
from monai_apps.stats.calibration import Calibration, fit_calibration
from monai_apps.training.checkpoint import save_tensors
from monai_apps.training.features import encode_records
from monai_apps.training.tiles import CohortTiles

SAMPLED_TILES, MAX_PER_SLIDE = 4000, 32


def sampled_features(model: SlideModel, tiles: CohortTiles, role: str, fold: int | None) -> torch.Tensor:
    slides = tiles.in_role(role, fold)
    per_slide = max(2, min(MAX_PER_SLIDE, SAMPLED_TILES // len(slides)))
    if tiles.encoder is None:
        return encode_records(model.encoder, tiles, tiles.records(role, fold, per_slide)).features[:, 0]
    stored = (read_encoded(own.features)[0].features[:, 0] for own in slides if own.features)
    return torch.cat([own[:: -(-len(own) // per_slide)].clone() for own in stored])


def fit_familiarity(root: Path, model: SlideModel, tiles: CohortTiles) -> None:
    """Give each member its own, and write it. A network that shows no features goes without."""
    for place, member in enumerate(model.members):
        features = [sampled_features(model.only(member.fold), tiles, role, member.fold) for role in ("train", "val")]
        if features[0].shape[1]:
            familiarity = Familiarity.fit(*features)
            model.members[place] = replace(member, familiarity=familiarity)
            save_tensors(vars(familiarity), root / weights_name("familiarity", member.fold))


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
    work = [(as_in_a_hospital(case, model), model) for case in tiles.used_cases if case.split == "calibration"]
    fitted_on = "calibration" if work else "validation"
    work = work or [(case, member) for cases, member in validation_sets(model, tiles) for case in cases]
    mine = ranks.my_share(work)
    scores = ranks.rejoin([predict_slide(case, member).score for case, member in track(mine, len(mine), "Calibrating")])
    labels = [CLASSES[model.name].index(case.labels[model.name]) for case, _ in work]
    slides = pd.DataFrame({"patient": [case.patient for case, _ in work], "label": labels, "score": scores})
    return fit_calibration(slides.dropna().astype({"score": float}), error_rate, fitted_on)
