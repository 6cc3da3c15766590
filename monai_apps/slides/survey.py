"""A slide's first look: its scale, tissue, and focus, and whether its outlines belong to it."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from monai_apps.errors import NoCall, SlideError
from monai_apps.parallel import map_ahead
from monai_apps.slides.decoders import CorruptPixels
from monai_apps.slides.grid import Grid, Tiling, cells_of
from monai_apps.slides.outlines import read_tumor
from monai_apps.slides.quality import focus, ink_mask
from monai_apps.slides.reader import Slide
from monai_apps.slides.tissue import Overview, read_overview

MIN_SHARE_ON_SLIDE = 0.5
MIN_SHARE_ON_TISSUE = 0.1
PATCHES, PATCH_UM = 32, 96
MAX_BLURRED_SHARE = 2 / 3


@dataclass(frozen=True)
class Survey:
    slide: Slide
    annotation: Path | None = None
    tumor_label: str | None = None
    found: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """What each TumorNet has made of this slide."""

    @cached_property
    def overview(self) -> Overview:
        return read_overview(self.slide)

    def with_overview(self) -> "Survey":
        """Read the overview now, and not at its first use."""
        _ = self.overview
        return self

    @cached_property
    def patches(self) -> list[np.ndarray]:
        """Small squares of tissue at 1 µm per pixel, from all over the slide, the same whatever the model."""
        step, side = PATCH_UM / self.slide.mpp, max(1, round(PATCH_UM / max(1, self.slide.mpp)))
        grid = Grid(step=step, cols=int(self.slide.width // step), rows=int(self.slide.height // step))
        overview = self.overview
        cells = cells_of(grid.cover_by_mask(overview.tissue, overview.step_x, overview.step_y) > 0.5)
        boxes = grid.boxes(cells[np.linspace(0, len(cells) - 1, min(PATCHES, len(cells))).astype(int)])

        def read(box: np.ndarray) -> np.ndarray | None:
            with suppress(CorruptPixels):  # Tiling counts these.
                return self.slide.read(box[None], (side, side))[0]
            return None

        return [patch for patch in map_ahead(read, boxes) if patch is not None and ink_mask(patch).mean() < 0.25]

    def focus_problem(self, tiling: Tiling) -> str:
        blurred = [focus(patch) < tiling.min_focus for patch in self.patches]
        if sum(blurred) > MAX_BLURRED_SHARE * len(blurred):
            return f"out of focus: {np.mean(blurred):.0%} of the tissue is blurred; scan it again"
        return ""

    def require_scorable(self, tiling: Tiling) -> None:
        self.overview.require_he_tissue()
        if problem := self.focus_problem(tiling):
            raise NoCall(problem)

    def tissue_cells(self, grid: Grid) -> np.ndarray:
        """The cells that are worth decoding. Raises `NoCall` for a blank slide, or one that is not H&E."""
        self.overview.require_he_tissue()
        return cells_of(self.overview.likely_tissue(grid))

    @cached_property
    def tumor(self) -> shapely.Geometry | None:
        """The outlined tumour, if there is an annotation."""
        if self.annotation is None:
            return None
        self.overview.require_he_tissue()
        tumor = read_tumor(self.annotation, self.tumor_label, self.slide.bounds_origin)
        on_slide = tumor.intersection(shapely.box(0, 0, self.slide.width, self.slide.height)).area
        on_tissue = self.overview.tissue_area_in(tumor)
        # A loose line round scattered fragments is mostly glass, but it holds most of the tissue.
        loose = on_tissue >= self.overview.tissue_area / 2
        if on_slide < MIN_SHARE_ON_SLIDE * tumor.area:
            missed = "slide"
        elif on_tissue < MIN_SHARE_ON_TISSUE * on_slide and not loose:
            missed = "tissue"
        else:
            return tumor
        raise SlideError(
            f"the outline in {self.annotation.name} misses the {missed}: it is probably another slide's; "
            "check the manifest's annotation column"
        )
