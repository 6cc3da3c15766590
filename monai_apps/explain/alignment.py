"""The affine map between two pictures of neighbouring sections, at any rotation and perhaps mirrored.

Pictures are stain densities. A map is a 3 x 3 matrix that takes (x, y, 1) in the fixed picture to the moving one.
A search over all rotations and shifts gives some rough maps. `refinement` improves each, and counts the blocks of
tissue that support it. The best is taken if its support is good enough.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from monai_apps.base.errors import SlideError
from monai_apps.explain.refinement import MIN_BLOCKS, Alignment, refine, translation, warp

WORKING_PX = 640
"""The length of the pictures for which the filters' sizes were tuned."""
ANGLE_STEP_DEGREES = 4
PEAK_WIDTH_STEPS = 9
"""An angle is a candidate if it is the best of this many neighbouring ones."""
CANDIDATES = 5
MIN_STAIN = 0.15
NOISE = 0.02
GAP_PX = 10
"""Gaps of up to twice this are part of the tissue."""
MIN_AGREEMENT = 0.4
MIN_SPREAD = 0.6
SAME_MAP_TOLERANCE = 0.15
"""Two maps are the same if no entry of their linear parts differs by more than this."""
MAX_RIVAL_SUPPORT = 0.8
"""No different map may have more than this share of the best one's blocks."""
REMEDY = "check that these are neighbouring sections and that both scales are right, or outline on the H&E slide"


class RoughMap(NamedTuple):
    """A rigid map, and the correlation of the two pictures under it."""

    score: float
    matrix: np.ndarray


def align(fixed: np.ndarray, moving: np.ndarray) -> Alignment:
    """Return the best map. Raise `SlideError` rather than return one that the tissue does not support."""
    unit = max(*fixed.shape, *moving.shape) / WORKING_PX
    # The search goes by the sections' outlines, which a tear spoils, and also by what lies inside them.
    fixed_outline = band_pass(fixed, fine=4.5 * unit, coarse=34 * unit)
    moving_outline = band_pass(moving, fine=4.5 * unit, coarse=34 * unit)
    starts = search_rigid_maps(fixed_outline, moving_outline, shrink=5.7 * unit)
    for fine in (7 * unit, 3 * unit):
        starts += search_rigid_maps(tissue_detail(fixed, fine), tissue_detail(moving, fine), shrink=max(fine, 4 * unit))

    fixed_detail = tissue_detail(fixed, fine=1.6 * unit)
    moving_detail = tissue_detail(moving, fine=1.6 * unit)
    alignments = [refine(fixed_detail, moving_detail, start) for start in starts]
    best, *rivals = sorted(alignments, key=lambda alignment: -alignment.blocks)
    require_support(best, rivals)
    return best


def require_support(best: Alignment, rivals: list[Alignment]) -> None:
    """Raise `SlideError` if too little of the tissue supports the best map, or nearly as much supports another."""
    if best.agreement < MIN_AGREEMENT or best.blocks < MIN_BLOCKS:
        raise SlideError(f"no alignment found: at best {best.agreement:.0%} of the tissue matches", REMEDY)
    if best.spread < MIN_SPREAD:
        raise SlideError("no alignment found: the tissue matches in one part alone", REMEDY)
    for rival in rivals:
        differs = np.abs(rival.matrix - best.matrix)[:2, :2].max() > SAME_MAP_TOLERANCE
        if differs and rival.blocks > MAX_RIVAL_SUPPORT * best.blocks:
            raise SlideError("two different alignments fit about equally well", REMEDY)


def band_pass(image: np.ndarray, fine: float, coarse: float) -> np.ndarray:
    return ndimage.gaussian_filter(image, fine) - ndimage.gaussian_filter(image, coarse, mode="constant")


