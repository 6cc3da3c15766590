"""A trained bundle's steps in one line: select tiles, encode, score, and then find the tumour or make a call."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from monai_apps.base.digests import digest
from monai_apps.base.errors import NoCall, SlideError, UserError, remarks, some
from monai_apps.bundle.loading import Bundle, load_segmenter
from monai_apps.bundle.trained import SEGMENTER_FOLDER, Trained, caution_of
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.cohort.seen import Seen
from monai_apps.features.imported import ImportedFeatures, Rows
from monai_apps.nuclei.objects import Paper
from monai_apps.pipeline.decision import Decision, checked_threshold, unfamiliar
from monai_apps.pipeline.region import FoundTumor, TumorRegion
from monai_apps.pipeline.scorer import TileScorer
from monai_apps.results.prediction import Prediction
from monai_apps.results.tables import Writer
from monai_apps.results.tile_scores import TileScores
from monai_apps.runtime.bag import Bag
from monai_apps.runtime.encoder import TileEncoder
from monai_apps.runtime.engines import probability_shift
from monai_apps.stats.calibration import DECIMALS, Calibration
from monai_apps.stats.class_calibration import Rule, logs
from monai_apps.tiling.grid import Tiling
from monai_apps.tiling.reader import NO_WHOLE_TILE
from monai_apps.tiling.selection import TISSUE, Tiles, TileStep, select_tiles
from monai_apps.tiling.survey import Survey

FAMILIAR = "the stain and the scan, and if they are as usual here, train the model on such slides"


class Scored(NamedTuple):
    tiles: Tiles | Rows
    bag: Bag
    scores: TileScores


@dataclass(kw_only=True, eq=False)
class SlideModel(ABC):
    bundle: Bundle
    tiling: Tiling | None
    tile_steps: Sequence[TileStep]
    encoder: TileEncoder | None
    """None, as is `tiling`, for a model that takes only `imported` features."""
    scorer: TileScorer
    writers: Sequence[Writer]
    imported: ImportedFeatures | None = None

    def __post_init__(self) -> None:
        self.root = self.bundle.root
        self.task = self.trained.task
        self.name = self.task.name
        self.caution = caution_of(self.trained, self.bundle.summary)
        for key in ("tile_um", "tile_px") if self.tiling else ():
            if (given := getattr(self.tiling, key)) != (trained := getattr(self.trained, key)):
                raise UserError(f"{self.root}: trained with a {key} of {trained:g}; for {given:g}, train it again")

    @property
    def trained(self) -> Trained:
        """Its bundle's metadata, to which publishing adds the checksums."""
        return self.bundle.trained

    def seen(self) -> Seen:
        """Return whom this model and its TumorNet were fitted on."""
        return self.bundle.seen([self.finder.bundle] if self.finder else [])

    def check_engine(self) -> None:
        """The encoder's own check knows neither the head, nor how steeply the calibration rises."""

        def shift(*bags: Bag) -> float:
            scores = [self.scorer(bag, pd.DataFrame(bag.cells, columns=["col", "row"])) for bag in bags]
            return self.rule.slope * probability_shift(*(logs(one.probabilities) for one in scores))

        with suppress(SlideError):  # A network with no finite score says so for each slide.
            if self.encoder:
                self.encoder.require(shift)

    @property
    def finder(self) -> "TumorFinder | None":
        return next((step.finder for step in self.tile_steps if isinstance(step, TumorRegion)), None)

    @property
    def on_tissue(self) -> bool:
        """Whether it is a biomarker that looks for no tumour."""
        return not self.task.outlined and not any(isinstance(step, TumorRegion) for step in self.tile_steps)

    @property
    def identity(self) -> str:
        """Of the weights and the settings that run, its TumorNet's included."""
        return digest(
            self.trained.identity, self.bundle.settings, self.scorer.folds, self.finder and self.finder.identity
        )

    @property
    def changes(self) -> str:
        changed = [
            *self.bundle.changed,
            *(f"TumorNet's {key}" for key in (self.finder and self.finder.bundle.changed) or ()),
        ]
        return f"not run as it was trained and tested: {some(changed)} changed" if changed else ""

    @property
    def version(self) -> str:
        return f"{self.trained.version}-{self.identity[:4]}" if self.changes else self.trained.version

    @property
    def note(self) -> str:
        return self.trained.note or (self.finder.note if self.finder else "")

    @property
    def facts(self) -> dict[str, Any]:
        """What a slide's report says about the model."""
        version = f"{self.version} (melapath {self.trained.code_version})"
        return self.bundle.summary | {"version": version, "tile_um": self.trained.tile_um}

    @property
    @abstractmethod
    def rule(self) -> Rule: ...

    @abstractmethod
    def conclude(self, answer: Prediction, entry: SlideEntry, scored: Scored) -> Prediction: ...

    def only(self, fold: int | None) -> Self:
        """One fold of an ensemble; with None, the whole model."""
        alone = copy.copy(self)
        if fold is not None:
            place = self.scorer.folds.index(fold)
            alone.encoder, alone.scorer = self.encoder and self.encoder.only(place), self.scorer.only(place)
        return alone

    @property
    def pixel_encoder(self) -> TileEncoder:
        """The encoder, for work that takes pixels."""
        if self.encoder is None:
            raise SlideError(
                f"this model reads no slides: it takes {self.imported}, from the manifest's features column"
            )
        return self.encoder

    def takes_features(self, entry: SlideEntry) -> bool:
        return bool(self.imported and entry.features)

    def score(self, survey: Survey) -> Scored:
        tiles = select_tiles(survey, self.pixel_encoder.tiling, self.tile_steps)
        bag = self.pixel_encoder.encode(tiles)
        return Scored(tiles, bag, self.scorer(bag, tiles.grid.table(bag.cells)))

    def score_features(self, entry: SlideEntry, survey: Survey | None) -> Scored:
        """On all tissue the slide serves only the heat map, so one that cannot be read costs only that."""
        assert self.imported and entry.features
        remark = ""
        try:
            survey = survey or (entry.survey().with_overview() if entry.has_pixels else None)
        except (SlideError, NoCall) as error:
            if self.tile_steps:
                raise
            remark = f"no heat map ({error})"
        rows = self.imported.select(entry.features, survey, self.tile_steps)
        bag = rows.bag()
        return Scored(replace(rows, remark=remarks(remark, rows.remark)), bag, self.scorer(bag, rows.places))

    def blank(self, entry: SlideEntry) -> Prediction:
        about: dict[str, Any] = {"note": self.note, "version": self.version, "rule": self.rule}
        about["tile_um"] = self.trained.tile_um
        return Prediction(slide_id=entry.slide_id, task=self.task, caution=remarks(self.caution, self.changes), **about)

    def predict(self, entry: SlideEntry, survey: Survey | None = None, scored: Scored | None = None) -> Prediction:
        """Never raises for a fault of the slide: the status and the reason say what went wrong."""
        answer = self.blank(entry)
        try:
            if scored is None and self.takes_features(entry):
                survey = (scored := self.score_features(entry, survey)).tiles.survey
            elif scored is None:
                scored = self.score(survey := survey or entry.survey())
            answer = replace(answer, scores=scored.scores, reason=remarks(scored.bag.remark, scored.tiles.remark))
            answer = replace(answer, region=scored.tiles.region, left_out=scored.bag.left_out)
            answer = self.conclude(answer, entry, scored)
        except (SlideError, NoCall) as error:
            answer = answer.without_answer(error)
        if survey is None:
            return answer
        slide = survey.slide
        return replace(answer, mpp=slide.mpp, file_mpp=slide.file_mpp, reason=remarks(answer.reason, slide.remark))

    def area_mm2(self, tiles: int) -> float:
        return round(tiles * (self.pixel_encoder.tiling.tile_um / 1000) ** 2, DECIMALS)


