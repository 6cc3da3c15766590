"""The tile grid. A cell is (col, row); arrays over the grid are indexed [row, col]."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import shapely

from monai_apps.base.errors import SlideError, UserError
from monai_apps.slides.scale import OVERRIDE
from monai_apps.slides.slide import Slide

MAX_ENLARGEMENT = 1.5
MAX_CELLS = 10_000_000
LIMITS = {"tile_um": (8, 2048), "tile_px": (16, 2048), "max_background": (0, 1), "min_focus": (0, 1)}


@dataclass(frozen=True)
class Tiling:
    """Everything that decides which tiles a model sees, and their pixels."""

    tile_um: float = 149.5
    tile_px: int = 299
    max_background: float = 0.5
    min_focus: float = 0.2

    def __post_init__(self) -> None:
        for key, (low, high) in LIMITS.items():
            value = getattr(self, key)
            if not isinstance(value, int if key == "tile_px" else int | float) or not low <= value <= high:
                raise UserError(f"{key} is {value!r}", f"give a number from {low} to {high}")


@dataclass(frozen=True, kw_only=True)
class Grid:
    """Whole tiles from the slide's origin. `step`, a tile's side in level-0 pixels, is not rounded."""

    step: float
    cols: int
    rows: int

    @classmethod
    def over(cls, slide: Slide, tiling: Tiling) -> "Grid":
        step = tiling.tile_um / slide.mpp
        if tiling.tile_px > step * MAX_ENLARGEMENT:
            wanted = tiling.tile_um / tiling.tile_px
            raise SlideError(
                f"{slide.mpp:.4g} µm per pixel is too coarse for tiles at {wanted:.3g}",
                f"use a finer scan or, if the file is wrong, {OVERRIDE}",
            )
        cols, rows = (math.floor(side / step + 1e-6) for side in slide.size)
        if cols * rows > MAX_CELLS:
            raise SlideError(f"{cols * rows:,} tiles, and the limit is {MAX_CELLS:,}", "use a larger tile_um")
        return cls(step=step, cols=cols, rows=rows)

    def boxes(self, cells: np.ndarray) -> np.ndarray:
        return np.hstack([cells, cells + 1]) * self.step

    def table(self, cells: np.ndarray) -> pd.DataFrame:
        return table_of_boxes(self.boxes(cells), cells)

    def lay_out(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        laid = np.zeros((self.rows, self.cols))
        laid[cells[:, 1], cells[:, 0]] = values
        return laid

    def cover_by_mask(self, mask: np.ndarray, step_x: float, step_y: float) -> np.ndarray:
        """The share of each tile under `mask`, a raster from the same origin with another step."""
        across = mean_over_spans(mask.T, self.step / step_x, self.cols)
        return mean_over_spans(across.T, self.step / step_y, self.rows).round(9)

    def cover_by_shape(self, shape: shapely.Geometry) -> np.ndarray:
        """The share of each tile inside `shape`."""
        every_cell = cells_of(np.ones((self.rows, self.cols), bool))
        return cover_of_boxes(shape, self.boxes(every_cell)).reshape(self.rows, self.cols)


def cover_of_boxes(shape: shapely.Geometry, boxes: np.ndarray) -> np.ndarray:
    """The share of each box (left, top, right, bottom) inside `shape`."""
    cover = np.zeros(len(boxes))
    # Row by row, so that each tile meets only the few vertices near it.
    for row in pd.Series(boxes[:, 1]).groupby(boxes[:, 1]).indices.values():
        tiles = shapely.box(*boxes[row].T)
        strip = shapely.intersection(shape, shapely.box(*shapely.total_bounds(tiles)))
        shapely.prepare(strip)
        inside = shapely.covers(strip, tiles)
        cut = shapely.intersects(strip, tiles) & ~inside
        cover[row[inside]] = 1
        cover[row[cut]] = shapely.area(shapely.intersection(strip, tiles[cut])) / shapely.area(tiles[cut])
    return cover.round(9)


def mean_over_spans(values: np.ndarray, span: float, count: int) -> np.ndarray:
    """Means of `count` consecutive runs of `span` rows, a fractional number; rows past the end count as 0."""
    edges = np.minimum(np.arange(count + 1) * span, len(values))
    cut = np.minimum(edges.astype(int), len(values) - 1)
    integral = np.cumsum(values, axis=0, dtype=float)[cut] - values[cut] * (cut + 1 - edges)[:, None]
    return np.diff(integral, axis=0) / span


def table_of_boxes(boxes: np.ndarray, cells: np.ndarray | None = None) -> pd.DataFrame:
    """Another tool's tiles may lie off the grid, or overlap. Their cell is the one that holds their centre."""
    if cells is None:
        cells = ((boxes[:, :2] + boxes[:, 2:]) / 2 / (boxes[:, 2:] - boxes[:, :2]) + 1e-6).clip(0).astype(int)
    (x, y, right, bottom), (col, row) = boxes.round().astype(int).T, cells.T
    return pd.DataFrame({"col": col, "row": row, "x": x, "y": y, "width": right - x, "height": bottom - y})


def boxes_of(tiles: pd.DataFrame) -> np.ndarray:
    """The inverse of `Grid.table`."""
    return np.column_stack([tiles.x, tiles.y, tiles.x + tiles.width, tiles.y + tiles.height]).astype(float)


def cells_of(mask: np.ndarray) -> np.ndarray:
    return np.argwhere(mask)[:, ::-1].copy()


def at(values: np.ndarray, cells: np.ndarray) -> np.ndarray:
    return values[cells[:, 1], cells[:, 0]]
