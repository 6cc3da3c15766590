"""The labelled tiles of a training cohort, as coordinates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.cohort.labels import TUMORNET_COVER
from monai_apps.cohort.manifest import Case
from monai_apps.cohort.seen import FITTED_SPLITS
from monai_apps.errors import NoCall, SlideError, UserError, listed
from monai_apps.inference import ranks
from monai_apps.progress import track
from monai_apps.slides.grid import Tiling, cover_of_boxes
from monai_apps.slides.reader import Slide
from monai_apps.slides.selection import TileStep, select_tiles
from monai_apps.slides.survey import Survey
from monai_apps.slides.tiles import TileReader
from monai_apps.training.cohort import TrainingCohort
from monai_apps.training.feature_cache import CachedEncoder, read_bag
from monai_apps.transforms.cache import TileCache
from monai_apps.transforms.wsi import LoadTiled


@dataclass(frozen=True)
class SlideTiles:
    case: Case
    slide: Slide
    tiles: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=["col", "row", "label"]))
    left_out: str = ""
    stain: np.ndarray | None = None
    features: Path | None = None
    as_predicted: "SlideTiles | None" = None
    """TumorNet's tiles of an outlined slide. Prediction will score those, so validation does too."""

    def records(self, most: int | None = None) -> list[dict[str, Any]]:
        tiles = self.tiles
        if most and len(tiles) > most:
            tiles = tiles.sample(frac=1, random_state=0)
            # The first of each label is kept, so that a small tumour does not vanish from the sample.
            tiles = tiles.iloc[np.argsort(tiles.label.duplicated().to_numpy(), kind="stable")[:most]]
        shared = {"slide": self.slide, "slide_id": self.case.slide_id} | (
            {} if self.stain is None else {"stain": self.stain}
        )
        return [shared | tile for tile in tiles.to_dict("records")]


@dataclass(eq=False)
class CohortTiles:
    """The tiles that `tile_steps` select, as in prediction. A frozen `encoder` encodes them as they are listed."""

    cohort: TrainingCohort
    tiling: Tiling
    tile_steps: Sequence[TileStep] = ()
    one_slide_per_patient: bool = False
    cache: TileCache | None = None
    encoder: CachedEncoder | None = None

    def load(self, record: dict[str, Any]) -> dict[Any, Any]:
        return LoadTiled(self.tiling.tile_um, self.tiling.tile_px, self.cache)(record)

    @cached_property
    def slides(self) -> list[SlideTiles]:
        """A failed slide stops the run now: training without it would quietly change the cohort."""
        self.for_every_case(self.check, "Checking slides")

        def index(case: Case) -> SlideTiles:
            own, roles = self.index(case), {self.cohort.role(case, fold) for fold in self.cohort.folds}
            if self.cohort.tumornet and case.annotation and "val" in (roles or {case.split}):
                return replace(own, as_predicted=self.index(replace(case, annotation=None)))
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

    def index(self, case: Case) -> SlideTiles:
        survey, fitted = case.survey(), case.split in FITTED_SPLITS
        try:
            _ = survey.tumor  # A wrong outline is better found now than after training.
            if fitted or self.one_slide_per_patient:
                return self.labelled(case, survey, self.cache if fitted else None)
        except NoCall as reason:
            return SlideTiles(case, survey.slide, left_out=str(reason) * fitted)
        return SlideTiles(case, survey.slide)

    def labelled(self, case: Case, survey: Survey, cache: TileCache | None) -> SlideTiles:
        tiles, target, slide = select_tiles(survey, self.tiling, self.tile_steps), self.cohort.target, survey.slide
        if tiles.objection:  # In fewer words, since the reasons are counted.
            raise NoCall("much of the tissue is new to TumorNet; outline the tumour")
        features = self.encoder.file_of(tiles) if self.encoder else None
        sink = partial(cache.put, slide, self.tiling) if cache else None
        cells = read_bag(features).cells if features else TileReader(slide, self.tiling).kept_cells(tiles.cells, sink)
        if not len(cells):
            raise NoCall("no tumour tiles")
        table = tiles.grid.table(cells).sort_values(["row", "col"], ignore_index=True)[["col", "row"]]
        if target.outlined:
            cover = cover_of_boxes(survey.tumor, tiles.grid.boxes(table.to_numpy()))
        table["label"] = (cover >= TUMORNET_COVER).astype(int) if target.outlined else case.label(target)
        return SlideTiles(case, slide, table, stain=tiles.stain, features=features)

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
        for label, name in enumerate(self.cohort.target.classes):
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
        return [record for own in self.in_role(role, fold, as_trained) for record in own.records(per_slide)]
