"""One slide through trained bundles: find the tumour, and score its tiles."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch

from monai_apps.errors import NoCall, SlideError
from monai_apps.inference.encoder import Encoded
from monai_apps.inference.feature_cache import read_encoded
from monai_apps.inference.found_tumor import doubt, new_to_tumornet, tumor_mask
from monai_apps.inference.model import SlideModel
from monai_apps.slides.grid import Grid, Tiling, at
from monai_apps.slides.stain import pigment_density
from monai_apps.slides.survey import Survey
from monai_apps.slides.tiles import NO_WHOLE_TILE

Columns = dict[str, np.ndarray]
Parts = list[Encoded | Columns | None]


@dataclass
class Scored:
    tiles: pd.DataFrame
    """col, row, x, y, width, height, probability and the model's other columns, row by row."""
    remark: str
    encoded: Encoded | None = None
    """Kept only by a model with a head."""


@dataclass
class Pass:
    """One model's way over one slide."""

    model: SlideModel
    survey: Survey
    followers: list["Pass"] = field(default_factory=list)
    """Models on TumorNet's own grid, which take its tumour tiles while their pixels are on the device."""

    def __post_init__(self) -> None:
        self.stain = self.model.encoder.stain_map(self.survey)

    def step(self, cells: np.ndarray, tiles: torch.Tensor) -> Encoded | Columns:
        """Features are dropped at once unless a head needs them: a large slide's would fill the memory."""
        encoded = self.model.encoder.encode(cells, tiles, self.stain)
        return encoded if self.model.needs_whole_slide else self.model.columns(encoded)

    def step_all(self, cells: np.ndarray, tiles: torch.Tensor) -> Parts:
        own = self.step(cells, tiles)
        if not self.followers or isinstance(own, Encoded):
            return [own]
        found = np.flatnonzero(own["probability"] >= self.model.trained.threshold)
        return [own, *(other.step(cells[found], tiles[found]) if len(found) else None for other in self.followers)]

    def run(self, cells: np.ndarray) -> tuple[list[Parts], str]:
        """This model's parts and then its followers', and the reader's remark."""
        encoder = self.model.encoder
        if self.model.features:
            encoded, remark = read_encoded(self.model.features.file_of(self.survey, cells))
            return [[encoded] if len(encoded.cells) else []], remark
        reader = encoder.reader(self.survey)
        steps = encoder.over_tiles(self.step_all, reader, cells)
        return [[step[place] for step in steps] for place in range(1 + len(self.followers))], reader.remark

    def finish(self, parts: Parts, remark: str) -> Scored:
        batches = [part for part in parts if isinstance(part, dict)]
        encoded = None
        if whole := [part for part in parts if isinstance(part, Encoded)]:
            encoded = Encoded.joined(whole)
            batches = [self.model.columns(encoded)]
        batches = batches or [{"col": np.empty(0, int), "row": np.empty(0, int), "probability": np.empty(0)}]
        columns = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        grid = Grid.over(self.survey.slide, self.model.trained.tiling)
        tiles = grid.table(np.column_stack([columns["col"], columns["row"]])).assign(**columns)
        return Scored(tiles.sort_values(["row", "col"], ignore_index=True), remark, encoded)


class SlideScorer:
    """Runs each TumorNet once on a slide, however many of `models` need it."""

    def __init__(self, survey: Survey, models: Sequence[SlideModel] = ()) -> None:
        self.survey = survey
        self.models = models
        self.scored: dict[str, Scored] = {}
        self.followed: dict[str, Parts] = {}

    def grid(self, tiling: Tiling) -> Grid:
        return Grid.over(self.survey.slide, tiling)

    def find_tumor(self, tumornet: SlideModel) -> Scored:
        tiling = tumornet.trained.tiling
        if tumornet.identity not in self.scored:
            grid = self.grid(tiling)
            self.survey.require_scorable(tiling)
            followers = [
                model
                for model in self.models
                if self.survey.annotation is None
                and model.tumornet is not None
                and model.tumornet.identity == tumornet.identity
                and model.trained.tiling == tiling
                and not model.features
            ]
            own = Pass(tumornet, self.survey, [Pass(model, self.survey) for model in followers])
            (parts, *theirs), remark = own.run(self.survey.tissue_cells(grid))
            self.scored[tumornet.identity] = own.finish(parts, remark)
            self.followed |= {model.identity: one for model, one in zip(followers, theirs, strict=True)}
        if self.scored[tumornet.identity].tiles.empty:
            raise NoCall(NO_WHOLE_TILE)
        return self.scored[tumornet.identity]

    def tumor_cover(self, tiling: Tiling, tumornet: SlideModel | None) -> np.ndarray:
        """Each cell's share of tumour: by the slide's outlines if it has any, else by TumorNet."""
        grid = self.grid(tiling)
        self.survey.overview.require_he_tissue()
        if self.survey.tumor is not None:
            return grid.cover_by_shape(self.survey.tumor)
        if tumornet is None:
            raise SlideError(
                "no outline and no TumorNet, so normal tissue would be scored as tumour; "
                "give the slide an annotation, or add a TumorNet with another --model"
            )
        tiles, theirs = self.find_tumor(tumornet).tiles, self.grid(tumornet.trained.tiling)
        return grid.cover_by_mask(tumor_mask(tiles, theirs, tumornet.trained.threshold), theirs.step, theirs.step)

    def doubt(self, tumornet: SlideModel | None) -> str:
        """Where TumorNet chose the tumour: a remark on tissue that is new to it, or `NoCall`."""
        if self.survey.annotation is not None or tumornet is None:
            return ""
        tiles, grid = self.find_tumor(tumornet).tiles, self.grid(tumornet.trained.tiling)
        cells, overview = tiles[["col", "row"]].to_numpy(), self.survey.overview
        pigment = grid.cover_by_mask(pigment_density(overview.pixels), overview.step_x, overview.step_y)
        strange = new_to_tumornet(tiles.strangeness.to_numpy(), at(pigment, cells))
        return doubt(strange, at(tumor_mask(tiles, grid, tumornet.trained.threshold), cells))

    def tumor_cells(self, tiling: Tiling, min_cover: float, tumornet: SlideModel | None) -> np.ndarray:
        cover = self.tumor_cover(tiling, tumornet)
        self.survey.require_scorable(tiling)
        cells = self.survey.tissue_cells(self.grid(tiling))
        return cells[at(cover, cells) > min_cover]

    def score(self, model: SlideModel) -> Scored:
        """TumorNet scores all tissue, and a biomarker the tumour."""
        if model.trained.tumor_cover is None:
            return self.find_tumor(model)
        cells = self.tumor_cells(model.trained.tiling, model.trained.tumor_cover, model.tumornet)
        if model.identity not in self.scored:
            own, parts, remark = Pass(model, self.survey), self.followed.pop(model.identity, None), None
            if parts is not None and model.tumornet:  # Only the holes that were filled are still to be read.
                found = self.scored[model.tumornet.identity]
                missed = found.tiles.loc[found.tiles.probability < model.tumornet.trained.threshold, ["col", "row"]]
                place = [1, self.grid(model.trained.tiling).cols]
                cells, remark = cells[np.isin(cells @ place, missed.to_numpy() @ place)], found.remark
            (more,), own_remark = own.run(cells)
            self.scored[model.identity] = own.finish([*(parts or []), *more], remark or own_remark)
        return self.scored[model.identity]
