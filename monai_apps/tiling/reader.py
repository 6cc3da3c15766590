"""Tiles, read in blocks on threads."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from monai_apps.base.errors import NoCall, Problem, SlideError
from monai_apps.base.parallel import map_ahead
from monai_apps.slides.formats.decoders import CorruptPixels
from monai_apps.slides.isolation import borrowed
from monai_apps.slides.resample import Request
from monai_apps.slides.slide import Slide
from monai_apps.tiling.glass import Glass
from monai_apps.tiling.grid import Grid, Tiling, cover_of_boxes
from monai_apps.tiling.quality import BLURRED, GLASS, GOOD, INK, UNREADABLE, screen
from monai_apps.tiling.survey import Survey
from monai_apps.tiling.tissue import MAX_UNREADABLE_SHARE

# One corrupt stored tile touches up to four of ours, however small the slide.
ALWAYS_TOLERATED = 4
SCATTERED = 6
NO_TILE_PROBLEM = Problem("no tissue that fills a tile", "scan a larger piece, or test the case in the usual way")
NO_WHOLE_TILE = str(NO_TILE_PROBLEM)
TileSink = Callable[[np.ndarray, np.ndarray], None]


class TileReader:
    def __init__(self, slide: Slide, tiling: Tiling, glass: Glass | None = None, keep_blurred: bool = False) -> None:
        self.slide = slide
        self.glass = glass or Glass()
        self.tiling = tiling
        self.grid = Grid.over(slide, tiling)
        self.wanted = (GOOD, BLURRED) if keep_blurred else (GOOD,)
        self.flawed: dict[str, list[tuple[int, int]]] = {UNREADABLE: [], INK: [], BLURRED: []}

    @classmethod
    def of(cls, survey: Survey, tiling: Tiling, keep_blurred: bool = False) -> "TileReader":
        """One that judges tiles against the slide's own glass."""
        return cls(survey.slide, tiling, survey.overview.glass, keep_blurred)

    def request(self, cells: np.ndarray) -> Request:
        return self.slide.request(self.grid.boxes(cells), (self.tiling.tile_px, self.tiling.tile_px))

    def read(self, cells: np.ndarray) -> np.ndarray:
        """Neighbouring cells as uint8 (n, tile_px, tile_px, 3)."""
        return self.slide.read(self.grid.boxes(cells), (self.tiling.tile_px, self.tiling.tile_px))

    def blocks(self, cells: np.ndarray) -> list[np.ndarray]:
        across, down = (
            (self.slide.block_size(self.grid.step / self.tiling.tile_px) // self.grid.step).astype(int).clip(1)
        )
        block = cells[:, 1] // down * self.grid.cols + cells[:, 0] // across
        order = np.argsort(block, kind="stable")
        blocks = np.split(cells[order], np.flatnonzero(np.diff(block[order])) + 1) if len(cells) else []
        return [part for own in blocks for part in (own[:, None] if self.are_scattered(own) else [own])]

    def are_scattered(self, cells: np.ndarray) -> bool:
        """Then most of a block round them would be decoded in vain."""
        return not self.slide.in_strips and bool(np.prod(np.ptp(cells, axis=0) + 1) > SCATTERED * len(cells))

    def tissue_tiles(self, cells: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (cells, pixels) for those of `cells` that decode and are fit to score, in a fixed order."""
        self.flawed = {verdict: [] for verdict in self.flawed}
        unreadable, read = self.flawed[UNREADABLE], 0
        for parts in map_ahead(self.read_screened, self.blocks(cells)):
            for block, verdicts, pixels in parts:
                for verdict, (col, row) in zip(verdicts, block.tolist(), strict=True):
                    self.flawed.get(verdict, []).append((col, row))
                read += sum(verdict not in (GLASS, UNREADABLE) for verdict in verdicts)
                if pixels is not None:
                    yield block[np.isin(verdicts, self.wanted)], pixels
            if len(unreadable) > max(ALWAYS_TOLERATED, MAX_UNREADABLE_SHARE * len(cells)):
                break
        else:
            if read >= len(unreadable):
                return
        raise SlideError(f"{len(unreadable)} or more of its {len(cells)} tiles do not decode", "copy or scan it again")

    def read_screened(self, cells: np.ndarray) -> list[tuple[np.ndarray, list[str], np.ndarray | None]]:
        try:
            with borrowed(screen, self.request(cells), self.tiling, self.glass, self.wanted) as (verdicts, pixels):
                return [(cells, verdicts, pixels.copy() if len(pixels) else None)]
        except CorruptPixels:
            if len(cells) == 1:
                return [(cells, [UNREADABLE], None)]
            return [part for half in np.array_split(cells, 2) for part in self.read_screened(half)]

    def kept_cells(self, cells: np.ndarray, sink: TileSink | None = None) -> np.ndarray:
        """The cells that `tissue_tiles` yields. Their pixels go to `sink`."""
        kept = [cells[:0]]
        for block, pixels in self.tissue_tiles(cells):
            kept.append(block)
            if sink:
                sink(block, pixels)
        return np.vstack(kept)

    @property
    def left_out(self) -> pd.DataFrame:
        """The places of the tiles that the last reading passed over, each with its `reason`."""
        flawed = {verdict: own for verdict, own in self.flawed.items() if verdict not in self.wanted}
        cells = np.array([cell for own in flawed.values() for cell in own], int).reshape(-1, 2)
        return self.grid.table(cells).assign(reason=[verdict for verdict, own in flawed.items() for _ in own])

    @property
    def remark(self) -> str:
        counts = [f"{len(own)} {verdict}" for verdict, own in self.flawed.items() if own and verdict not in self.wanted]
        return f"tiles left out: {', '.join(counts)}" if counts else ""


def list_tiles(survey: Survey, reader: TileReader, sink: TileSink | None = None) -> pd.DataFrame:
    """Every tissue tile, row by row, with its share of outlined tumour (NaN with no annotation)."""
    cells = reader.kept_cells(survey.tissue_cells(reader.grid), sink)
    if not len(cells):
        raise NoCall.of(NO_TILE_PROBLEM)
    tiles = reader.grid.table(cells)
    tumor = survey.tumor
    tiles["tumor_fraction"] = np.nan if tumor is None else cover_of_boxes(tumor, reader.grid.boxes(cells))
    return tiles.sort_values(["row", "col"], ignore_index=True)
