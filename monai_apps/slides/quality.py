"""Which tiles are fit to score. They are judged on their stored pixels, whatever size a network wants them in."""

import math

import numpy as np
from PIL import Image

from monai_apps.slides.glass import Glass
from monai_apps.slides.grid import Tiling
from monai_apps.slides.resample import Block, Request
from monai_apps.slides.stain import STANDARD_GLASS

GOOD, GLASS, INK, BLURRED, UNREADABLE = "good", "glass", "inked", "blurred", "unreadable"
BACKGROUND_GREY = 220  # DeepPATH's rule
# Eosin that is too pale for DeepPATH's rule still takes this much more green than red; glass does not.
PALE_EOSIN = 15
# Wider than a nucleus, so that only solid colour can be ink.
INK_CELL_UM = 12
MAX_INK_SHARE = 0.1
# Wider than any heap of red cells that has no gap or nucleus in it.
RED_WINDOW_UM = 30
# In optical density: what red pen takes from the brightest light in a window, from the least red pixel, and on glass.
RED_IN_GAPS, RED_THROUGHOUT, RED_ON_GLASS = 0.75, 0.42, 0.15
# Melanin takes red as well, so a window's own darkness counts against it by this much.
DARKNESS_WEIGHT = 0.7
DENSITY = -np.log((np.arange(256, dtype=np.float32) + 4) / (STANDARD_GLASS + 4))
# In grey levels: what JPEG leaves of the second difference in a smooth picture, and the contrast of a flat one.
JPEG_NOISE, FEATURELESS = 1.0, 1.5
COARSE_LAG, FOCUS_LINES = 8, 12
SAMPLE_UM = 3


def background_fraction(tile: np.ndarray) -> float:
    """The papers' rule: the share of pixels with a grey value of 220 or more."""
    return float((np.asarray(Image.fromarray(tile).convert("L")) >= BACKGROUND_GREY).mean())


def is_tissue(tile: np.ndarray, sample: np.ndarray, max_background: float) -> bool:
    """A sample of the pixels settles all but close cases."""
    if (sample[..., 0].astype(np.int16) - sample[..., 1] >= PALE_EOSIN).mean() > 0.75:
        return True
    estimate = background_fraction(sample)
    return (estimate if abs(estimate - max_background) > 0.1 else background_fraction(tile)) <= max_background


def ink_mask(colours: np.ndarray) -> np.ndarray:
    """Green, blue and black pen among mean colours. Purple pen looks like haematoxylin."""
    red, green, blue = colours.reshape(-1, 3).T.astype(np.int16)
    brightest, darkest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    black = (brightest < 60) & (brightest - darkest < 16) & (red < 1.25 * blue + 2)
    # The thickest melanin is black too, but it is dark brown at its edges.
    brown = (red > 1.4 * blue + 2) & (red >= green) & (brightest < 90)
    navy = (blue - np.maximum(red, green) >= 90) | ((green > red) & (blue > 2 * green + 20))
    return (green - red >= 20) | navy | (black & (black.sum() > 4 * brown.sum()))


def red_pen_share(tile: np.ndarray, mpp: float) -> float:
    """Blood is as red as pen, but has pale gaps and purple nuclei in it. Pen lies over those too."""
    every = max(1, round(1 / mpp))
    density = DENSITY[tile[::every, ::every]]
    count = max(1, round(min(density.shape[:2]) * every * mpp / RED_WINDOW_UM))
    side = min(density.shape[:2]) // count
    windows = density[: count * side, : count * side].reshape(count, side, count, side, 3)
    red, green, blue = windows.transpose(4, 0, 2, 1, 3).reshape(3, count**2, -1)
    redness, darkness = np.minimum(green, blue) - red, DARKNESS_WEIGHT * red.min(1).clip(0)
    in_gaps = np.minimum(green.min(1), blue.min(1)) - red.min(1) - darkness > RED_IN_GAPS
    least = redness.min(1) - darkness
    thin = is_thin_red(red.mean(1), green.mean(1), blue.mean(1)) & (redness.std(1) < 0.1 * least)
    return float((in_gaps | (least > RED_THROUGHOUT) | thin).mean())


def is_thin_red(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """In optical density. Thin pen on glass is as pale as eosin, which takes far more green than blue."""
    return np.minimum(green, blue) - red > np.maximum(RED_ON_GLASS + DARKNESS_WEIGHT * red, 0.6 * (green - red))


def is_inked(tile: np.ndarray, cells: np.ndarray, mpp: float) -> bool:
    """`cells` are its mean colours, which rule out red pen on most tiles."""
    share = np.count_nonzero(ink_mask(cells)) / (count := cells.size // 3)
    red, green, blue = DENSITY[cells.reshape(-1, 3).T]
    reddish = (np.minimum(green, blue) - red > RED_THROUGHOUT + 0.1) | is_thin_red(red, green, blue)
    if share <= MAX_INK_SHARE < share + np.count_nonzero(reddish) / count:
        share += red_pen_share(tile, mpp)
    return bool(share > MAX_INK_SHARE)


def focus(tile: np.ndarray, shrink: int = 1) -> float:
    """Detail at one pixel over contrast at eight, once `shrink` has made a pixel 1 µm. Sharp H&E gives 0.4 to 1."""
    side = min(tile.shape[:2]) // shrink
    if (lag := min(COARSE_LAG, side // 3)) < 1:
        return math.inf
    # A few lines each way are enough, and this runs on every tile.
    chosen = (np.arange(0, side, max(1, side // FOCUS_LINES))[:, None] * shrink + np.arange(shrink)).ravel()
    cropped = tile[: side * shrink, : side * shrink]
    rows, cols = (
        np.asarray(Image.fromarray(strips).convert("L").reduce(shrink))
        for strips in (cropped[chosen], cropped.take(chosen, axis=1))
    )
    lines = np.concatenate([rows, cols.T], dtype=np.float32)
    fine, coarse = lines[:, 2:] + lines[:, :-2] - 2 * lines[:, 1:-1], lines[:, lag:] - lines[:, :-lag]
    detail, contrast = math.sqrt(np.vdot(fine, fine) / fine.size), math.sqrt(np.vdot(coarse, coarse) / coarse.size / 2)
    return max(0.0, detail - JPEG_NOISE) / contrast if contrast > FEATURELESS else math.inf


def judge(tile: np.ndarray, mpp: float, tiling: Tiling) -> str:
    every = max(1, min(round(SAMPLE_UM / mpp), len(tile) // 32))
    sample = tile[::every, ::every].copy()
    if not is_tissue(tile, sample, tiling.max_background):
        return GLASS
    cells = Image.fromarray(sample).reduce(max(1, round(INK_CELL_UM / mpp / every)))
    if is_inked(tile, np.asarray(cells), mpp):
        return INK
    return BLURRED if tiling.min_focus and focus(tile, max(1, round(1 / mpp))) < tiling.min_focus else GOOD


def screen(request: Request, tiling: Tiling, glass: Glass, wanted: tuple[str, ...]) -> tuple[list[str], np.ndarray]:
    """In a helper process: each box's verdict, and the pixels of those whose verdict is `wanted`."""
    block = Block(request)
    verdicts = [judge(glass.whitened(block.stored(n)), request.level_mpp, tiling) for n in range(len(request.boxes))]
    kept = np.flatnonzero(np.isin(verdicts, wanted))
    return verdicts, block.resampled(kept)
