"""A slide's first look: its scale, its tissue, and whether its outlines belong to it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely

from monai_apps.errors import SlideError
from monai_apps.slides.grid import Grid, cells_of
from monai_apps.slides.outlines import read_tumor
from monai_apps.slides.reader import Slide
from monai_apps.slides.tissue import Overview, read_overview

MIN_SHARE_ON_SLIDE = 0.5
MIN_SHARE_ON_TISSUE = 0.1


@dataclass(frozen=True)
class Survey:
    slide: Slide
    annotation: Path | None = None
    tumor_label: str | None = None

    @cached_property
    def overview(self) -> Overview:
        return read_overview(self.slide)

    def with_overview(self) -> "Survey":
        """Read the overview now, and not at its first use."""
        _ = self.overview
        return self

    def tissue_cells(self, grid: Grid, within: np.ndarray | None = None) -> np.ndarray:
        """The cells that are worth decoding. Raises `NoCall` for a blank slide, or one that is not H&E."""
        self.overview.require_he_tissue()
        likely = self.overview.likely_tissue(grid)
        return cells_of(likely if within is None else likely & within)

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
