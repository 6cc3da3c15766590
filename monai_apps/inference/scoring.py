"""One slide through trained bundles: find the tumour, score it, and make the call or decline to."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from monai_apps.errors import NoCall, SlideError
from monai_apps.inference.model import SlideModel
from monai_apps.reports.prediction import DECIMALS, Prediction
from monai_apps.slides.grid import Grid, Tiling
from monai_apps.slides.survey import Survey
from monai_apps.slides.tiles import NO_WHOLE_TILE, TileReader

MIN_TUMOR_TILES = 10


@dataclass
class Pass:
    """Gathers one model's outputs, in full batches whatever the size of the blocks that arrive."""

    model: SlideModel
    followers: list["Pass"] = field(default_factory=list)
    """Models on TumorNet's own grid, which take its tumour tiles while their pixels are at hand."""
    waiting: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    cells: list[np.ndarray] = field(default_factory=list)
    encoded: list[torch.Tensor] = field(default_factory=list)
    remark: str = ""

    def add(self, cells: np.ndarray, pixels: np.ndarray) -> None:
        while len(cells):
            room = max(1, self.model.batch_size - sum(len(part) for part, _ in self.waiting))
            self.waiting.append((cells[:room], pixels[:room]))
            if len(cells) >= room:
                self.flush()
            cells, pixels = cells[room:], pixels[room:]

    def flush(self) -> None:
        if not self.waiting:
            return
        cells, pixels = (np.concatenate(parts) for parts in zip(*self.waiting, strict=True))
        self.waiting = []
        self.cells.append(cells)
        self.encoded.append(self.model.encode(pixels))
        if self.followers:
            found = self.columns(cells, self.encoded[-1])["probability"] >= self.model.trained.threshold
            for follower in self.followers:
                follower.add(cells[found], pixels[found])

    def run(self, reader: TileReader, cells: np.ndarray) -> "Pass":
        reader.kept_cells(cells, self.add)
        for one in (self, *self.followers):
            one.flush()
            one.remark = reader.remark
        return self

    def columns(self, cells: np.ndarray, encoded: torch.Tensor) -> dict[str, np.ndarray]:
        columns = self.model.probabilities(cells, encoded)
        if not np.isfinite(columns["probability"]).all():
            raise SlideError(f"the {self.model.name} network gives no finite score; train it again")
        # Rounded before any comparison, so that the written numbers give the same calls.
        return {name: values.astype(float).round(DECIMALS) for name, values in columns.items()}

    def scores(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        if not self.cells:
            return np.empty((0, 2), int), {"probability": np.empty(0)}
        cells = np.concatenate(self.cells)
        return cells, self.columns(cells, torch.cat(self.encoded))


class SlideScorer:
    """Runs each TumorNet once on a slide, however many models need it."""

    def __init__(self, survey: Survey, models: Sequence[SlideModel] = ()) -> None:
        self.survey = survey
        self.models = models
        self.passes: dict[str, Pass] = {}

    def grid(self, tiling: Tiling) -> Grid:
        return Grid.over(self.survey.slide, tiling)

    def tumornet_pass(self, tumornet: SlideModel) -> Pass:
        if tumornet.identity not in self.passes:
            followers = {
                model.identity: Pass(model)
                for model in self.models
                if self.survey.annotation is None
                and model.tumornet is not None
                and model.tumornet.identity == tumornet.identity
                and model.trained.tiling == tumornet.trained.tiling
            }
            reader = TileReader(self.survey.slide, tumornet.trained.tiling)
            own = Pass(tumornet, list(followers.values())).run(reader, self.survey.tissue_cells(reader.grid))
            self.passes |= {tumornet.identity: own, **followers}
        if not self.passes[tumornet.identity].cells:
            raise NoCall(NO_WHOLE_TILE)
        return self.passes[tumornet.identity]

    def tumor_cells(self, tiling: Tiling, min_cover: float, tumornet: SlideModel | None) -> np.ndarray:
        """The cells that are more than `min_cover` tumour: by the slide's outlines if it has any, else by TumorNet."""
        grid = self.grid(tiling)
        self.survey.overview.require_he_tissue()
        if self.survey.tumor is not None:
            cover = grid.cover_by_shape(self.survey.tumor)
        elif tumornet is not None:
            cells, columns = self.tumornet_pass(tumornet).scores()
            theirs = self.grid(tumornet.trained.tiling)
            found = theirs.lay_out(cells, columns["probability"] >= tumornet.trained.threshold)
            cover = grid.cover_by_mask(found, theirs.step, theirs.step)
        else:
            raise SlideError(
                "no outline and no TumorNet, so normal tissue would be scored as tumour; "
                "give the slide an annotation, or add a TumorNet with another --model"
            )
        return self.survey.tissue_cells(grid, cover > min_cover)

    def predict(self, model: SlideModel, blank: Prediction) -> Prediction:
        tiling = model.trained.tiling
        if model.trained.tumor_cover is None:
            scored = self.tumornet_pass(model)
        else:
            wanted = self.tumor_cells(tiling, model.trained.tumor_cover, model.tumornet)
            scored = self.passes.get(model.identity) or Pass(model).run(TileReader(self.survey.slide, tiling), wanted)
        cells, columns = scored.scores()
        tiles = self.grid(tiling).table(cells).assign(**columns).sort_values(["row", "col"], ignore_index=True)
        answer = replace(blank, tiles=tiles, reason=scored.remark)
        if model.name == "tumornet":
            return replace(answer, tumor_mm2=area_mm2(int((tiles.probability >= blank.threshold).sum()), tiling))
        tumor_from = "tumornet" if self.survey.annotation is None else "outlines"
        answer = replace(answer, tumor_mm2=area_mm2(len(tiles), tiling), tumor_from=tumor_from)
        if len(tiles) < MIN_TUMOR_TILES:
            reason = f"{len(tiles)} tumour tiles, and a call takes {MIN_TUMOR_TILES}"
            return replace(answer, status=NoCall.status, reason=reason)
        return replace(answer, probability=round(float(tiles.probability.mean()), DECIMALS))


def area_mm2(tiles: int, tiling: Tiling) -> float:
    return round(tiles * (tiling.tile_um / 1000) ** 2, DECIMALS)
