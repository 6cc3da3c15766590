"""Which tiles are fit to score. They are judged on their stored pixels, whatever size a network wants them in."""

import math

import numpy as np
from PIL import Image

from monai_apps.slides.grid import Tiling
from monai_apps.slides.resample import Block, Request

GOOD, GLASS, INK, BLURRED, UNREADABLE = "good", "glass", "inked", "blurred", "unreadable"
BACKGROUND_GREY = 220  # DeepPATH's rule
# Eosin that is too pale for DeepPATH's rule still takes this much more green than red; glass does not.
PALE_EOSIN = 15
# Wider than a nucleus, so that only solid colour can be ink.
INK_CELL_UM = 12
MAX_INK_SHARE = 0.1
# In grey levels: what JPEG leaves of the second difference in a smooth picture, and the contrast of a flat one.
JPEG_NOISE, FEATURELESS = 1.0, 1.5
COARSE_LAG = 8


def background_fraction(tile: np.ndarray) -> float:
    """The papers' rule: the share of pixels with a grey value of 220 or more."""
    return float((np.asarray(Image.fromarray(tile).convert("L")) >= BACKGROUND_GREY).mean())


def is_tissue(tile: np.ndarray, max_background: float) -> bool:
    sample = tile[::4, ::4]
    if (sample[..., 0].astype(np.int16) - sample[..., 1] >= PALE_EOSIN).mean() > 0.75:
        return True
    # A sixteenth of the pixels settles all but close cases.
    estimate = background_fraction(sample)
    return (estimate if abs(estimate - max_background) > 0.1 else background_fraction(tile)) <= max_background


def ink_mask(colours: np.ndarray) -> np.ndarray:
    """Green, blue and black pen among mean colours. Red and purple pen look like blood and haematoxylin."""
    red, green, blue = np.moveaxis(colours.astype(np.int16), -1, 0)
    brightest, darkest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    black = (brightest < 60) & (brightest - darkest < 16) & (red < 1.25 * blue + 2)
    # The thickest melanin is black too, but it is dark brown at its edges.
    brown = (red > 1.4 * blue + 2) & (red >= green) & (brightest < 90)
    return (green - red >= 20) | (blue - np.maximum(red, green) >= 90) | (black & (black.sum() > 4 * brown.sum()))


def focus(image: Image.Image) -> float:
    """Detail at one pixel over contrast at eight, for a picture at about 1 µm per pixel. Sharp H&E gives 0.4 to 1."""
    grey = np.asarray(image.convert("L"), np.float32)
    lag = min(COARSE_LAG, min(grey.shape) // 3)
    if lag < 1:
        return math.inf
    # Every other line is enough, and this runs on every tile.
    lines = (grey[::2], grey[:, ::2].T)
    detail = math.sqrt(sum(np.square(np.diff(line, 2)).mean() for line in lines) / 2)
    contrast = math.sqrt(sum(np.square(line[:, lag:] - line[:, :-lag]).mean() for line in lines) / 4)
    return max(0.0, detail - JPEG_NOISE) / contrast if contrast > FEATURELESS else math.inf


def judge(tile: np.ndarray, mpp: float, tiling: Tiling) -> str:
    if not is_tissue(tile, tiling.max_background):
        return GLASS
    shrink = max(1, round(1 / mpp))
    image = Image.fromarray(tile).reduce(shrink)
    if ink_mask(np.asarray(image.reduce(max(1, round(INK_CELL_UM / mpp / shrink))))).mean() > MAX_INK_SHARE:
        return INK
    return BLURRED if tiling.min_focus and focus(image) < tiling.min_focus else GOOD


def screen(request: Request, tiling: Tiling, wanted: tuple[str, ...], resample: bool) -> tuple[list[str], np.ndarray]:
    """In a helper process: each box's verdict, and the pixels (or windows) of those whose verdict is `wanted`."""
    block = Block(request)
    verdicts = [judge(block.stored(number), request.level_mpp, tiling) for number in range(len(request.boxes))]
    kept = np.flatnonzero(np.isin(verdicts, wanted))
    return verdicts, block.resampled(kept) if resample else block.windows(kept)
