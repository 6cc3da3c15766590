"""A biomarker's steps end with a calibrated estimate and a call, or with the reason for none."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from monai_apps.base.errors import NoCall, remarks
from monai_apps.bundle.loading import load_segmenter
from monai_apps.bundle.trained import SEGMENTER_FOLDER
from monai_apps.cohort.entry import SlideEntry
from monai_apps.features.imported import ImportedTiles
from monai_apps.nuclei.segmenter import PaperSegmenter, Segmenter
from monai_apps.pipeline.decision import Decision, fusion_inputs
from monai_apps.pipeline.model import ScoredSlide, SlideModel, describe_strangeness
from monai_apps.results.prediction import Prediction
from monai_apps.results.tile_scores import TileScores
from monai_apps.stats.calibration import DECIMALS
from monai_apps.tasks.answer import Answer
from monai_apps.tasks.task import Rule
from monai_apps.tiling.selection import TumorSource

SAME_ENCODER = "extract its features with the model's encoder, and do not rescale them"


@dataclass(kw_only=True, eq=False)
class SlidePredictor(SlideModel):
    """A model that pools its tiles' scores into one for the slide, and decides on that."""

    pooling: Callable[[TileScores], np.ndarray]
    decision: Decision

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_engine()
        self.segmenter: Segmenter = PaperSegmenter()
        """What finds the nuclei for a fusion."""
        if self.trained.has_segmenter:
            device = self.encoder.device if self.encoder else "cpu"
            self.segmenter = load_segmenter(self.root / SEGMENTER_FOLDER, device)

    @property
    def rule(self) -> Rule:
        return self.decision.rule

    @property
    def scores_all_tissue(self) -> bool:
        return self.region_step is None

    @property
    def min_tiles(self) -> int:
        return max(1, self.decision.min_tiles)

    def conclude(self, prediction: Prediction, entry: SlideEntry, scored: ScoredSlide) -> Prediction:
        prediction = self.with_basis(prediction, entry, scored)
        try:
            self.require_sound_basis(prediction.answer, scored)
            slide_scores = np.round(self.pooling(scored.scores), DECIMALS)
            fused_scores = self.fuse(slide_scores, entry, scored)
        except NoCall as error:
            return prediction.declined(error)
        profile = scored.bag.features[:, 0] if self.imported else scored.bag.appearance
        prediction = replace(prediction, slide_scores=slide_scores, profile=profile.mean(0).numpy())
        # The task's rule calibrates the scores, and makes the call.
        return prediction.decided(self.rule, calibrated_from=fused_scores)

    def with_basis(self, prediction: Prediction, entry: SlideEntry, scored: ScoredSlide) -> Prediction:
        """Return the prediction with the tissue that it rests on, and the remarks on that."""
        tiles = scored.tiles
        count = len(scored.scores)
        if isinstance(tiles, ImportedTiles):
            prediction = replace(prediction, tile_um=None)
            area = tiles.area_mm2
            if 0 < count < self.min_tiles:
                prediction = prediction.with_remark(f"the call rests on only {count} of its tiles")
        else:
            area = self.area_mm2(count)
        if tiles.source == TumorSource.TISSUE:
            area = None
            if entry.annotation:
                prediction = prediction.with_remark("its outlines are not used, since this model scores all tissue")
        if self.trained.has_segmenter:
            prediction = prediction.with_remark(f"nuclei by the segmenter {self.segmenter.name}")
        return prediction.with_answer(tumor_mm2=area, tumor_from=tiles.source)

    def require_sound_basis(self, answer: Answer, scored: ScoredSlide) -> None:
        """Raise `NoCall` if the tumour is in doubt, the tiles are too few, or they are unlike those of training."""
        if scored.tiles.objection:
            raise NoCall.of(scored.tiles.objection)

        is_imported = isinstance(scored.tiles, ImportedTiles)
        needed = 1 if is_imported else self.min_tiles  # Another tool's tile may be millimetres wide.
        if answer.tiles < needed:
            raise too_few_tiles(answer, needed, scored)
        if is_imported:
            self.require_own_features(scored.bag.features[:, 0].numpy())

        if strangeness := describe_strangeness(scored.scores):
            if is_imported:
                raise NoCall(strangeness, SAME_ENCODER)
            remedy = "check the stain and the scan, and if they are as usual here, train the model on such slides"
            raise NoCall(strangeness, remedy)

    def require_own_features(self, features: np.ndarray) -> None:
        signature = self.scorer.familiarity.signature
        objection = signature.objection(features) if signature else ""
        if not features.any():
            objection = "they are all zero"
        if objection:
            raise NoCall(f"its features are not like those that the model takes: {objection}", SAME_ENCODER)

    def fuse(self, slide_scores: np.ndarray, entry: SlideEntry, scored: ScoredSlide) -> np.ndarray:
        """Return the scores with the clinical values added or, for a model that is not fused, as they are."""
        fusion = self.decision.fusion
        if fusion is None:
            return slide_scores
        inputs = fusion_inputs(fusion.columns, entry, scored.scores, slide_scores, self.segmenter, scored.tiles.survey)
        finding = fusion.score(inputs)
        return np.array([1 - finding, finding])


def too_few_tiles(answer: Answer, needed: int, scored: ScoredSlide) -> NoCall:
    """Return the refusal to call. It keeps the remarks so far, since they may say where the other tiles went."""
    if answer.tumor_from == TumorSource.TISSUE:
        tissue = "tissue"
        remedy = "use a larger section"
    else:
        tissue = "tumour"
        remedy = "outline any tumour that was missed, or use another block"
    left_out = 0 if scored.bag.left_out is None else len(scored.bag.left_out)
    if answer.tiles + left_out >= needed:  # There was enough, and ink, blur or damage took it away.
        remedy = "clean the slide of any ink, and scan it again"
    elif isinstance(scored.tiles, ImportedTiles) and scored.tiles.file.tiles == 0:
        remedy = "extract its features again, since the file holds none"
    cause = f"too little {tissue}: {answer.tiles} {tissue} tiles, and a call takes {needed}"
    earlier_remedies = [problem.remedy for problem in answer.problems]
    return NoCall(remarks(cause, answer.cause), remarks(*earlier_remedies, remedy))
