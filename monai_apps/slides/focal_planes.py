"""Finds the sharpest focal plane of a scan that has several."""

from collections.abc import Sequence

import numpy as np

from monai_apps.slides.formats.decoders import CorruptPixels
from monai_apps.slides.slide import Slide
from monai_apps.slides.tissue_map import map_tissue, square_around

# The planes are compared in this many squares, of this side, at this scale or else at the scan's coarser one.
SQUARE_COUNT = 24
SQUARE_PX = 128
SQUARE_MPP = 0.5


def find_sharpest_plane(planes: Sequence[Slide]) -> int:
    """Return the index of the plane that has the most fine detail in the same squares of tissue."""
    middle = planes[len(planes) // 2]
    tissue_map = map_tissue(middle)
    side = SQUARE_PX * max(1, SQUARE_MPP / middle.mpp)
    detail = np.zeros(len(planes))
    for point in tissue_map.sample_points(tissue_map.tissue, SQUARE_COUNT):
        try:
            squares = [plane.read(square_around(plane, point, side), (SQUARE_PX, SQUARE_PX))[0] for plane in planes]
        except CorruptPixels:
            continue
        detail += fine_detail(np.array(squares, float))
    return int(detail.argmax())


def fine_detail(squares: np.ndarray) -> np.ndarray:
    """Return the mean second difference of each square's green, down and across."""
    green = squares[..., 1]
    down = np.abs(np.diff(green, n=2, axis=1)).mean(axis=(1, 2))
    across = np.abs(np.diff(green, n=2, axis=2)).mean(axis=(1, 2))
    return down + across