@dataclass(kw_only=True, eq=False)
class TumorFinder(SlideModel):
    threshold: float

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_threshold(self.threshold)
        self.check_engine()

    @property
    def rule(self) -> Rule:
        return Calibration(threshold=self.threshold)

    def score(self, survey: Survey) -> Scored:
        """Once for each slide, however many models need it."""
        if self.identity not in survey.found:
            tiles, bag, scores = super().score(survey)
            # Without the survey, since a circle would keep its pictures in memory long after the slide is done.
            survey.found[self.identity] = vars(tiles) | {"survey": None}, bag, scores
        fields, bag, scores = survey.found[self.identity]
        if not scores:
            raise NoCall(NO_WHOLE_TILE)
        return Scored(Tiles(**fields | {"survey": survey}), bag, scores)

    def find(self, survey: Survey) -> FoundTumor:
        scored = self.score(survey)
        assert isinstance(scored.tiles, Tiles)
        return FoundTumor(scored.tiles, scored.scores, self.rule.lead(scored.scores.probabilities) == 1)

    def conclude(self, answer: Prediction, entry: SlideEntry, scored: Scored) -> Prediction:
        # It makes no call, and its heat map can be checked by eye, so this stays a remark.
        strange = unfamiliar(scored.scores) and f"{unfamiliar(scored.scores)}; check the heat map"
        area = self.area_mm2(int(answer.in_tumor.sum()))
        return replace(answer, tumor_mm2=area, reason=remarks(answer.reason, strange, self.changes))


