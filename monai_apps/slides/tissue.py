"""Where the tissue is, on an overview of the slide, so that glass is never decoded at full size."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely

from monai_apps.errors import NoCall, SlideError
from monai_apps.parallel import map_ahead
from monai_apps.slides.decoders import CorruptPixels
from monai_apps.slides.grid import Grid
from monai_apps.slides.reader import Slide
from monai_apps.slides.stain import pigment_density

# The long side: at least the first, if the slide has as many, and at most the second.
OVERVIEW_PX = (1200, 2048)
MIN_CHROMA = 10
# Generous, since it only decides which tiles are worth decoding.
MIN_OVERVIEW_TISSUE = 0.15
# Low, since melanin can hide most of a tumour's stain.
MIN_PINK_SHARE = 0.05
MAX_UNREADABLE_SHARE = 0.05
SMALLEST_RETRY_PX = 256
SAMPLED_PIXELS = 50_000


@dataclass(frozen=True)
class Overview:
    """The whole slide, small. Made from the scan itself, never from its label or macro image."""

    pixels: np.ndarray
    tissue: np.ndarray
    step_x: float
    step_y: float

    def likely_tissue(self, grid: Grid) -> np.ndarray:
        return grid.cover_by_mask(self.tissue, self.step_x, self.step_y) >= MIN_OVERVIEW_TISSUE

    def tissue_area_in(self, shape: shapely.Geometry) -> float:
        """In level-0 pixels."""
        every = self.stride
        rows, cols = np.nonzero(self.tissue[::every, ::every])
        inside = shapely.contains_xy(shape, (cols * every + 0.5) * self.step_x, (rows * every + 0.5) * self.step_y)
        return float(inside.sum() * every**2 * self.step_x * self.step_y)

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

    def require_he_tissue(self) -> None:
        if not self.tissue.any():
            dark = (self.pixels.max(axis=-1) < 40).mean() > 0.5
            raise NoCall("not H&E: the slide is dark, as in fluorescence" if dark else "no tissue found")
        sample = np.s_[:: self.stride, :: self.stride]
        red, green, blue = self.pixels[sample][self.tissue[sample]].astype(np.int16).T
        pink = (red - green >= 3) & (blue - green >= 3) & (green >= 15)
        if pink.mean() < MIN_PINK_SHARE:
            raise NoCall("not H&E: nothing on the slide is pink or purple")


def read_overview(slide: Slide) -> Overview:
    level = slide.level_for(max(slide.levels[0]) / OVERVIEW_PX[0])
    shrink = max(max(slide.levels[0]) / OVERVIEW_PX[1], float(slide.downsample(level).min()))
    width, height = (max(1, round(side / shrink)) for side in slide.levels[0])
    steps = np.array([slide.width / width, slide.height / height] * 2)
    side = max(1, int(slide.block_side(shrink) / shrink))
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
                for part in split_box(box, (longest + 1) // 2):
                    fill(part)

    list(map_ahead(fill, split_box((0, 0, width, height), side)))
    tissue = tissue_mask(pixels)
    if unreadable.sum() > max(tissue.sum(), 1) / 2:
        raise SlideError(f"{unreadable.mean():.0%} of the slide does not decode; copy or scan it again")
    # Unreadable parts stay candidates, so that their tiles are tried and counted.
    return Overview(pixels, tissue | unreadable, float(steps[0]), float(steps[1]))


def split_box(box: tuple[int, int, int, int], side: int) -> list[tuple[int, int, int, int]]:
    left, top, right, bottom = box
    corners = itertools.product(range(top, bottom, side), range(left, right, side))
    return [(x, y, min(x + side, right), min(y + side, bottom)) for y, x in corners]


def tissue_mask(pixels: np.ndarray) -> np.ndarray:
    """Coloured or dark, but not the pure black with which some scanners fill unscanned areas."""
    red, green, blue = np.moveaxis(pixels, -1, 0)
    brightest, darkest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    coloured = brightest - darkest >= MIN_CHROMA
    return (coloured | (brightest < 180)) & (brightest > 8)
