"""The labelled tiles of a training cohort, as coordinates."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from monai_apps.cohort.labels import CLASSES, TUMORNET_COVER
from monai_apps.cohort.manifest import Case
from monai_apps.cohort.seen import FITTED_SPLITS
from monai_apps.errors import NoCall, SlideError, UserError, listed
from monai_apps.inference import ranks
from monai_apps.inference.feature_cache import FeatureCache, read_encoded
from monai_apps.inference.model import SlideModel, load_model
from monai_apps.inference.scoring import SlideScorer
from monai_apps.progress import track
from monai_apps.slides.grid import Tiling
from monai_apps.slides.reader import Slide
from monai_apps.slides.tiles import TileReader, list_tiles
from monai_apps.training.cohort import TrainingCohort
from monai_apps.transforms.cache import TileCache


@dataclass(frozen=True)
class SlideTiles:
    case: Case
    slide: Slide
    tiles: pd.DataFrame
    """col, row and label."""
    left_out: str = ""
    stain: np.ndarray | None = None
    features: Path | None = None
    as_predicted: "SlideTiles | None" = None
    """TumorNet's tiles of an outlined slide. Prediction will score those, so validation does too."""


class CohortTiles:
    """`tumor_cover` is the share of tumour that a biomarker's tile must exceed. TumorNet takes every tissue tile.

    With a frozen encoder's `features`, tiles are encoded as they are listed, and their pixels are not kept.
    """

    def __init__(
        self,
        cohort: TrainingCohort,
        tiling: Tiling,
        device: torch.device,
        stain_normalization: bool = False,
        tumor_cover: float | None = None,
        one_slide_per_patient: bool = False,
        cache: TileCache | None = None,
        features: FeatureCache | None = None,
    ) -> None:
        if cohort.model != "tumornet" and (tumor_cover is None or not 0 <= tumor_cover < 1):
            raise UserError(f"tumor_cover is {tumor_cover}; give a share from 0 to below 1")
        self.cohort = cohort
        self.tiling = tiling
        self.stain_normalization = stain_normalization
        self.features = features
        self.device = device
        self.tumor_cover = tumor_cover
        self.one_slide_per_patient = one_slide_per_patient
        self.cache = cache

    @cached_property
    def slides(self) -> list[SlideTiles]:
        """A failed slide stops the run now: training without it would quietly change the cohort."""
        self.for_every_case(self.check, "Checking slides")
        tumornet = load_model(self.cohort.tumornet.root, self.device) if self.cohort.tumornet else None

        def index(case: Case) -> SlideTiles:
            own, roles = self.index(case, tumornet), {self.cohort.role(case, fold) for fold in self.cohort.folds}
            if tumornet and case.annotation and "val" in (roles or {case.split}):
                return replace(own, as_predicted=self.index(replace(case, annotation=None), tumornet))
            return own

        return self.for_every_case(index, "Tiling")

    def for_every_case(self, work: Any, what: str) -> list[Any]:
        results = []
        mine = ranks.my_share(self.cohort.cases)
        for case in track(mine, len(mine), what):
            try:
                results.append(work(case))
            except SlideError as error:
                results.append(SlideError(f"{case.where} ({case.slide_id}): {error}"))
        results = ranks.rejoin(results)
        if failures := [str(result) for result in results if isinstance(result, SlideError)]:
            raise SlideError(f"{self.cohort.manifest}: {listed(failures)}")
        return results

    def check(self, case: Case) -> None:
        """What can be known from a file's header, for all slides before hours are spent on any."""
        TileReader(case.survey().slide, self.tiling)

    def index(self, case: Case, tumornet: SlideModel | None) -> SlideTiles:
        survey = case.survey()
        reader = TileReader(survey.slide, self.tiling)
        fitted = case.split in FITTED_SPLITS
        sink = partial(self.cache.put, survey.slide, self.tiling) if self.cache and fitted else None
        none = pd.DataFrame(columns=["col", "row", "label"])
        features = None
        try:
            if not fitted and not self.one_slide_per_patient:
                _ = survey.tumor  # A wrong outline is better found now than after training.
                return SlideTiles(case, survey.slide, none)
            if self.tumor_cover is None:
                survey.require_scorable(self.tiling)
                tiles = list_tiles(survey, reader, sink)
                tiles["label"] = (tiles.tumor_fraction >= TUMORNET_COVER).astype(int)
            else:
                scorer = SlideScorer(survey)
                cells = scorer.tumor_cells(self.tiling, self.tumor_cover, tumornet)
                try:
                    scorer.doubt(tumornet)
                except NoCall as doubt:  # In fewer words, since the reasons are counted.
                    raise NoCall("much of the tissue is new to TumorNet; outline the tumour") from doubt
                features = self.features.file_of(survey, cells) if self.features else None
                tiles = reader.grid.table(
                    read_encoded(features)[0].cells if features else reader.kept_cells(cells, sink)
                )
                tiles["label"] = CLASSES[self.cohort.model].index(case.labels[self.cohort.model])
            if tiles.empty:
                raise NoCall("no tumour tiles")
        except NoCall as reason:
            return SlideTiles(case, survey.slide, none, str(reason) if fitted else "")
        stain = survey.stain_map if self.stain_normalization else None
        return SlideTiles(case, survey.slide, tiles[none.columns], stain=stain, features=features)

    @cached_property
    def passed_over(self) -> set[str]:
        """With `one_slide_per_patient`, all but each patient's slide with the most tumour tiles."""
        if not self.one_slide_per_patient:
            return set()
        ordered = sorted(self.slides, key=lambda own: (len(own.tiles), own.case.slide_id))
        largest = {own.case.patient: own.case.slide_id for own in ordered}
        return {own.case.slide_id for own in ordered} - set(largest.values())

    @property
    def used_cases(self) -> list[Case]:
        return [case for case in self.cohort.cases if case.slide_id not in self.passed_over]

    @property
    def left_out(self) -> dict[str, str]:
        reasons = {own.case.slide_id: own.left_out for own in self.slides if own.left_out}
        return reasons | dict.fromkeys(self.passed_over, "the patient has a slide with more tumour")

    @property
    def synthetic(self) -> bool:
        return any(own.slide.synthetic for own in self.slides) or any(
            donor.trained.synthetic for donor in self.cohort.donors
        )

    @property
    def sited_cases(self) -> list[Case]:
        """For the site check. With no site column, slides of one format and scale count as one scanner."""
        if any(case.site for case in self.cohort.cases):
            return self.cohort.cases
        return [replace(own.case, site=f"{own.slide.vendor} {own.slide.mpp:.2g}") for own in self.slides]

    def in_role(self, role: str, fold: int | None = None, as_trained: bool = False) -> list[SlideTiles]:
        """The slides of `train` or `val` that have tiles. `as_trained` keeps to the outlines in `val` too."""
        slides = [own for own in self.slides if self.cohort.role(own.case, fold) == role]
        if role == "val" and not as_trained:
            slides = [own.as_predicted or own for own in slides]
        lost = Counter(own.left_out for own in slides if own.left_out)
        slides = [own for own in slides if own.case.slide_id not in self.passed_over and len(own.tiles)]
        for label, name in enumerate(CLASSES[self.cohort.model]):
            if not any((own.tiles.label == label).any() for own in slides):
                where = f"the {role} split" + ("" if fold is None else f" of fold {fold}")
                found = ", and with `melapath predict` that TumorNet finds it" * bool(self.cohort.tumornet)
                commonest = [f". {count} of its slides were left out: {why}" for why, count in lost.most_common(1)]
                raise UserError(
                    f"{self.cohort.manifest}: {where} has no '{name}' tiles of {self.tiling.tile_um:g} µm; "
                    "add such patients to it, and see with `melapath tiles` that their tumour fills whole tiles"
                    f"{found}{''.join(commonest)}"
                )
        return slides

    def records(
        self, role: str, fold: int | None = None, per_slide: int | None = None, as_trained: bool = False
    ) -> list[dict[str, Any]]:
        """For a `WSITileDataset`: the tiles of `train` or `val`, at most `per_slide` of each slide."""
        records = []
        for own in self.in_role(role, fold, as_trained):
            tiles = own.tiles
            if per_slide and len(tiles) > per_slide:
                tiles = tiles.sample(frac=1, random_state=0)
                # The first of each label is kept, so that a small tumour does not vanish from the sample.
                tiles = tiles.iloc[np.argsort(tiles.label.duplicated().to_numpy(), kind="stable")[:per_slide]]
            shared = {"slide": own.slide, "slide_id": own.case.slide_id}
            shared |= {} if own.stain is None else {"stain": torch.from_numpy(own.stain)}
            records += [shared | tile for tile in tiles.to_dict("records")]
        return records
