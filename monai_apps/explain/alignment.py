"""The affine map between two pictures of neighbouring sections, at any rotation and perhaps mirrored.

A map is a 3 x 3 matrix that takes (x, y, 1) in the fixed picture to the moving one. Pictures are stain densities.
"""

from dataclasses import dataclass

import numpy as np
import shapely
from scipy import fft, ndimage
from scipy.spatial.distance import cdist

from monai_apps.base.errors import SlideError

ANGLE_STEP = 4
CANDIDATES = 5
MAX_STRETCH = 1.35
# Blocks are an eighth of the picture wide, and overlap by half. The rest are shares of a block's side.
BLOCKS = 8
REACH, TOLERANCE = 0.7, 0.1
TURNS = 8
TISSUE, NOISE = 0.15, 0.02
GAP = 10
"""In pixels. Gaps of up to twice this are part of the tissue."""
MIN_BLOCKS, MIN_AGREEMENT, MIN_SPREAD = 12, 0.4, 0.6
MAX_RIVAL = 0.8
BY_HAND = "check that these are neighbouring sections and that both scales are right, or outline on the H&E slide"


@dataclass(frozen=True)
class Alignment:
    matrix: np.ndarray
    agreement: float = 0
    """The share of blocks, of those with tissue in both, whose best match their neighbours bear out."""
    spread: float = 0
    """The share of that tissue that lies among those blocks."""
    blocks: int = 0
    bend: float = 0
    """How far they lie from where the map puts them: the median, in pixels."""


def shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def warp(moving: np.ndarray, matrix: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    rows_first = [1, 0, 2]
    return ndimage.affine_transform(moving, matrix[rows_first][:, rows_first], output_shape=shape[:2], order=1)


def band_pass(image: np.ndarray, fine: float, coarse: float) -> np.ndarray:
    return ndimage.gaussian_filter(image, fine) - ndimage.gaussian_filter(image, coarse, mode="constant")


def structure(image: np.ndarray, fine: float) -> np.ndarray:
    """Detail within the tissue, as strong where the stain is weak as elsewhere. 0 on glass, and an edge is none."""
    stained = ndimage.uniform_filter(image, 3) > TISSUE
    tissue = ndimage.binary_erosion(
        ndimage.binary_closing(np.pad(stained, GAP), iterations=GAP)[GAP:-GAP, GAP:-GAP], iterations=3
    )

    def mean(values: np.ndarray, reach: float, within: np.ndarray = tissue) -> np.ndarray:
        return ndimage.gaussian_filter(values * within, reach) / (ndimage.gaussian_filter(1.0 * within, reach) + 1e-6)

    # What an antibody marks is not in the H&E. Gaps and pale places are in both.
    image = np.minimum(image, mean(image, 2 * GAP, stained))
    detail = mean(image, fine) - mean(image, 5 * fine)
    return (tissue * detail / np.sqrt(mean(detail**2, 10 * fine) + NOISE**2)).clip(-2.5, 2.5)


def coarse_maps(pictures: list[np.ndarray], shrink: float) -> list[np.ndarray]:
    """The best rigid maps over every angle and shift, for pictures with no detail finer than `shrink`."""
    smaller = np.diag([shrink, shrink, 1])
    small_fixed, small_moving = (
        warp(image, smaller, tuple(int(side / shrink) for side in image.shape)) for image in pictures
    )
    side = int(np.hypot(*small_moving.shape)) + 1
    padded = [fft.next_fast_len(side + length, real=True) for length in small_fixed.shape]
    spectrum, centre = fft.rfft2(small_fixed, padded).conj(), np.array(small_moving.shape[::-1]) / 2
    angles, peaks = np.radians(np.arange(0, 360, ANGLE_STEP)), []
    for mirror in (1, -1):
        tried = []
        for cos, sin in zip(np.cos(angles), np.sin(angles), strict=True):
            turn = np.array([[mirror * cos, -sin, 0], [mirror * sin, cos, 0], [0, 0, 1]])
            turn = shift(*centre) @ turn @ shift(-side / 2, -side / 2)
            scores = fft.irfft2(spectrum * fft.rfft2(warp(small_moving, turn, (side, side)), padded), padded)
            best = np.array(np.unravel_index(scores.argmax(), scores.shape))
            y, x = np.where(best >= side, best - padded, best)
            tried.append((scores.max(), smaller @ turn @ shift(x, y) @ np.linalg.inv(smaller)))
        heights = np.array([height for height, _ in tried])
        peaks += [tried[n] for n in np.flatnonzero(heights == ndimage.maximum_filter1d(heights, 9, mode="wrap"))]
    return [matrix for _, matrix in sorted(peaks, key=lambda peak: -peak[0])[:CANDIDATES]]


def block_matches(fixed: np.ndarray, moving: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """The centre of each block that has tissue in both, and the shift to its best match. Both are (x, y)."""
    reach, both = round(REACH * side), (fixed != 0) & (moving != 0)
    corners = [
        (top, left)
        for top in range(0, len(fixed) - side + 1, side // 2)
        for left in range(0, fixed.shape[1] - side + 1, side // 2)
        if both[top : top + side, left : left + side].mean() > 0.5
    ]
    if not corners:
        return np.empty((0, 2)), np.empty((0, 2))
    wide, padded = side + 2 * reach, np.pad(moving, reach).astype(np.float32)
    size = (fft.next_fast_len(wide, real=True),) * 2
    ours = fft.rfft2(np.array([fixed[y : y + side, x : x + side] for y, x in corners], np.float32), size)
    theirs = fft.rfft2([padded[y : y + wide, x : x + wide] for y, x in corners], size)
    scores = fft.irfft2(ours.conj() * theirs, size)[:, : 2 * reach + 1, : 2 * reach + 1]
    shifts = np.column_stack(np.divmod(scores.reshape(len(corners), -1).argmax(1), 2 * reach + 1)) - reach
    # A best match at the end of the search is none.
    return np.array(corners)[:, ::-1] + (side - 1) / 2, np.where(np.abs(shifts) < reach, shifts, np.nan)[:, ::-1]


def borne_out(centres: np.ndarray, shifts: np.ndarray, side: int) -> np.ndarray:
    """By two near blocks that share no pixel with it. A bent section passes, and chance does so once in a hundred."""
    apart = cdist(centres, centres, "chebyshev")
    near = (apart >= side - 1) & (apart <= side + 1)
    return (near & (cdist(shifts, shifts) <= TOLERANCE * side)).sum(1) >= 2


def bends(centres: np.ndarray, misses: np.ndarray, shape: tuple[int, ...], reach: float) -> np.ndarray:
    """A smooth field of (x, y) that follows `misses` near the centres, and fades far from them."""
    across, down = (
        np.exp(-(((np.arange(n)[:, None] - own) / reach) ** 2) / 2)
        for n, own in zip(shape[::-1], centres.T, strict=True)
    )
    return np.array([(down * own) @ across.T for own in misses.T]) / (down @ across.T + 0.1)


def refine(fixed: np.ndarray, moving: np.ndarray, matrix: np.ndarray) -> Alignment:
    """Fit the map to the blocks that are borne out, unbend the section by what is left, and seek them again."""
    side, places = max(fixed.shape) // BLOCKS, np.indices(fixed.shape)[::-1]
    field = np.zeros(places.shape)
    for turn in range(TURNS):
        unbent = ndimage.map_coordinates(warp(moving, matrix, fixed.shape), (places + field)[::-1], order=1)
        centres, shifts = block_matches(fixed, unbent, side)
        good = borne_out(centres, shifts, side)
        if good.sum() < min(3 + 2 * turn, MIN_BLOCKS):
            return Alignment(matrix)
        found = centres[good] + shifts[good]
        found += np.column_stack(
            [ndimage.map_coordinates(own, found.T[::-1], order=1, mode="nearest") for own in field]
        )
        # The first rows hold the map back where the blocks are too few to turn or stretch it.
        middle = centres[good].mean(0)
        design = np.vstack(
            [[[side, 0, 0], [0, side, 0]], np.column_stack([centres[good] - middle, np.ones(good.sum())])]
        )
        wanted, weights = np.vstack([np.zeros((2, 2)), found - centres[good]]), np.ones((len(design), 1))
        for _ in range(5):
            fitted = np.linalg.lstsq(design * weights, wanted * weights)[0]
            weights = 1 / np.hypot(1, np.linalg.norm(design @ fitted - wanted, axis=1, keepdims=True) / (0.25 * side))
        matrix = matrix @ (np.eye(3) + np.vstack([fitted.T, np.zeros(3)]) @ shift(*-middle))
        misses = found - centres[good] - design[2:] @ fitted
        field = bends(centres[good], misses, fixed.shape, side / 2)
    stretch = np.linalg.svd(matrix[:2, :2], compute_uv=False)
    if stretch[0] > MAX_STRETCH or stretch[1] < 1 / MAX_STRETCH:
        return Alignment(matrix)
    spread = shapely.contains_xy(shapely.MultiPoint(centres[good]).convex_hull.buffer(side), *centres.T).mean()
    return Alignment(matrix, good.mean(), spread, good.sum(), float(np.median(np.linalg.norm(misses, axis=1))))


def align(fixed: np.ndarray, moving: np.ndarray) -> Alignment:
    """Raises `SlideError` rather than return a map that the tissue does not bear out."""
    unit = max(*fixed.shape, *moving.shape) / 640
    # By the outline, which a tear spoils, and by what lies inside it.
    starts = coarse_maps([band_pass(image, 4.5 * unit, 34 * unit) for image in (fixed, moving)], 5.7 * unit)
    for fine in (7 * unit, 3 * unit):
        starts += coarse_maps([structure(image, fine) for image in (fixed, moving)], max(fine, 4 * unit))
    ours, theirs = (structure(image, 1.6 * unit) for image in (fixed, moving))
    best, *others = sorted((refine(ours, theirs, start) for start in starts), key=lambda one: -one.blocks)
    if best.agreement < MIN_AGREEMENT or best.blocks < MIN_BLOCKS:
        raise SlideError(f"no alignment found: at best {best.agreement:.0%} of the tissue matches; {BY_HAND}")
    if best.spread < MIN_SPREAD:
        raise SlideError(f"no alignment found: the tissue matches in one part alone; {BY_HAND}")
    for other in others:
        differs = np.abs(other.matrix - best.matrix)[:2, :2].max() > 0.15
        if differs and other.blocks > MAX_RIVAL * best.blocks:
            raise SlideError(f"two different alignments fit about equally well; {BY_HAND}")
    return best
