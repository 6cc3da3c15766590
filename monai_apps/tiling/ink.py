"""Finds marker pen on tiles. Green, blue and black pen are known by colour; red pen must be told from blood.

Purple pen looks like haematoxylin, and is not found.
"""

import math
from collections.abc import Sequence

import numpy as np

from monai_apps.slides.glass import WHITE_GLASS

# Colours are averaged over squares of this side. It is wider than a nucleus, so that only solid colour can be ink.
INK_SQUARE_UM = 12
# A tile is inked if pen covers more of it than this.
MAX_INK_SHARE = 0.1
# Red pen is judged in windows that are wider than any heap of red cells with no gap or nucleus in it.
RED_WINDOW_UM = 30
# The least redness of pen, in optical density: in a window's brightest light, in its least red pixel, and on glass.
RED_IN_GAPS = 0.75
RED_THROUGHOUT = 0.42
RED_ON_GLASS = 0.15
# Melanin takes red as well, so a window's darkness counts against its redness by this much.
DARKNESS_WEIGHT = 0.7
# The optical density of each grey level, against white glass.
DENSITY = -np.log((np.arange(256, dtype=np.float32) + 4) / (WHITE_GLASS + 4))


def are_inked(tiles: Sequence[np.ndarray], square_colours: np.ndarray, mpp: float) -> np.ndarray:
    """Return which tiles have too much pen on them. `square_colours` are their `mean_colours`."""
    ink_shares = is_ink(square_colours).mean(axis=-1)
    # Looking for red pen is slow, and the mean colours rule it out on most tiles.
    red, green, blue = DENSITY.take(square_colours)
    reddish = (redness(red, green, blue) > RED_THROUGHOUT + 0.1) | is_thin_red(red, green, blue)
    undecided = (ink_shares <= MAX_INK_SHARE) & (ink_shares + reddish.mean(axis=-1) > MAX_INK_SHARE)
    for index in np.flatnonzero(undecided).tolist():
        ink_shares[index] += red_pen_share(tiles[index], mpp)
    return ink_shares > MAX_INK_SHARE


def mean_colours(samples: np.ndarray, side: int) -> np.ndarray:
    """Average (3, tiles, height, width) over squares of `side` pixels, and return uint8 (3, tiles, squares)."""
    _, tile_count, height, width = samples.shape
    means = averaging_matrix(height, side).T @ samples.astype(np.float32) @ averaging_matrix(width, side)
    return (means + 0.5).astype(np.uint8).reshape(3, tile_count, -1)


def averaging_matrix(length: int, run: int) -> np.ndarray:
    """Return a (length, runs) matrix that averages each `run` consecutive values. The last run may be shorter."""
    membership = np.eye(math.ceil(length / run), dtype=np.float32).repeat(run, axis=0)[:length]
    return membership / membership.sum(axis=0)


def ink_mask(pixels: np.ndarray) -> np.ndarray:
    """Return a flat mask of the green, blue and black pen among pixels of any shape (..., 3)."""
    return is_ink(pixels.reshape(-1, 3).T)


def is_ink(colours: np.ndarray) -> np.ndarray:
    """Return which colours are green, blue or black pen. They are (3, ..., places), with one picture's places last."""
    red, green, blue = colours.astype(np.int16)
    brightest = np.maximum(np.maximum(red, green), blue)
    darkest = np.minimum(np.minimum(red, green), blue)
    green_pen = green - red >= 20
    blue_pen = (blue - np.maximum(red, green) >= 90) | ((green > red) & (blue > 2 * green + 20))
    black = (brightest < 60) & (brightest - darkest < 16) & (4 * red < 5 * blue + 8)
    # The thickest melanin is black too, but it is dark brown at its edges.
    dark_brown = (5 * red > 7 * blue + 10) & (red >= green) & (brightest < 90)
    black_is_pen = black.sum(axis=-1) > 4 * dark_brown.sum(axis=-1)
    return green_pen | blue_pen | (black & black_is_pen[..., None])


def red_pen_share(tile: np.ndarray, mpp: float) -> float:
    """Return the share of a tile's windows that lie under red pen.

    Blood is as red as pen, but has pale gaps and purple nuclei in it. Pen lies over those too.
    """
    red, green, blue = window_densities(tile, mpp)
    darkness = DARKNESS_WEIGHT * red.min(axis=1).clip(min=0)
    # The least density is the brightest light, which comes through the gaps.
    red_in_gaps = redness(red.min(axis=1), green.min(axis=1), blue.min(axis=1)) - darkness > RED_IN_GAPS
    pixel_redness = redness(red, green, blue)
    least_redness = pixel_redness.min(axis=1) - darkness
    red_throughout = least_redness > RED_THROUGHOUT
    is_even = pixel_redness.std(axis=1) < 0.1 * least_redness
    red_on_glass = is_thin_red(red.mean(axis=1), green.mean(axis=1), blue.mean(axis=1)) & is_even
    return float((red_in_gaps | red_throughout | red_on_glass).mean())


def window_densities(tile: np.ndarray, mpp: float) -> np.ndarray:
    """Return a tile's optical densities at about 1 µm per pixel, as (3, windows, pixels)."""
    stride = max(1, round(1 / mpp))
    density = DENSITY[tile[::stride, ::stride]]
    tile_side = min(density.shape[:2])
    count = max(1, round(tile_side * stride * mpp / RED_WINDOW_UM))
    side = tile_side // count
    windows = density[: count * side, : count * side].reshape(count, side, count, side, 3)
    return windows.transpose(4, 0, 2, 1, 3).reshape(3, count**2, -1)


def redness(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """Return by how much both green and blue are absorbed more than red, given the three optical densities."""
    return np.minimum(green, blue) - red


def is_thin_red(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """Return which optical densities are thin pen on glass. Eosin is as pale, but takes far more green than blue."""
    return redness(red, green, blue) > np.maximum(RED_ON_GLASS + DARKNESS_WEIGHT * red, 0.6 * (green - red))
