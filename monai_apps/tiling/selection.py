"""The tiles of one slide that a model is to score, on their way through its `tile_steps`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import shapely

from monai_apps.base.errors import remarks
from monai_apps.tiling.grid import Grid, Tiling
from monai_apps.tiling.survey import Survey

TISSUE = "tissue"


@dataclass(frozen=True)
class Tiles:
    survey: Survey
    tiling: Tiling
    cells: np.ndarray
    """(tiles, 2): col and row. Glass, ink and blur are found among them only when they are read."""
    source: str = TISSUE
    """What marked the tumour, `outlines` or `tumornet`, if anything did."""
    region: shapely.Geometry | None = None
    """That tumour."""
    remark: str = ""
    objection: str = ""
    """Why no call may rest on these tiles. They are still scored, for the heat map."""
    stain: np.ndarray | None = None
    """A map of `slides.stain`, for their pixels."""

    @property
    def grid(self) -> Grid:
        return Grid.over(self.survey.slide, self.tiling)

    def keep(self, wanted: np.ndarray, remark: str = "") -> "Tiles":
        """Those for which `wanted` is true. The remark goes into the slide's row."""
        return replace(self, cells=self.cells[wanted], remark=remarks(self.remark, remark))


TileStep = Callable[[Tiles], Tiles]


def select_tiles(survey: Survey, tiling: Tiling, steps: Iterable[TileStep]) -> Tiles:
    """From all tissue. Raises `NoCall` for a slide that is blank, blurred or not H&E."""
    grid = Grid.over(survey.slide, tiling)
    survey.require_scorable(tiling)
    tiles = Tiles(survey, tiling, survey.tissue_cells(grid))
    for step in steps:
        tiles = step(tiles)
    return tiles
