"""The affine map between two pictures of neighbouring sections, at any rotation and perhaps mirrored.

A map is a 3 x 3 matrix that takes (x, y, 1) in the fixed picture to the moving one. Pictures are stain densities.
"""

from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage
from skimage.feature import match_template

from monai_apps.errors import SlideError, require_extra

COARSE_PX = 112
ANGLE_STEP = 4
CANDIDATES = 3
MAX_STRETCH = 1.35
# The check: blocks of an eighth of the picture, each sought within as much again, must stay within 2% of it.
BLOCKS, TOLERANCE = 8, 0.02
MIN_BLOCKS, MIN_AGREEMENT = 8, 0.5
MAX_RIVAL = 0.8
BY_HAND = "check that these are neighbouring sections and that both scales are right, or outline on the H&E slide"


@dataclass(frozen=True)
class Alignment:
    matrix: np.ndarray
    agreement: float
    """The share of blocks of tissue that find their best match where the map puts them."""


def shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def warp(moving: np.ndarray, matrix: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    rows_first = [1, 0, 2]
    return ndimage.affine_transform(moving, matrix[rows_first][:, rows_first], output_shape=shape[:2], order=1)


def band_pass(image: np.ndarray, fine: float, coarse: float) -> np.ndarray:
    return ndimage.gaussian_filter(image, fine) - ndimage.gaussian_filter(image, coarse, mode="constant")


def coarse_maps(fixed: np.ndarray, moving: np.ndarray) -> list[np.ndarray]:
    """The best rigid maps over every angle and shift. Elastix alone finds only the nearest optimum."""
    shrink = max(*fixed.shape, *moving.shape) / COARSE_PX
    smaller = np.diag([shrink, shrink, 1])
    small_fixed, small_moving = (
        warp(band_pass(image, 0.8 * shrink, 6 * shrink), smaller, tuple(int(side / shrink) for side in image.shape))
        for image in (fixed, moving)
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


def refine(fixed: np.ndarray, moving: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Elastix's affine registration by mutual information, which does not need the stains to look alike."""
    itk = require_extra("itk", "register")
    parameters = itk.ParameterObject.New()
    settings = parameters.GetDefaultParameterMap("affine", 3)
    settings["AutomaticTransformInitialization"] = settings["WriteResultImage"] = ["false"]
    settings["MaximumNumberOfIterations"], settings["NumberOfSpatialSamples"] = ["200"], ["4000"]
    parameters.AddParameterMap(settings)
    images = [itk.image_from_array(image.astype(np.float32)) for image in (fixed, warp(moving, start, fixed.shape))]
    method = itk.ElastixRegistrationMethod.New(*images, parameter_object=parameters, log_to_console=False)
    try:
        method.UpdateLargestPossibleRegion()
    except RuntimeError:  # The pictures hardly overlap; the check refuses this candidate.
        return start
    found = method.GetTransformParameterObject().GetParameterMap(0)
    a, b, c, d, x, y = map(float, found["TransformParameters"])
    centre = np.array(found["CenterOfRotationPoint"], float)
    return start @ shift(*centre) @ np.array([[a, b, x], [c, d, y], [0, 0, 1]]) @ shift(*-centre)


def agreement(fixed: np.ndarray, moving: np.ndarray, matrix: np.ndarray) -> float:
    """Judged on fine structure, block by block: the outline of a mirrored section can fit while its inside does not."""
    stretch = np.linalg.svd(matrix[:2, :2], compute_uv=False)
    if stretch[0] > MAX_STRETCH or stretch[1] < 1 / MAX_STRETCH:
        return 0.0
    side, warped = max(fixed.shape) // BLOCKS, warp(moving, matrix, fixed.shape)
    ours, theirs = (band_pass(image, side / 48, side / 10) for image in (fixed, warped))
    theirs, offsets = np.pad(theirs, side), []
    both = np.logical_and(*(ndimage.uniform_filter(image, side // 4) > 0.25 for image in (fixed, warped)))
    for top in range(0, len(fixed) - side + 1, side // 2):
        for left in range(0, fixed.shape[1] - side + 1, side // 2):
            block = np.s_[top : top + side, left : left + side]
            if both[block].mean() > 0.7:
                scores = match_template(theirs[top : top + 3 * side, left : left + 3 * side], ours[block])
                offsets.append(np.hypot(*np.subtract(np.unravel_index(scores.argmax(), scores.shape), side)))
    return float(np.mean(np.array(offsets) <= TOLERANCE * max(fixed.shape))) if len(offsets) >= MIN_BLOCKS else 0.0


def align(fixed: np.ndarray, moving: np.ndarray) -> Alignment:
    """Raises `SlideError` rather than return a map that the tissue does not bear out."""
    matrices = [refine(fixed, moving, start) for start in coarse_maps(fixed, moving)]
    best, *others = sorted(
        (Alignment(m, agreement(fixed, moving, m)) for m in matrices), key=lambda one: -one.agreement
    )
    if best.agreement < MIN_AGREEMENT:
        raise SlideError(f"no alignment found: at best {best.agreement:.0%} of the tissue matches; {BY_HAND}")
    for other in others:
        differs = np.abs(other.matrix - best.matrix)[:2, :2].max() > 0.15
        if differs and other.agreement > MAX_RIVAL * best.agreement:
            raise SlideError(f"two different alignments fit about equally well; {BY_HAND}")
    return best
