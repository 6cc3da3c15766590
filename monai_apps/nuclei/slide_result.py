"""One slide's part of `melapath nuclei`: find its tumour, and measure its nuclei."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.ndimage import binary_dilation

from monai_apps.base.errors import NoCall, remarks
from monai_apps.cohort.entry import SlideEntry
from monai_apps.nuclei.cellprofiler import KINDS
from monai_apps.nuclei.figures import SampleTile, write_overlays
from monai_apps.nuclei.imported_segmenter import IMPORTED, ImportedNuclei
from monai_apps.nuclei.measurement import TILING, measure_slide, object_count, tile_regions, tile_window
from monai_apps.nuclei.object_files import GEOJSON_FILE
from monai_apps.nuclei.segmenter import Segmenter
from monai_apps.tiling.grid import Grid
from monai_apps.tiling.reader import NO_WHOLE_TILE, TileReader
from monai_apps.tiling.survey import Survey

if TYPE_CHECKING:
    from monai_apps.pipeline.tumor_finder import TumorFinder

OVERLAYS_FILE = "overlays.png"
SLIDE_FILES = (*(f"{kind}.csv" for kind in KINDS), GEOJSON_FILE, OVERLAYS_FILE)
OVERLAY_TILES = {"tumor": 4, "other": 2, "border": 1, "tissue": 6}
"""How many tiles of each region the overlays show."""
MIN_TILED_SHARE = 0.8
"""If whole tiles cover less of a picture than this, its row says so."""
BORDER_COVER = 0.01
"""A share of tumour that makes a tile `border`."""


class TumorCover(NamedTuple):
    """Where a slide's tumour is."""

    shares: np.ndarray | None
    """The share of tumour in each cell of the grid, or None if the tumour is not known."""
    source: str
    remark: str


@dataclass(frozen=True)
class SlideMeasurer:
    """Measures slides, with one way of finding the tumour and one of finding the nuclei."""

    tumornet: "TumorFinder | None"
    segmenter: Segmenter | None
    """With None, each slide's nuclei are read from the file in the manifest's `nuclei` column."""

    @property
    def method(self) -> dict[str, str | float | None]:
        """The columns that tell how the nuclei were found. Every result and both tables hold them."""
        if self.segmenter is None:
            return {"otsu_factor": None, "segmenter": IMPORTED}
        return {"otsu_factor": self.segmenter.otsu_factor, "segmenter": self.segmenter.name}

    def measure(self, entry: SlideEntry, folder: Path) -> dict[str, Any]:
        """Write the slide's files into `folder`. Return its `row` of slides.csv, and its `sums` for features.csv."""
        survey = entry.survey()
        reader = TileReader.for_survey(survey, TILING)
        survey.require_scorable(TILING)
        tumor = self.find_tumor(survey, reader.grid)
        notes = [tumor.remark]
        cells = survey.tissue_cells(reader.grid)
        segmenter = self.segmenter
        if segmenter is None:
            segmenter = ImportedNuclei(Path(str(entry.nuclei)), survey)
            notes.append(segmenter.remark)
            occupied = segmenter.cells_with_nuclei(cells, reader.grid.step)
            if len(occupied) < len(cells):
                notes.append(f"{len(cells) - len(occupied)} tiles hold no detection, and are left out")
            cells = occupied

        sums, cells = measure_slide(reader, cells, tumor.shares, segmenter, folder)
        if not len(cells):
            raise NoCall.of(NO_WHOLE_TILE)
        regions = tile_regions(tumor.shares, cells)
        samples = sample_tiles(reader, cells, regions, segmenter.margin)
        write_overlays(folder / OVERLAYS_FILE, entry.slide_id, samples, segmenter)

        tiled_share = reader.grid.cols * reader.grid.rows * reader.grid.step**2 / np.prod(survey.slide.size)
        if tiled_share < MIN_TILED_SHARE:
            notes.append(f"whole tiles cover only {tiled_share:.0%} of the picture")
        totals = pd.DataFrame(sums["nuclei"].values()).sum()
        if totals.get("brown"):
            notes.append(f"{totals.brown:.0f} brown objects were taken for pigment")
        counts = {kind: sum(map(object_count, by_region.values())) for kind, by_region in sums.items()}
        row = {
            "reason": remarks(*notes, reader.remark, survey.slide.remark),
            "tumor_from": tumor.source,
            "tiles": len(cells),
            "tumor_tiles": regions.count("tumor") if tumor.source else None,
            **counts,
            "lymphocyte_like": int(totals.lymphocytes) if "lymphocytes" in totals else None,
        }
        return {"row": row | self.method, "sums": sums, "synthetic": survey.slide.synthetic}

    def find_tumor(self, survey: Survey, grid: Grid) -> TumorCover:
        """Return the tumour from the slide's outlines, or else from the TumorNet."""
        if outlines := survey.outlined_region:
            return TumorCover(grid.cover_by_shape(outlines.shape), source="outlines", remark=outlines.remark)
        if self.tumornet is None:
            remark = "no outline and no TumorNet, so tumour is not told from other tissue"
            return TumorCover(None, source="", remark=remark)
        found = self.tumornet.find(survey)
        if found.objection:
            raise NoCall.of(found.objection)
        shares = found.cover(grid)
        # TumorNet passes over tiles that are less than half tumour, and those lie beside the ones that it finds.
        near_tumor = binary_dilation(shares > 0.5, np.ones((3, 3)))
        return TumorCover(
            np.maximum(shares, BORDER_COVER * near_tumor), source="tumornet", remark=str(found.remark or "")
        )


def sample_tiles(reader: TileReader, cells: np.ndarray, regions: list[str], margin: int) -> list[SampleTile]:
    """Return a few tiles of each region for the overlays. They are drawn at random, and are the same in every run."""
    order = np.random.default_rng(0).permutation(len(cells))
    regions_in_order = np.array(regions)[order]
    boxes = reader.grid.boxes(cells)
    samples = []
    for region, count in OVERLAY_TILES.items():
        for index in order[regions_in_order == region][:count]:
            pixels = reader.read(cells[[index]])[0]
            samples.append(SampleTile(region, tile_window(reader.slide, boxes[index], pixels, margin)))
    return samples
