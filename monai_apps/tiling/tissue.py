"""Where the tissue is, on an overview of the slide, so that glass is never decoded at full size."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely

from monai_apps.base.errors import NoCall, Problem, SlideError
from monai_apps.base.parallel import map_ahead
from monai_apps.slides.formats.decoders import CorruptPixels
from monai_apps.slides.slide import Slide
from monai_apps.tiling.glass import Glass, find_glass
from monai_apps.tiling.grid import Grid
from monai_apps.tiling.quality import ink_mask
from monai_apps.tiling.stain import pigment_density

# The long side: at least the first, if the slide has as many, and at most the second.
OVERVIEW_PX = (1200, 2048)
MIN_CHROMA = 10
# Generous, since it only decides which tiles are worth decoding.
MIN_OVERVIEW_TISSUE = 0.15
# Low, since melanin can hide most of a tumour's stain.
MIN_PINK_SHARE = 0.05
MAX_UNREADABLE_SHARE = 0.05
SMALLEST_RETRY_PX = 256
SAMPLED_PIXELS, FEW_SAMPLES = 50_000, 20
DARK = 40
CHECK_FILE = "check that this is the H&E section's scan"


@dataclass(frozen=True)
class Overview:
    """The whole slide, small. Made from the scan itself, never from its label or macro image."""

    pixels: np.ndarray
    tissue: np.ndarray
    step_x: float
    step_y: float
    level: int
    glass: Glass

    def likely_tissue(self, grid: Grid) -> np.ndarray:
        return grid.cover_by_mask(self.tissue, self.step_x, self.step_y) >= MIN_OVERVIEW_TISSUE

    def tissue_area_in(self, shape: shapely.Geometry) -> float:
        """In level-0 pixels."""
        every, steps = self.stride, (self.step_x, self.step_y)
        if shape.area < FEW_SAMPLES * every**2 * math.prod(steps):  # They could all miss it.
            parts = shapely.get_parts(shape)
            cols, rows = (shapely.get_coordinates(shapely.point_on_surface(parts)) // steps).astype(int).T
            return float(shapely.area(parts) @ self.tissue[rows, cols])
        rows, cols = np.nonzero(self.tissue[::every, ::every])
        inside = shapely.contains_xy(shape, (cols * every + 0.5) * self.step_x, (rows * every + 0.5) * self.step_y)
        return float(inside.sum() * every**2 * math.prod(steps))

    @property
    def tissue_area(self) -> float:
        return float(np.count_nonzero(self.tissue) * self.step_x * self.step_y)

    @cached_property
    def pigment(self) -> np.ndarray:
        return pigment_density(self.pixels)

    @cached_property
    def stride(self) -> int:
        """Every so many rows and columns hold enough tissue pixels to estimate a share."""
        return max(1, int((np.count_nonzero(self.tissue) / SAMPLED_PIXELS) ** 0.5))

    @cached_property
    def stain_problem(self) -> Problem | None:
        sample = np.s_[:: self.stride, :: self.stride]
        pixels = self.glass.whitened(np.ascontiguousarray(self.pixels[sample]))
        dark = (pixels.max(axis=-1) < DARK).mean() > 0.5
        colours = pixels[self.tissue[sample]]
        # Pen, and the grey edge of a coverslip, may cover far more than a biopsy does.
        stained = colours[(np.ptp(colours, axis=-1) >= MIN_CHROMA) & ~ink_mask(colours)]
        red, green, blue = stained.astype(np.int16).T
        pink = (red - green >= 3) & (blue - green >= 3) & (green >= 15)
        if pink.sum() > max(MIN_PINK_SHARE * len(stained), MIN_PINK_SHARE**2 * len(colours)):
            return None
        if dark:
            return Problem("not H&E, or scanned too dark: most of the slide is black, as in fluorescence", CHECK_FILE)
        if not len(colours):
            return Problem("no tissue found", "check that the scan covers the section")
        if np.ptp(pixels, axis=-1).max() < 3:
            return Problem("not H&E in its colours: the picture is grey", "scan or export it in colour")
        if not len(stained):
            return Problem(
                "no tissue found, or not H&E: all on the glass is grey, black, blue or green, as pen is", CHECK_FILE
            )
        return Problem(f"not H&E, or faded: {pink.mean():.0%} of what is stained is pink or purple", CHECK_FILE)

    def require_he_tissue(self) -> None:
        if self.stain_problem:
            raise NoCall.of(self.stain_problem)


def read_overview(slide: Slide) -> Overview:
    level = slide.level_for(max(slide.size) / OVERVIEW_PX[0])
    shrink = max(max(slide.size) / OVERVIEW_PX[1], float(slide.downsample(level).min()))
    width, height = (max(1, round(side / shrink)) for side in slide.size)
    steps = np.array([slide.width / width, slide.height / height] * 2)
    block = (slide.block_size(shrink) / shrink).astype(int).clip(1).tolist()
    pixels = np.empty((height, width, 3), np.uint8)
    unreadable = np.zeros((height, width), bool)
    smallest = max(1, int(SMALLEST_RETRY_PX * slide.downsample(level).min() / shrink))

    def fill(box: tuple[int, int, int, int]) -> None:
        left, top, right, bottom = box
        try:
            pixels[top:bottom, left:right] = slide.read(np.array([box]) * steps, (right - left, bottom - top), level)[0]
        except CorruptPixels:
            longest = max(right - left, bottom - top)
            if longest <= smallest:
                pixels[top:bottom, left:right] = 255
                unreadable[top:bottom, left:right] = True
            else:
                for part in split_box(box, *[(longest + 1) // 2] * 2):
                    fill(part)

    list(map_ahead(fill, split_box((0, 0, width, height), *block)))
    glass = find_glass(pixels)
    tissue = tissue_mask(glass.whitened(pixels))
    if unreadable.sum() > max(tissue.sum(), 1) / 2:
        raise SlideError(f"{unreadable.mean():.0%} of the slide does not decode", "copy or scan it again")
    # Unreadable parts stay candidates, so that their tiles are tried and counted.
    return Overview(pixels, tissue | unreadable, float(steps[0]), float(steps[1]), level, glass)


def split_box(box: tuple[int, int, int, int], wide: int, high: int) -> list[tuple[int, int, int, int]]:
    left, top, right, bottom = box
    corners = itertools.product(range(top, bottom, high), range(left, right, wide))
    return [(x, y, min(x + wide, right), min(y + high, bottom)) for y, x in corners]


def tissue_mask(pixels: np.ndarray) -> np.ndarray:
    """Coloured or dark, but not the pure black with which some scanners fill unscanned areas."""
    red, green, blue = np.moveaxis(pixels, -1, 0)
    brightest, darkest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    coloured = brightest - darkest >= MIN_CHROMA
    return (coloured | (brightest < 180)) & (brightest > 8)
