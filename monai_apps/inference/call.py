"""From scored tiles to a call, or to the reason for none."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from monai_apps.cohort.manifest import Case
from monai_apps.errors import NoCall, SlideError, remarks
from monai_apps.inference.model import SlideModel
from monai_apps.inference.scoring import SlideScorer
from monai_apps.reports.prediction import Prediction
from monai_apps.slides.grid import Tiling
from monai_apps.slides.reader import Slide
from monai_apps.stats.calibration import DECIMALS, log_odds
from monai_apps.stats.fusion import IMAGE, NUCLEAR_PREFIX

MIN_TUMOR_TILES = 10


def blank_prediction(case: Case, model: SlideModel) -> Prediction:
    trained = model.trained
    return Prediction(
        slide_id=case.slide_id,
        model=model.name,
        tile_um=trained.tile_um,
        threshold=trained.threshold,
        note=model.note,
        version=trained.version,
        caution=model.caution,
        calibration=trained.calibration,
    )


def without_answer(blank: Prediction, error: SlideError | NoCall) -> Prediction:
    return replace(blank, status=error.status, reason=str(error))


def with_scale(answer: Prediction, slide: Slide) -> Prediction:
    return replace(answer, mpp=slide.mpp, file_mpp=slide.file_mpp, reason=remarks(answer.reason, slide.scale_remark))


def predict_slide(case: Case, model: SlideModel, scorer: SlideScorer | None = None) -> Prediction:
    """Never raises for a fault of the slide: the status and the reason say what went wrong."""
    try:
        scorer = scorer or SlideScorer(case.survey(), [model])
    except (SlideError, NoCall) as error:
        return without_answer(blank_prediction(case, model), error)
    return with_scale(decide(case, model, scorer), scorer.survey.slide)


def decide(case: Case, model: SlideModel, scorer: SlideScorer) -> Prediction:
    answer = blank_prediction(case, model)
    try:
        scored = scorer.score(model)
        tiles, tiling = scored.tiles, model.trained.tiling
        answer = replace(answer, tiles=tiles, reason=scored.remark)
        if model.name == "tumornet":
            # It makes no call, and its heat map can be checked by eye, so this stays a remark.
            strange = unfamiliar(tiles) and f"{unfamiliar(tiles)}; check the heat map"
            area = area_mm2(int((tiles.probability >= answer.threshold).sum()), tiling)
            return replace(answer, tumor_mm2=area, reason=remarks(scored.remark, strange))
        tumor_from = "tumornet" if case.annotation is None else "outlines"
        answer = replace(answer, tumor_mm2=area_mm2(len(tiles), tiling), tumor_from=tumor_from)
        answer = replace(answer, reason=remarks(scored.remark, scorer.doubt(model.tumornet)))
        if len(tiles) < MIN_TUMOR_TILES:
            few = f"too little tumour: {len(tiles)} tumour tiles, and a call takes {MIN_TUMOR_TILES}"
            raise NoCall(remarks(few, answer.reason))
        if reason := unfamiliar(tiles):
            raise NoCall(reason)
        score = evidence = round(float(np.average(tiles.probability, weights=tiles.get("attention"))), DECIMALS)
        if fusion := model.trained.fusion:
            evidence = fusion.score(fusion_facts(case, scorer.survey.slide, tiles, score, fusion.columns))
        calibration = model.trained.calibration
        return replace(answer, score=score, probability=calibration.probability(evidence) if calibration else score)
    except (SlideError, NoCall) as error:
        return without_answer(answer, error)


def unfamiliar(tiles: pd.DataFrame) -> str:
    share = (tiles.strangeness > 1).mean()
    if share > 0.5:
        return f"unlike anything in training: {share:.0%} of its tiles lie outside what the model has seen"
    return ""


def fusion_facts(
    case: Case, slide: Slide, tiles: pd.DataFrame, score: float, columns: list[str]
) -> Mapping[str, object]:
    facts: dict[str, object] = {**case.facts, IMAGE: float(log_odds(score))}
    if any(column.startswith(NUCLEAR_PREFIX) for column in columns):
        from monai_apps.nuclei.slide import sampled_features  # scikit-image takes a second to import.

        facts |= {NUCLEAR_PREFIX + name: value for name, value in sampled_features(slide, tiles).items()}
    return facts


def area_mm2(tiles: int, tiling: Tiling) -> float:
    return round(tiles * (tiling.tile_um / 1000) ** 2, DECIMALS)
