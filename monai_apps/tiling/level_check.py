"""Checks that the levels of a pyramid show the same picture.

Tissue is found on a coarse level and scored on a fine one, so a misread level would lose tissue unseen.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageFilter

from monai_apps.base.errors import SlideError
from monai_apps.base.parallel import map_ahead
from monai_apps.slides.formats.decoders import CorruptPixels
from monai_apps.slides.slide import Slide
from monai_apps.slides.tissue_map import TissueMap, square_around

# How many windows are compared on tissue, and on glass.
TISSUE_WINDOWS = 5
GLASS_WINDOWS = 16
# The side of a window on tissue and on glass, in pixels of the coarser level.
WINDOW_PX = 64
GLASS_WINDOW_PX = 8
# A window that would span more than this on the finer level is made smaller, but no smaller than the second.
MAX_FINE_WINDOW_PX = 1536
MIN_WINDOW_PX = 24
# How far apart the two pictures may lie, in pixels of the coarser level.
SLACK_PX = 4
# In grey levels: the least contrast that can be matched, and the most by which mean colours may differ.
MIN_CONTRAST = 5
MAX_COLOUR_GAP = 35
MIN_CORRELATION = 0.5


def require_matching_levels(slide: Slide, tissue_map: TissueMap) -> None:
    """Raise `SlideError` if two levels differ on the tissue, or the overview's level hides tissue as glass."""
    on_tissue = tissue_map.sample_points(tissue_map.tissue, TISSUE_WINDOWS)
    for fine, coarse in pairwise(range(len(slide.levels))):
        ratio = (slide.downsample(coarse) / slide.downsample(fine)).max()
        side = int(min(WINDOW_PX, max(MIN_WINDOW_PX, MAX_FINE_WINDOW_PX / ratio)))
        if (slide.size / slide.downsample(coarse)).min() < side:
            break
        windows = read_windows(slide, on_tissue, side, fine=fine, coarse=coarse)
        matches = [windows_match(fine_window, coarse_window) for fine_window, coarse_window in windows]
        if matches.count(False) > max(1, matches.count(True)):
            raise mismatch_error(fine, coarse)
    if hides_tissue(slide, tissue_map):
        raise mismatch_error(0, tissue_map.level)


def mismatch_error(fine: int, coarse: int) -> SlideError:
    return SlideError(
        f"its levels {fine} and {coarse} do not show the same picture, so the pyramid is damaged or misread",
        "convert or export the slide again",
    )


def hides_tissue(slide: Slide, tissue_map: TissueMap) -> bool:
    """Return whether level 0 is dark where the overview shows glass, as it does if its level is blank in part."""
    level = tissue_map.level
    if level == 0 or min(slide.levels[level].size) < GLASS_WINDOW_PX:
        return False
    on_glass = tissue_map.sample_points(~tissue_map.tissue, GLASS_WINDOWS)
    windows = read_windows(slide, on_glass, GLASS_WINDOW_PX, fine=0, coarse=level)
    darker_count = sum(coarse.mean() - fine.mean() > MAX_COLOUR_GAP for fine, coarse in windows)
    return darker_count > 1


def read_windows(
    slide: Slide, points: np.ndarray, side: int, *, fine: int, coarse: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the square around each point as the fine level and as the coarse level show it, both `side` pixels wide."""

    def read_both(point: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        box = square_around(slide, point, side * slide.downsample(coarse).max())
        try:
            return slide.read(box, (side, side), fine)[0], slide.read(box, (side, side), coarse)[0]
        except CorruptPixels:  # Tiling counts these.
            return None

    for pair in map_ahead(read_both, points):
        if pair is not None:
            yield pair


def windows_match(fine: np.ndarray, coarse: np.ndarray) -> bool | None:
    """Return whether two windows show one picture, give or take `SLACK_PX`, or None if it is too plain to tell."""
    colour_gap = np.abs(fine.mean(axis=(0, 1)) - coarse.mean(axis=(0, 1))).max()
    if colour_gap > MAX_COLOUR_GAP:
        return False
    template = smooth_grey(fine)[SLACK_PX:-SLACK_PX, SLACK_PX:-SLACK_PX]
    # A row for each place that the template can take on the coarse window. The middle row is not shifted.
    shifts = sliding_window_view(smooth_grey(coarse), template.shape).reshape(-1, template.size)
    unshifted = shifts[len(shifts) // 2]
    if max(template.std(), unshifted.std()) < MIN_CONTRAST:
        return None
    covariance = (shifts - shifts.mean(axis=1, keepdims=True)) @ (template - template.mean()).ravel() / template.size
    correlation = covariance / (shifts.std(axis=1) * template.std() + 1e-3)
    return bool(correlation.max() >= MIN_CORRELATION)


def smooth_grey(pixels: np.ndarray) -> np.ndarray:
    """Return a blurred grey copy. Some pyramids take every other pixel, and so hold noise that an average does not."""
    return np.asarray(Image.fromarray(pixels).convert("L").filter(ImageFilter.GaussianBlur(1.5)), np.float32)
