"""Improving a rough map between two sections by matching blocks of their tissue, and measuring how well it fits.

A map is a 3 x 3 matrix that takes (x, y, 1) in the fixed picture to the moving one. Points and shifts are (x, y).
"""

from dataclasses import dataclass

import numpy as np
import shapely
from scipy import fft, ndimage
from scipy.spatial.distance import cdist

BLOCKS_ACROSS = 8
"""A block's side is the picture's length divided by this. Blocks overlap by half."""
SEARCH_REACH = 0.7
"""How far a block's match is sought, as a share of its side."""
SHIFT_TOLERANCE = 0.1
"""How far two blocks' shifts may differ and still agree, as a share of a block's side."""
ROUNDS = 8
ROBUST_FIT_STEPS = 5
MIN_BLOCKS = 12
MAX_STRETCH = 1.35


@dataclass(frozen=True)
class Alignment:
    """A map, and how well the tissue supports it. The defaults are those of a map that has no support."""

    matrix: np.ndarray
    blocks: int = 0
    """The number of blocks whose best match their neighbours confirm."""
    agreement: float = 0
    """Their share of the blocks that have tissue in both pictures."""
    spread: float = 0
    """The share of that tissue that lies among the confirmed blocks."""
    bend: float = 0
    """How far the confirmed blocks lie from where the map puts them: the median, in pixels."""


