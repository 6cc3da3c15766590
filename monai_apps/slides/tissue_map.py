"""Reads a small picture of the whole slide and finds the tissue on it, so that glass is never decoded at full size."""

from dataclasses import dataclass

import numpy as np

from monai_apps.base.errors import SlideError
from monai_apps.base.parallel import map_ahead
from monai_apps.slides.formats.decoders import CorruptPixels
from monai_apps.slides.glass import Glass, find_glass
from monai_apps.slides.slide import Slide

Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""
# The long side of the picture: at least the first, if the slide has as many pixels, and at most the second.
OVERVIEW_PX = (1200, 2048)
# A box that does not decode is tried again in parts, down to this side in stored pixels.
SMALLEST_RETRY_PX = 256
# A pixel is coloured if its channels span this many grey levels.
MIN_CHROMA = 10
# A grey pixel is tissue if it is darker than this.
DARK_TISSUE_BELOW = 180
# Some scanners fill unscanned areas with pure black.
MAX_UNSCANNED_BLACK = 8


@dataclass(frozen=True, kw_only=True)
class TissueMap:
    """The whole slide, small, with its tissue. It is made from the scan itself, never from a label or macro image."""

    pixels: np.ndarray
    """The picture as scanned, uint8 (height, width, 3)."""
    tissue: np.ndarray
    """A mask over the picture."""
    step_x: float
    """The width of one of the picture's pixels, in level-0 pixels."""
    step_y: float
    level: int
    """The level that the picture was read from."""
    glass: Glass

    def sample_points(self, mask: np.ndarray, count: int) -> np.ndarray:
        """Return up to `count` level-0 points (x, y) from all over a mask of the picture, the same ones each time."""
        candidates = np.flatnonzero(mask)
        chosen = np.random.default_rng(0).choice(candidates, min(count, len(candidates)), replace=False)
        rows, cols = np.unravel_index(np.sort(chosen), mask.shape)
        return (np.column_stack([cols, rows]) + 0.5) * (self.step_x, self.step_y)


def map_tissue(slide: Slide) -> TissueMap:
    """Read the whole slide at a coarse level, and find its glass and its tissue."""
    reader = OverviewReader(slide)
    reader.read_all()
    glass = find_glass(reader.pixels)
    tissue = tissue_mask(glass.whiten(reader.pixels))
    unreadable = reader.unreadable
    if unreadable.sum() > max(tissue.sum(), 1) / 2:
        raise SlideError(f"{unreadable.mean():.0%} of the slide does not decode", "copy or scan it again")
    return TissueMap(
        pixels=reader.pixels,
        tissue=tissue | unreadable,  # Unreadable parts stay candidates, so that their tiles are tried and counted.
        step_x=reader.step_x,
        step_y=reader.step_y,
        level=reader.level,
        glass=glass,
    )


class OverviewReader:
    """Fills the small picture block by block, and marks the parts that do not decode."""

    def __init__(self, slide: Slide) -> None:
        self.slide = slide
        shortest_px, longest_px = OVERVIEW_PX
        self.level = slide.level_for(max(slide.size) / shortest_px)
        level_downsample = float(slide.downsample(self.level).min())
        self.shrink = max(max(slide.size) / longest_px, level_downsample)
        self.width = max(1, round(slide.width / self.shrink))
        self.height = max(1, round(slide.height / self.shrink))
        self.step_x = slide.width / self.width
        self.step_y = slide.height / self.height
        self.smallest_retry = max(1, int(SMALLEST_RETRY_PX * level_downsample / self.shrink))
        self.pixels = np.empty((self.height, self.width, 3), np.uint8)
        self.unreadable = np.zeros((self.height, self.width), bool)

    def read_all(self) -> None:
        block_size = self.slide.block_size(self.shrink) / self.shrink
        block_width, block_height = block_size.astype(int).clip(min=1).tolist()
        blocks = split_box((0, 0, self.width, self.height), block_width, block_height)
        list(map_ahead(self.read_box, blocks))

    def read_box(self, box: Box) -> None:
        """Fill one box of the picture. If it does not decode, try its parts, so that little is lost."""
        left, top, right, bottom = box
        size = (right - left, bottom - top)
        on_slide = np.array([box]) * (self.step_x, self.step_y, self.step_x, self.step_y)
        try:
            self.pixels[top:bottom, left:right] = self.slide.read(on_slide, size, self.level)[0]
        except CorruptPixels:
            if max(size) <= self.smallest_retry:
                self.pixels[top:bottom, left:right] = 255
                self.unreadable[top:bottom, left:right] = True
            else:
                half = (max(size) + 1) // 2
                for part in split_box(box, half, half):
                    self.read_box(part)


def split_box(box: Box, part_width: int, part_height: int) -> list[Box]:
    """Return the parts of a box row by row. Those at its right and bottom edges may be smaller."""
    left, top, right, bottom = box
    parts = []
    for y in range(top, bottom, part_height):
        for x in range(left, right, part_width):
            parts.append((x, y, min(x + part_width, right), min(y + part_height, bottom)))
    return parts


def tissue_mask(pixels: np.ndarray) -> np.ndarray:
    """Return which pixels are coloured or dark, but not the black of an unscanned area."""
    red, green, blue = np.moveaxis(pixels, -1, 0)
    brightest = np.maximum(np.maximum(red, green), blue)
    darkest = np.minimum(np.minimum(red, green), blue)
    coloured = brightest - darkest >= MIN_CHROMA
    return (coloured | (brightest < DARK_TISSUE_BELOW)) & (brightest > MAX_UNSCANNED_BLACK)


def square_around(slide: Slide, point: np.ndarray, side: float) -> np.ndarray:
    """Return, as boxes for `Slide.read`, one square that is centred on a point or else moved to lie on the slide."""
    last_corner = np.subtract(slide.size, side).clip(min=0)
    corner = np.clip(point - side / 2, 0, last_corner)
    return np.hstack([corner, corner + side])[None]
