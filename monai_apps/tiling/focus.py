"""Measures how sharp tiles are: their detail at 1 µm over their contrast at 8 µm. Sharp H&E gives 0.4 to 1."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

# Contrast is measured between pixels that lie this far apart.
CONTRAST_LAG = 8
# About this many lines each way are enough to measure a tile.
LINE_COUNT = 12
# What JPEG leaves of the second difference in a smooth picture, in grey levels.
JPEG_NOISE = 1.0
# A picture with no more contrast than this, in grey levels, is flat and cannot be called blurred.
FLAT_CONTRAST = 1.5


def measure_focus(tiles: Sequence[np.ndarray], shrink: int = 1) -> np.ndarray:
    """Return the sharpness of tiles of one shape, on which `shrink` pixels are 1 µm.

    It is infinite for a tile that is too small or too flat to judge.
    """
    side = min(tiles[0].shape[:2]) // shrink
    lag = min(CONTRAST_LAG, side // 3)
    if lag < 1:
        return np.full(len(tiles), math.inf)
    lines = sample_lines(tiles, side, shrink)
    second_differences = np.diff(lines, n=2)
    coarse_differences = lines[..., lag:] - lines[..., :-lag]
    detail = np.sqrt(mean_square(second_differences))
    contrast = np.sqrt(mean_square(coarse_differences) / 2)  # A difference holds the variance of both its ends.
    sharpness = (detail - JPEG_NOISE).clip(min=0) / contrast.clip(min=FLAT_CONTRAST)
    return np.where(contrast > FLAT_CONTRAST, sharpness, math.inf)


def sample_lines(tiles: Sequence[np.ndarray], side: int, shrink: int) -> np.ndarray:
    """Return a few rows and columns of each tile, grey and shrunk to `side` pixels, as (tiles, lines, side)."""
    stride = max(1, side // LINE_COUNT)
    full_side = side * shrink
    # Each run of `shrink` pixels is viewed as one opaque item, since NumPy moves those far quicker than single bytes.
    run_type = f"V{3 * shrink}"
    row_bands = []
    column_bands = []
    for tile in tiles:
        packed = tile if tile.strides[1:] == (3, 1) else tile.copy()
        runs = packed[:full_side, :full_side].reshape(side, shrink, -1).view(run_type)
        row_bands.append(runs[::stride])
        column_bands.append(runs[..., ::stride])
    rows = np.array(row_bands).view(np.uint8).reshape(len(tiles), -1, full_side, 3)
    columns = np.array(column_bands).view(np.uint8).reshape(len(tiles), full_side, -1, 3)
    return np.concatenate([to_grey(rows, shrink), to_grey(columns, shrink).swapaxes(1, 2)], axis=1, dtype=np.float32)


def mean_square(values: np.ndarray) -> np.ndarray:
    """Return the mean square for each index of the first axis."""
    flat = values.reshape(len(values), -1)
    return np.vecdot(flat, flat) / flat.shape[1]


def to_grey(pictures: np.ndarray, shrink: int = 1) -> np.ndarray:
    """Return pictures (..., height, width, 3) in grey, made smaller by a `shrink` that divides their sides."""
    one_tall_picture = pictures.reshape(-1, *pictures.shape[-2:])
    grey = Image.fromarray(one_tall_picture).convert("L").reduce(shrink)
    return np.asarray(grey).reshape(*pictures.shape[:-3], -1, grey.width)