def tissue_detail(image: np.ndarray, fine: float) -> np.ndarray:
    """Return the detail within the tissue, down to `fine` pixels, as strong where the stain is weak as elsewhere.

    It is 0 on glass, and the tissue's edge does not count as detail.
    """
    stained = ndimage.uniform_filter(image, 3) > MIN_STAIN
    closed = ndimage.binary_closing(np.pad(stained, GAP_PX), iterations=GAP_PX)[GAP_PX:-GAP_PX, GAP_PX:-GAP_PX]
    tissue = ndimage.binary_erosion(closed, iterations=3)
    # What an antibody marks is not in the H&E, so dark places are levelled. Gaps and pale places are in both.
    image = np.minimum(image, blur_within(image, stained, sigma=2 * GAP_PX))
    detail = blur_within(image, tissue, sigma=fine) - blur_within(image, tissue, sigma=5 * fine)
    local_contrast = np.sqrt(blur_within(detail**2, tissue, sigma=10 * fine) + NOISE**2)
    return (tissue * detail / local_contrast).clip(-2.5, 2.5)


def blur_within(image: np.ndarray, mask: np.ndarray, sigma: float) -> np.ndarray:
    """Return a Gaussian blur that averages only the pixels in the mask."""
    return ndimage.gaussian_filter(image * mask, sigma) / (ndimage.gaussian_filter(mask.astype(float), sigma) + 1e-6)


def search_rigid_maps(fixed: np.ndarray, moving: np.ndarray, shrink: float) -> list[np.ndarray]:
    """Return the best few rigid maps over every angle and shift, mirrored or not.

    The search is on pictures that are `shrink` times smaller, so they must hold no finer detail than that.
    """
    enlarge = np.diag([shrink, shrink, 1])
    small_fixed = warp(fixed, enlarge, tuple(int(length / shrink) for length in fixed.shape))
    small_moving = warp(moving, enlarge, tuple(int(length / shrink) for length in moving.shape))
    peaks = []
    for mirrored in (False, True):
        by_angle = best_shift_by_angle(small_fixed, small_moving, mirrored, enlarge)
        scores = np.array([rough.score for rough in by_angle])
        is_peak = scores == ndimage.maximum_filter1d(scores, PEAK_WIDTH_STEPS, mode="wrap")
        peaks += [by_angle[index] for index in np.flatnonzero(is_peak)]
    peaks.sort(key=lambda rough: -rough.score)
    return [rough.matrix for rough in peaks[:CANDIDATES]]


def best_shift_by_angle(fixed: np.ndarray, moving: np.ndarray, mirrored: bool, enlarge: np.ndarray) -> list[RoughMap]:
    """Return for each angle the map whose shift correlates best. `enlarge` leads to the full-size pictures."""
    side = int(np.hypot(*moving.shape)) + 1  # A square of this side holds the moving picture at any angle.
    fft_shape = [fft.next_fast_len(side + length, real=True) for length in fixed.shape]
    fixed_spectrum = fft.rfft2(fixed, fft_shape).conj()
    height, width = moving.shape
    flip = -1 if mirrored else 1
    angles = np.radians(np.arange(0, 360, ANGLE_STEP_DEGREES))
    maps = []
    for cos, sin in zip(np.cos(angles), np.sin(angles), strict=True):
        rotation = np.array([[flip * cos, -sin, 0], [flip * sin, cos, 0], [0, 0, 1]])
        about_centre = translation(width / 2, height / 2) @ rotation @ translation(-side / 2, -side / 2)
        turned = warp(moving, about_centre, (side, side))
        correlation = fft.irfft2(fixed_spectrum * fft.rfft2(turned, fft_shape), fft_shape)
        peak = np.array(np.unravel_index(correlation.argmax(), correlation.shape))
        y, x = np.where(peak >= side, peak - fft_shape, peak)  # Negative shifts wrap round to the end.
        matrix = enlarge @ about_centre @ translation(x, y) @ np.linalg.inv(enlarge)
        maps.append(RoughMap(correlation.max(), matrix))
    return maps
