"""The labelled tiles of a training cohort, as coordinates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.base.errors import NoCall, SlideError, UserError, listed
from monai_apps.base.progress import say, track
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.cohort.seen import FITTED_SPLITS
from monai_apps.features.cache import CachedBag, CachedEncoder, read_bag
from monai_apps.features.files import require_finite
from monai_apps.features.imported import ImportedFeatures, Rows
from monai_apps.runtime import ranks
from monai_apps.slides.slide import Slide
from monai_apps.tasks.task import TUMORNET_COVER
from monai_apps.tiling.grid import Tiling, cover_of_boxes
from monai_apps.tiling.reader import TileReader
from monai_apps.tiling.selection import TISSUE, TileStep, select_tiles
from monai_apps.tiling.survey import Survey
from monai_apps.training.cohort import TrainingCohort
from monai_apps.transforms.cache import TileCache
from monai_apps.transforms.wsi import LoadTiled

Stored = CachedBag | Rows
# In few words that name nobody, since the reasons are counted on the model card.
FAILED = "failed, for the reason in its row"
NEW_TISSUE = "much of the tissue is new to TumorNet; outline the tumour"
LOOKED_AT = 32


@dataclass(frozen=True)
class SlideTiles:
    entry: SlideEntry
    slide: Slide | None = None
    tiles: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=["col", "row", "label"]))
    left_out: str = ""
    failure: str = ""
    stain: np.ndarray | None = None
    features: Stored | None = None
    as_predicted: "SlideTiles | None" = None
    """TumorNet's tiles of an outlined slide. Prediction will score those, so validation does too."""

    @property
    def count(self) -> int:
        return len(self.features or self.tiles.index)

    def records(self, most: int | None = None) -> list[dict[str, Any]]:
        tiles = self.tiles
        if most and len(tiles) > most:
            tiles = tiles.sample(frac=1, random_state=0)
            # The first of each label is kept, so that a small tumour does not vanish from the sample.
            tiles = tiles.iloc[np.argsort(tiles.label.duplicated().to_numpy(), kind="stable")[:most]]
        shared = {"slide": self.slide, "slide_id": self.entry.slide_id} | (
            {} if self.stain is None else {"stain": self.stain}
        )
        return [shared | tile for tile in tiles.to_dict("records")]