def translation(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def warp(moving: np.ndarray, matrix: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the moving picture, as the map lays it on a fixed picture of this shape."""
    rows_first = [1, 0, 2]
    return ndimage.affine_transform(moving, matrix[rows_first][:, rows_first], output_shape=shape[:2], order=1)


def refine(fixed: np.ndarray, moving: np.ndarray, matrix: np.ndarray) -> Alignment:
    """Improve a rough map between two pictures, which are 0 outside the tissue.

    Each round matches the blocks, and fits the map to those that are confirmed. What the map cannot follow is taken
    for bending of the section, and is undone before the next round, so that more blocks match.
    """
    side = max(fixed.shape) // BLOCKS_ACROSS
    pixel_positions = np.indices(fixed.shape)[::-1]
    bending = np.zeros(pixel_positions.shape)
    for round_number in range(ROUNDS):
        warped = warp(moving, matrix, fixed.shape)
        unbent = ndimage.map_coordinates(warped, (pixel_positions + bending)[::-1], order=1)
        all_centres, shifts = match_blocks(fixed, unbent, side)
        confirmed = confirmed_by_neighbours(all_centres, shifts, side)
        if confirmed.sum() < min(3 + 2 * round_number, MIN_BLOCKS):  # A true map gains blocks in every round.
            return Alignment(matrix)
        centres = all_centres[confirmed]
        matches = centres + shifts[confirmed]
        matches += field_at(bending, matches)
        correction, residuals = fit_correction(centres, matches - centres, side)
        matrix = matrix @ correction
        bending = smooth_field(centres, residuals, fixed.shape, sigma=side / 2)

    most_stretch, least_stretch = np.linalg.svd(matrix[:2, :2], compute_uv=False)
    if most_stretch > MAX_STRETCH or least_stretch < 1 / MAX_STRETCH:
        return Alignment(matrix)
    among_confirmed = shapely.MultiPoint(centres).convex_hull.buffer(side)
    return Alignment(
        matrix,
        blocks=confirmed.sum(),
        agreement=confirmed.mean(),
        spread=shapely.contains_xy(among_confirmed, *all_centres.T).mean(),
        bend=float(np.median(np.linalg.norm(residuals, axis=1))),
    )


def match_blocks(fixed: np.ndarray, moving: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre of each block that has tissue in both pictures, and the shift to its best match, or NaN."""
    height, width = fixed.shape
    tissue_in_both = (fixed != 0) & (moving != 0)
    corners = []
    for y in range(0, height - side + 1, side // 2):
        for x in range(0, width - side + 1, side // 2):
            if tissue_in_both[y : y + side, x : x + side].mean() > 0.5:
                corners.append((x, y))
    if not corners:
        return np.empty((0, 2)), np.empty((0, 2))

    reach = round(SEARCH_REACH * side)
    search_side = side + 2 * reach
    padded = np.pad(moving, reach).astype(np.float32)
    blocks = np.array([fixed[y : y + side, x : x + side] for x, y in corners], np.float32)
    search_areas = np.array([padded[y : y + search_side, x : x + search_side] for x, y in corners])
    fft_shape = (fft.next_fast_len(search_side, real=True),) * 2
    block_spectra = fft.rfft2(blocks, fft_shape)
    search_spectra = fft.rfft2(search_areas, fft_shape)
    shift_count = 2 * reach + 1
    correlations = fft.irfft2(block_spectra.conj() * search_spectra, fft_shape)[:, :shift_count, :shift_count]

    peak_rows, peak_cols = np.divmod(correlations.reshape(len(corners), -1).argmax(axis=1), shift_count)
    shifts = np.column_stack([peak_cols, peak_rows]) - reach
    centres = np.array(corners) + (side - 1) / 2
    # A best match at the very end of the search is no match.
    return centres, np.where(np.abs(shifts) < reach, shifts, np.nan)


def confirmed_by_neighbours(centres: np.ndarray, shifts: np.ndarray, side: int) -> np.ndarray:
    """Return for each block whether two adjoining blocks, which share no pixel with it, have about its shift.

    The blocks of a bent section pass. Those that match by chance do so once in a hundred.
    """
    distances = cdist(centres, centres, "chebyshev")
    adjoins = (distances >= side - 1) & (distances <= side + 1)
    agrees = cdist(shifts, shifts) <= SHIFT_TOLERANCE * side
    return (adjoins & agrees).sum(axis=1) >= 2


def fit_correction(centres: np.ndarray, shifts: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the affine map that best gives the blocks their shifts, and what is left of each shift."""
    middle = centres.mean(axis=0)
    block_rows = np.column_stack([centres - middle, np.ones(len(centres))])
    # Two more rows ask for no turn or stretch. They hold the map back where the blocks are too few to settle that.
    design = np.vstack([[[side, 0, 0], [0, side, 0]], block_rows])
    targets = np.vstack([np.zeros((2, 2)), shifts])
    weights = np.ones((len(design), 1))
    for _ in range(ROBUST_FIT_STEPS):  # Each step gives less weight to the blocks that the last one missed.
        coefficients = np.linalg.lstsq(design * weights, targets * weights)[0]
        misses = np.linalg.norm(design @ coefficients - targets, axis=1, keepdims=True)
        weights = 1 / np.hypot(1, misses / (0.25 * side))
    correction = np.eye(3) + np.vstack([coefficients.T, np.zeros(3)]) @ translation(*-middle)
    return correction, shifts - block_rows @ coefficients


def smooth_field(centres: np.ndarray, shifts: np.ndarray, shape: tuple[int, ...], sigma: float) -> np.ndarray:
    """Return a shift for each pixel, as (2, height, width), that follows `shifts` near the centres and fades beyond."""

    def gaussian_weights(length: int, positions: np.ndarray) -> np.ndarray:
        return np.exp(-(((np.arange(length)[:, None] - positions) / sigma) ** 2) / 2)

    height, width = shape
    across = gaussian_weights(width, centres[:, 0])
    down = gaussian_weights(height, centres[:, 1])
    weighted_sums = np.array([(down * component) @ across.T for component in shifts.T])
    return weighted_sums / (down @ across.T + 0.1)


def field_at(field: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the shift that a `smooth_field` has at each point."""
    rows_and_cols = points.T[::-1]
    return np.column_stack([ndimage.map_coordinates(part, rows_and_cols, order=1, mode="nearest") for part in field])
