"""What a slide's overview tells of its tissue: which tiles may hold some, its area, and whether it is H&E."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely

from monai_apps.base.errors import NoCall, Problem
from monai_apps.slides.slide import Slide
from monai_apps.slides.tissue_map import MIN_CHROMA, TissueMap, map_tissue
from monai_apps.tiling.grid import Grid
from monai_apps.tiling.ink import ink_mask
from monai_apps.tiling.stain import pigment_density

# The least share of tissue in a tile. It is generous, since it only decides which tiles are worth decoding.
MIN_OVERVIEW_TISSUE = 0.15
# The least share of the stained pixels that are pink or purple. It is low, since melanin can hide most of the stain.
MIN_PINK_SHARE = 0.05
# About this many tissue pixels are enough to estimate a share.
SAMPLED_PIXELS = 50_000
# A shape that would hold fewer of those samples than this could be missed by them all.
FEW_SAMPLES = 20
# In grey levels: a pixel whose channels are all below the first is black, and a picture with less chroma than the
# second is grey.
BLACK_BELOW = 40
GREY_CHROMA_BELOW = 3
CHECK_FILE = "check that this is the H&E section's scan"


@dataclass(frozen=True, kw_only=True)
class Overview(TissueMap):
    """A slide's tissue map, with the measures that tiling takes of it. Areas are in level-0 pixels."""

    def likely_tissue(self, grid: Grid) -> np.ndarray:
        """Return a mask over the grid, of the tiles that are worth decoding."""
        return grid.cover_by_mask(self.tissue, self.step_x, self.step_y) >= MIN_OVERVIEW_TISSUE

    @property
    def tissue_area(self) -> float:
        return float(np.count_nonzero(self.tissue) * self.step_x * self.step_y)

    def tissue_area_in(self, shape: shapely.Geometry) -> float:
        """Estimate the area of the tissue inside a shape."""
        stride = self.stride
        pixel_area = self.step_x * self.step_y
        if shape.area < FEW_SAMPLES * stride**2 * pixel_area:
            # Each part of a small shape is judged by one point inside it.
            parts = shapely.get_parts(shape)
            points = shapely.get_coordinates(shapely.point_on_surface(parts))
            cols, rows = (points // (self.step_x, self.step_y)).astype(int).T
            return float(shapely.area(parts) @ self.tissue[rows, cols])
        rows, cols = np.nonzero(self.tissue[::stride, ::stride])
        inside = shapely.contains_xy(shape, (cols * stride + 0.5) * self.step_x, (rows * stride + 0.5) * self.step_y)
        return float(inside.sum() * stride**2 * pixel_area)

    @cached_property
    def stride(self) -> int:
        """The step between rows, and between columns, that leaves about `SAMPLED_PIXELS` of tissue."""
        return max(1, int((np.count_nonzero(self.tissue) / SAMPLED_PIXELS) ** 0.5))

    @cached_property
    def pigment(self) -> np.ndarray:
        """The optical density of melanin in each pixel."""
        return pigment_density(self.pixels)

    @cached_property
    def stain_problem(self) -> Problem | None:
        """Why the slide shows no H&E tissue, or None if it does."""
        sample = np.s_[:: self.stride, :: self.stride]
        pixels = self.glass.whiten(np.ascontiguousarray(self.pixels[sample]))
        return find_stain_problem(pixels, tissue=self.tissue[sample])

    def require_he_tissue(self) -> None:
        """Raise `NoCall` for a slide that is blank, or is not H&E."""
        if self.stain_problem:
            raise NoCall.of(self.stain_problem)


def read_overview(slide: Slide) -> Overview:
    return Overview(**vars(map_tissue(slide)))


def find_stain_problem(pixels: np.ndarray, tissue: np.ndarray) -> Problem | None:
    """Return the likeliest reason why too little of a picture's tissue is pink or purple, or None if enough is."""
    colours = pixels[tissue]
    # Pen, and the grey edge of a coverslip, may cover far more than a biopsy does.
    stained = colours[(np.ptp(colours, axis=-1) >= MIN_CHROMA) & ~ink_mask(colours)]
    pink = is_pink_or_purple(stained)
    if pink.sum() > max(MIN_PINK_SHARE * len(stained), MIN_PINK_SHARE**2 * len(colours)):
        return None

    black_share = (pixels.max(axis=-1) < BLACK_BELOW).mean()
    if black_share > 0.5:
        return Problem("not H&E, or scanned too dark: most of the slide is black, as in fluorescence", CHECK_FILE)
    if len(colours) == 0:
        return Problem("no tissue found", "check that the scan covers the section")
    if np.ptp(pixels, axis=-1).max() < GREY_CHROMA_BELOW:
        return Problem("not H&E in its colours: the picture is grey", "scan or export it in colour")
    if len(stained) == 0:
        cause = "no tissue found, or not H&E: all on the glass is grey, black, blue or green, as pen is"
        return Problem(cause, CHECK_FILE)
    return Problem(f"not H&E, or faded: {pink.mean():.0%} of what is stained is pink or purple", CHECK_FILE)


def is_pink_or_purple(colours: np.ndarray) -> np.ndarray:
    """Return which of (n, 3) colours have less green than red and blue, without being nearly black in green."""
    red, green, blue = colours.astype(np.int16).T
    return (red - green >= 3) & (blue - green >= 3) & (green >= 15)