@dataclass(kw_only=True, eq=False)
class SlidePredictor(SlideModel):
    pooling: Callable[[TileScores], np.ndarray]
    decision: Decision

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_engine()
        device = self.encoder.device if self.encoder else "cpu"
        self.segmenter = load_segmenter(self.root / SEGMENTER_FOLDER, device) if self.trained.has_segmenter else Paper()

    @property
    def rule(self) -> Rule:
        return self.decision.rule

    def conclude(self, answer: Prediction, entry: SlideEntry, scored: Scored) -> Prediction:
        tiles, scores, least = scored.tiles, scored.scores, max(1, self.decision.min_tiles)
        on_tissue, notes = tiles.source == TISSUE, [answer.reason]
        if isinstance(tiles, Rows):  # Another tool's tile may be millimetres wide.
            notes += [f"the call rests on only {len(scores)} of its tiles"] * (0 < len(scores) < least)
            answer, area, least = replace(answer, tile_um=None), tiles.area_mm2, 1
        else:
            area = self.area_mm2(len(scores))
        notes += ["its outlines are not used, since this model scores all tissue"] * bool(
            on_tissue and entry.annotation
        )
        answer = replace(answer, tumor_mm2=None if on_tissue else area, tumor_from=tiles.source, reason=remarks(*notes))
        if self.trained.has_segmenter:
            answer = replace(answer, reason=remarks(answer.reason, f"nuclei by the segmenter {self.segmenter.name}"))
        what = TISSUE if on_tissue else "tumour"
        step = "use a larger section" if on_tissue else "outline any tumour that was missed, or use another block"
        few = remarks(f"too little {what}: {len(scores)} {what} tiles, and a call takes {least}", answer.reason, step)
        try:
            if reason := tiles.objection or (few if len(scores) < least else ""):
                raise NoCall(reason)
            if reason := unfamiliar(scores):
                check = "that its features are by the same encoder" if isinstance(tiles, Rows) else FAMILIAR
                raise NoCall(f"{reason}; check {check}")
            score = np.round(self.pooling(scores), DECIMALS)
            probabilities = self.decision.probabilities(score, entry, tiles.survey, scores, self.segmenter)
        except NoCall as error:
            return answer.without_answer(error)
        return replace(answer, score=score, probabilities=probabilities)


def sharing_tumornet(models: Sequence[SlideModel]) -> list[SlideModel]:
    """A biomarker that holds no TumorNet of its own uses the one among `models`."""
    if len({model.name.casefold() for model in models}) < len(models):
        raise UserError("two models of one kind would write the same files; run them into separate folders")
    finder, models = next((one for one in models if isinstance(one, TumorFinder)), None), list(map(copy.copy, models))
    for model in models:
        model.tile_steps = [
            replace(step, finder=step.finder or finder) if isinstance(step, TumorRegion) else step
            for step in model.tile_steps
        ]
    return models