@dataclass(eq=False)
class CohortTiles:
    """The tiles that `tile_steps` select, as in prediction. A frozen `encoder` encodes them as they are listed."""

    cohort: TrainingCohort
    tiling: Tiling | None
    tile_steps: Sequence[TileStep] = ()
    one_slide_per_patient: bool = False
    cache: TileCache | None = None
    encoder: CachedEncoder | None = None
    imported: ImportedFeatures | None = None
    """With it, a slide's `features` stand in for its pixels."""
    on_grid: bool = False
    """Whether the head needs to know where each tile lies."""

    @property
    def pixel_tiling(self) -> Tiling:
        if self.tiling is None:
            raise SlideError("no features, though other rows have them; fill in that column, or give --backbone")
        return self.tiling

    def load(self, record: dict[str, Any]) -> dict[Any, Any]:
        return LoadTiled(self.pixel_tiling.tile_um, self.pixel_tiling.tile_px, self.cache)(record)

    @cached_property
    def slides(self) -> list[SlideTiles]:
        """A failed slide stops the run now, or it would quietly change the cohort. A study gives it a row instead."""
        if not self.cohort.in_study:
            self.for_every_case(self.check, "Checking slides")

        def index(entry: SlideEntry) -> SlideTiles:
            own, roles = self.index(entry), {self.cohort.role(entry, fold) for fold in self.cohort.folds}
            if self.cohort.tumornet and entry.annotation and "val" in (roles or {entry.split}):
                return replace(own, as_predicted=self.index(replace(entry, annotation=None)))
            return own

        return self.for_every_case(index, "Tiling")

    def for_every_case(self, work: Any, what: str) -> list[Any]:
        results = []
        mine = ranks.my_share(self.cohort.entries)
        for entry in track(mine, len(mine), what):
            try:
                results.append(work(entry))
            except SlideError as error:
                failure = SlideError(f"{entry.where} ({entry.slide_id}): {error}")
                results.append(
                    SlideTiles(entry, left_out=FAILED, failure=str(failure)) if self.cohort.in_study else failure
                )
        results = ranks.rejoin(results)
        if failures := [str(result) for result in results if isinstance(result, SlideError)]:
            raise SlideError(f"{self.cohort.manifest}: {listed(failures)}")
        return results

    def check(self, entry: SlideEntry) -> None:
        """What can be known from a file's header, for all slides before hours are spent on any."""
        if self.imported and entry.features:
            file = self.imported.open(entry.features)
            if self.encoder and not (file.encoder and file.tile_um):
                raise SlideError(
                    f"{file.path.name} does not state its encoder and tile size, so new slides might be read "
                    "otherwise; leave out the backbone, or empty the features column"
                )
        else:
            tiling = self.pixel_tiling
            TileReader(entry.survey().slide, tiling)

    def from_file(self, entry: SlideEntry) -> SlideTiles:
        assert self.imported and entry.features
        survey = entry.survey() if entry.has_pixels and (self.tile_steps or self.on_grid) else None
        self.check(entry)
        rows = self.imported.select(entry.features, survey, self.tile_steps)
        require_finite(rows.file)
        reason = NEW_TISSUE if rows.objection else "" if len(rows) else "no tiles"
        kept = replace(rows, survey=None, boxes=rows.boxes if self.on_grid else None)  # A cohort's fill the memory.
        return SlideTiles(entry, features=None if reason else kept, left_out=reason)

    def index(self, entry: SlideEntry) -> SlideTiles:
        fitted, slide = entry.split in FITTED_SPLITS, None
        try:
            if self.imported and entry.features:
                return self.from_file(entry) if fitted or self.one_slide_per_patient else SlideTiles(entry)
            slide = (survey := entry.survey()).slide
            if remark := survey.remark:  # A wrong outline is better found now than after training.
                say(f"{entry.slide_id}: {remark}")
            if fitted or self.one_slide_per_patient:
                return self.labelled(entry, survey, self.cache if fitted else None)
        except NoCall as reason:
            return SlideTiles(entry, slide, left_out=str(reason) * fitted)
        return SlideTiles(entry, slide)

    def labelled(self, entry: SlideEntry, survey: Survey, cache: TileCache | None) -> SlideTiles:
        tiling, task, slide = self.pixel_tiling, self.cohort.task, survey.slide
        if (tiles := select_tiles(survey, tiling, self.tile_steps)).objection:
            raise NoCall(NEW_TISSUE)
        features = self.encoder.file_of(tiles) if self.encoder else None
        sink = partial(cache.put, slide, tiling) if cache else None
        cells = read_bag(features).cells if features else TileReader.of(survey, tiling).kept_cells(tiles.cells, sink)
        if not len(cells):
            raise NoCall("no tiles" if tiles.source == TISSUE else "no tumour tiles")
        table = tiles.grid.table(cells).sort_values(["row", "col"], ignore_index=True)[["col", "row"]]
        if task.outlined:
            cover = cover_of_boxes(survey.tumor, tiles.grid.boxes(table.to_numpy()))
        if features:  # A few, for what they look like.
            table = table.sample(min(len(table), LOOKED_AT), random_state=0).sort_index()
        table["label"] = (cover >= TUMORNET_COVER).astype(int) if task.outlined else entry.label(task)
        return SlideTiles(
            entry, slide, table, stain=tiles.stain, features=CachedBag(features, len(cells)) if features else None
        )

    @cached_property
    def passed_over(self) -> set[str]:
        """With `one_slide_per_patient`, all but each patient's slide with the most tumour tiles."""
        if not self.one_slide_per_patient:
            return set()
        ordered = sorted(self.slides, key=lambda own: (own.count, own.entry.slide_id))
        largest = {own.entry.patient: own.entry.slide_id for own in ordered}
        return {own.entry.slide_id for own in ordered} - set(largest.values())

    @property
    def used_entries(self) -> list[SlideEntry]:
        return [entry for entry in self.cohort.entries if entry.slide_id not in self.passed_over]

    @property
    def left_out(self) -> dict[str, str]:
        reasons = {own.entry.slide_id: own.left_out for own in self.slides if own.left_out}
        return reasons | dict.fromkeys(self.passed_over, "the patient has a slide with more tumour")

    @property
    def synthetic(self) -> bool:
        sources = [own.features.file if isinstance(own.features, Rows) else own.slide for own in self.slides]
        return any(
            one and one.synthetic for one in (*sources, *(donor.trained for donor in self.cohort.pretrained_sources))
        )

    @property
    def entries_with_sites(self) -> list[SlideEntry]:
        """For the site check. With no site column, slides of one format and scale count as one scanner."""
        if any(entry.site for entry in self.cohort.entries):
            return self.cohort.entries
        scanners = [f"{own.slide.vendor} {own.slide.mpp:.2g}" if own.slide else "" for own in self.slides]
        return [replace(own.entry, site=scanner) for own, scanner in zip(self.slides, scanners, strict=True)]

    def in_role(self, role: str, fold: int | None = None, as_trained: bool = False) -> list[SlideTiles]:
        """The slides of `train` or `val` that have tiles. `as_trained` keeps to the outlines in `val` too."""
        slides = [own for own in self.slides if self.cohort.role(own.entry, fold) == role]
        if role == "val" and not as_trained:
            slides = [own.as_predicted or own for own in slides]
        failures = [own.failure for own in slides if own.failure]
        lost = Counter(own.left_out for own in slides if own.left_out)
        slides = [own for own in slides if own.entry.slide_id not in self.passed_over and own.count]
        task = self.cohort.task
        held = {
            label
            for own in slides
            for label in (own.tiles.label.unique() if task.outlined else [own.entry.label(task)])
        }
        for label, name in enumerate(task.classes):
            if label not in held and failures:
                raise UserError(f"{self.cohort.manifest}: too many slides cannot be used: {listed(failures)}")
            if label not in held:
                where = f"the {role} split" + ("" if fold is None else f" of fold {fold}")
                found = ", and with `melapath predict` that TumorNet finds it" * bool(self.cohort.tumornet)
                commonest = [f". {count} of its slides were left out: {why}" for why, count in lost.most_common(1)]
                size = f" of {self.tiling.tile_um:g} µm" if self.tiling else ""
                check = ", and see with `melapath tiles` that their tumour fills whole tiles" * bool(self.tiling)
                raise UserError(
                    f"{self.cohort.manifest}: {where} has no '{name}' tiles{size}; "
                    f"add such patients to it{check}{found}{''.join(commonest)}"
                )
        return slides

    def records(self, role: str, fold: int | None = None, per_slide: int | None = None) -> list[dict[str, Any]]:
        """For a `WSITileDataset`: the tiles of `train` or `val`, at most `per_slide` of each slide."""
        return [record for own in self.in_role(role, fold) for record in own.records(per_slide)]
