"""A slide's first look: its scale, tissue, and focus, and whether its outlines belong to it."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from monai_apps.base.errors import NoCall, Problem, SlideError, remarks
from monai_apps.base.parallel import map_ahead
from monai_apps.outlines.regions import Region, read_tumor
from monai_apps.slides.formats.decoders import CorruptPixels
from monai_apps.slides.pyramid import require_agreement
from monai_apps.slides.slide import Slide
from monai_apps.tiling.grid import Grid, Tiling, cells_of
from monai_apps.tiling.quality import focus, ink_mask, red_pen_share
from monai_apps.tiling.tissue import Overview, read_overview

MIN_SHARE_ON_SLIDE = 0.5
MIN_SHARE_ON_TISSUE, ALL_TISSUE = 0.1, 0.9
PATCHES, PATCH_UM = 32, 96
MAX_BLURRED_SHARE = 2 / 3


@dataclass(frozen=True)
class Survey:
    slide: Slide
    annotation: Path | None = None
    tumor_label: str | None = None
    stain_in_annotation: bool = False
    """The file also outlines what an antibody stains, which is no hole in the tumour."""
    found: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """What each TumorNet has made of this slide."""

    @cached_property
    def overview(self) -> Overview:
        overview = read_overview(self.slide)
        require_agreement(self.slide, overview)
        return overview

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

    def focus_problem(self, tiling: Tiling) -> Problem | None:
        whitened = map(self.overview.glass.whitened, self.patches)
        blurred = [focus(patch) < tiling.min_focus for patch in whitened if red_pen_share(patch, 1) < 0.25]
        if sum(blurred) > MAX_BLURRED_SHARE * len(blurred):
            return Problem(
                f"out of focus, or enlarged from a coarser scan: {np.mean(blurred):.0%} of the tissue is blurred",
                f"scan it again or, if it looks sharp, check its scale of {self.slide.mpp:.3g} µm per pixel",
            )
        return None

    def require_scorable(self, tiling: Tiling) -> None:
        self.overview.require_he_tissue()
        if problem := self.focus_problem(tiling):
            raise NoCall.of(problem)

    def tissue_cells(self, grid: Grid) -> np.ndarray:
        """The cells that are worth decoding. Raises `NoCall` for a blank slide, or one that is not H&E."""
        self.overview.require_he_tissue()
        return cells_of(self.overview.likely_tissue(grid))

    @property
    def tumor(self) -> shapely.Geometry | None:
        return self.outlined.shape if self.outlined else None

    @property
    def remark(self) -> str:
        """On how the slide's file and its outlines were read."""
        return remarks(self.slide.remark, self.outlined.remark if self.outlined else "")

    @cached_property
    def outlined(self) -> Region | None:
        """The tumour, if there is an annotation."""
        if self.annotation is None:
            return None
        overview, slide = self.overview, self.slide
        overview.require_he_tissue()
        region = read_tumor(self.annotation, self.tumor_label, slide, self.stain_in_annotation)
        on_slide = region.shape.intersection(shapely.box(0, 0, *slide.size))
        on_tissue = overview.tissue_area_in(on_slide) if on_slide.area else 0
        if on_slide.area < MIN_SHARE_ON_SLIDE * region.shape.area:
            if on_tissue >= ALL_TISSUE * overview.tissue_area:  # A frame round the whole slide.
                return replace(region, remark=remarks(region.remark, "the outline goes round the whole slide"))
            right, bottom = region.shape.bounds[2:]
            missed = (
                f"slide: it reaches {right:,.0f}, {bottom:,.0f} px on a slide of {slide.width:,} x {slide.height:,}"
            )
        # A loose line round scattered fragments is mostly glass, but it holds most of the tissue.
        elif on_tissue < MIN_SHARE_ON_TISSUE * on_slide.area and on_tissue < overview.tissue_area / 2:
            missed = f"tissue: {1 - on_tissue / on_slide.area:.0%} of it is glass"
        else:
            return region
        raise SlideError(
            remarks(f"the outline in {self.annotation.name} misses the {missed}", region.remark),
            "check that it was drawn on this scan, and is in its full-size pixels",
        )
