"""Tiles, read in blocks on threads."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from monai_apps.errors import NoCall, SlideError
from monai_apps.parallel import map_ahead
from monai_apps.slides.decoders import CorruptPixels
from monai_apps.slides.grid import Grid, Tiling, cover_of_boxes
from monai_apps.slides.reader import Slide
from monai_apps.slides.survey import Survey
from monai_apps.slides.tissue import MAX_UNREADABLE_SHARE, is_tissue

# One corrupt stored tile touches up to four of ours, however small the slide.
ALWAYS_TOLERATED = 4
NO_WHOLE_TILE = "no tissue that fills a tile"
TileSink = Callable[[np.ndarray, np.ndarray], None]


class TileReader:
    def __init__(self, slide: Slide, tiling: Tiling) -> None:
        self.slide = slide
        self.tiling = tiling
        self.grid = Grid.over(slide, tiling)
        self.unreadable: list[tuple[int, int]] = []

    def read(self, cells: np.ndarray) -> np.ndarray:
        """Neighbouring cells as uint8 (n, tile_px, tile_px, 3)."""
        return self.slide.read(self.grid.boxes(cells), (self.tiling.tile_px, self.tiling.tile_px))

    def blocks(self, cells: np.ndarray) -> list[np.ndarray]:
        per_side = max(1, int(self.slide.block_side(self.grid.step / self.tiling.tile_px) / self.grid.step))
        block = cells[:, 1] // per_side * self.grid.cols + cells[:, 0] // per_side
        order = np.argsort(block, kind="stable")
        return np.split(cells[order], np.flatnonzero(np.diff(block[order])) + 1) if len(cells) else []

    def tissue_tiles(self, cells: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (cells, pixels) for those of `cells` that decode and pass the background rule, in a fixed order."""
        self.unreadable = []
        read = 0
        for kept, pixels in map_ahead(self.read_tissue, self.blocks(cells)):
            read += len(kept)
            if len(self.unreadable) > max(ALWAYS_TOLERATED, MAX_UNREADABLE_SHARE * len(cells)):
                break
            if len(kept):
                yield kept, pixels
        else:
            if read >= len(self.unreadable):
                return
        raise SlideError(
            f"{len(self.unreadable)} or more of its {len(cells)} tiles do not decode; copy or scan it again"
        )

    def read_tissue(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        try:
            pixels = self.read(cells)
        except CorruptPixels:
            if len(cells) == 1:
                self.unreadable.append((int(cells[0, 0]), int(cells[0, 1])))
                return cells[:0], np.empty((0, self.tiling.tile_px, self.tiling.tile_px, 3), np.uint8)
            halves = [self.read_tissue(half) for half in np.array_split(cells, 2)]
            return np.vstack([half[0] for half in halves]), np.vstack([half[1] for half in halves])
        keep = np.array([is_tissue(tile, self.tiling.max_background) for tile in pixels])
        return (cells, pixels) if keep.all() else (cells[keep], pixels[keep])

    def kept_cells(self, cells: np.ndarray, sink: TileSink | None = None) -> np.ndarray:
        """The cells that `tissue_tiles` yields. Their pixels go to `sink`."""
        kept = [cells[:0]]
        for block, pixels in self.tissue_tiles(cells):
            kept.append(block)
            if sink:
                sink(block, pixels)
        return np.vstack(kept)

    @property
    def remark(self) -> str:
        return f"{len(self.unreadable)} unreadable tiles left out" if self.unreadable else ""


def list_tiles(survey: Survey, reader: TileReader, sink: TileSink | None = None) -> pd.DataFrame:
    """Every tissue tile, row by row, with its share of outlined tumour (NaN with no annotation)."""
    cells = reader.kept_cells(survey.tissue_cells(reader.grid), sink)
    if not len(cells):
        raise NoCall(NO_WHOLE_TILE)
    tiles = reader.grid.table(cells)
    tumor = survey.tumor
    tiles["tumor_fraction"] = np.nan if tumor is None else cover_of_boxes(tumor, reader.grid.boxes(cells))
    return tiles.sort_values(["row", "col"], ignore_index=True)
