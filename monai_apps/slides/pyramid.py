"""What only a slide's pixels can tell: whether its levels show one picture, and which focal plane is sharp."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageFilter

from monai_apps.base.errors import SlideError
from monai_apps.base.parallel import map_ahead
from monai_apps.slides.formats.decoders import CorruptPixels
from monai_apps.slides.slide import Slide
from monai_apps.tiling.tissue import Overview, read_overview

TISSUE_SPOTS, GLASS_SPOTS, FOCUS_SPOTS = 5, 16, 24
# In pixels of the coarser level: the square that is compared, and how far apart the two may lie.
WINDOW_PX, SLACK_PX = 64, 4
SMALLEST_WINDOW_PX, MAX_FINE_PX = 24, 1536
# In grey levels.
MIN_CONTRAST, MAX_COLOUR_GAP = 5, 35
MIN_CORRELATION = 0.5
FOCUS_UM, FOCUS_PX = 0.5, 128


def spots(overview: Overview, wanted: np.ndarray, count: int) -> np.ndarray:
    """Level-0 points from all over the wanted part of the overview."""
    places = np.flatnonzero(wanted)
    chosen = np.sort(np.random.default_rng(0).choice(places, min(count, len(places)), replace=False))
    return (np.column_stack(np.unravel_index(chosen, wanted.shape)[::-1]) + 0.5) * (overview.step_x, overview.step_y)


def square(slide: Slide, spot: np.ndarray, side: float) -> np.ndarray:
    corner = np.clip(spot - side / 2, 0, np.subtract(slide.size, side).clip(0))
    return np.hstack([corner, corner + side])[None]


def smooth(pixels: np.ndarray) -> np.ndarray:
    """Some pyramids take every other pixel, and so hold noise that an average does not."""
    return np.asarray(Image.fromarray(pixels).convert("L").filter(ImageFilter.GaussianBlur(1.5)), np.float32)


def differ_in_colour(fine: np.ndarray, coarse: np.ndarray) -> bool:
    return bool(np.abs(fine.mean((0, 1)) - coarse.mean((0, 1))).max() > MAX_COLOUR_GAP)


def disagree(fine: np.ndarray, coarse: np.ndarray) -> bool | None:
    """None where the picture is too plain to tell."""
    if differ_in_colour(fine, coarse):
        return True
    template = smooth(fine)[SLACK_PX:-SLACK_PX, SLACK_PX:-SLACK_PX]
    shifted = sliding_window_view(smooth(coarse), template.shape).reshape(-1, template.size)
    if max(template.std(), shifted[len(shifted) // 2].std()) < MIN_CONTRAST:
        return None
    covariance = (shifted - shifted.mean(1, keepdims=True)) @ (template - template.mean()).ravel() / template.size
    return bool((covariance / (shifted.std(1) * template.std() + 1e-3)).max() < MIN_CORRELATION)


def both(slide: Slide, spot: np.ndarray, side: int, levels: tuple[int, int]) -> list[np.ndarray]:
    box = square(slide, spot, side * slide.downsample(levels[1]).max())
    with suppress(CorruptPixels):  # Tiling counts these.
        return [slide.read(box, (side, side), level)[0] for level in levels]
    return []


def require_agreement(slide: Slide, overview: Overview) -> None:
    """Tissue is found on a coarse level and scored on a fine one, so a misread level would lose it unseen."""

    def refusal(fine: int, coarse: int) -> SlideError:
        return SlideError(
            f"its levels {fine} and {coarse} do not show the same picture, so the pyramid is damaged or misread",
            "convert or export the slide again",
        )

    on_tissue = spots(overview, overview.tissue, TISSUE_SPOTS)
    for fine, coarse in pairwise(range(len(slide.levels))):
        ratio = (slide.downsample(coarse) / slide.downsample(fine)).max()
        side = int(min(WINDOW_PX, max(SMALLEST_WINDOW_PX, MAX_FINE_PX / ratio)))
        if (slide.size / slide.downsample(coarse)).min() < side:
            break
        pairs = map_ahead(lambda spot, side=side, levels=(fine, coarse): both(slide, spot, side, levels), on_tissue)  # type: ignore[misc]
        verdicts = [disagree(*pair) for pair in pairs if pair]
        if verdicts.count(True) > max(1, verdicts.count(False)):
            raise refusal(fine, coarse)
    # A level that is blank, or that was written only in part, is brighter than the tissue.
    if overview.level and min(slide.levels[overview.level].size) >= 2 * SLACK_PX:
        on_glass = spots(overview, ~overview.tissue, GLASS_SPOTS)
        pairs = map_ahead(lambda spot: both(slide, spot, 2 * SLACK_PX, (0, overview.level)), on_glass)
        if sum(pair[1].mean() - pair[0].mean() > MAX_COLOUR_GAP for pair in pairs if pair) > 1:
            raise refusal(0, overview.level)


def sharpest(planes: Sequence[Slide]) -> int:
    """By the fine detail in the same squares of tissue."""
    overview = read_overview(middle := planes[len(planes) // 2])
    side = FOCUS_PX * max(1, FOCUS_UM / middle.mpp)
    detail = np.zeros(len(planes))
    for spot in spots(overview, overview.tissue, FOCUS_SPOTS):
        with suppress(CorruptPixels):
            green = np.array([one.read(square(one, spot, side), (FOCUS_PX,) * 2)[0, ..., 1] for one in planes], float)
            detail += sum(np.abs(np.diff(green, 2, axis)).mean((1, 2)) for axis in (1, 2))
    return int(detail.argmax())
