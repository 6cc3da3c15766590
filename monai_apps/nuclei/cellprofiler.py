"""CellProfiler 3.1.8's IdentifyPrimaryObjects with the BRAF paper's settings. Sizes are in pixels of 0.5 µm."""

import math
from functools import cached_property

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu
from skimage.segmentation import watershed

from monai_apps.nuclei.label_images import fill_holes, fill_objects, keep_objects, labels_on_border
from monai_apps.tiling.stain import UNMIX

# The paper's settings.
MPP = 0.5
KINDS = ("nuclei", "cells")
"""The kinds of object that the paper finds. They differ only in their threshold."""
OTSU_FACTOR = 1.3
PIGMENT_THRESHOLD = 0.8
MIN_DIAMETER = 10
MAX_DIAMETER = 40
MAX_PIGMENT_DIAMETER = 100

EPSILON = 1 / 512
"""Added to an intensity, so that black has a logarithm."""
LOG_LEVELS = np.log(np.arange(256) / 255 + EPSILON)
EIGHT_NEIGHBOURS = np.ones((3, 3), bool)
SEED_RADIUS = MIN_DIAMETER / 1.5 - 0.5
"""A seed is the highest pixel of its clump within this distance."""
SEED_REACH = int(SEED_RADIUS)


class Segmentation:
    """The objects of one RGB tile, as label images."""

    def __init__(self, tile: np.ndarray, otsu_factor: float = OTSU_FACTOR) -> None:
        log_pixels = LOG_LEVELS[tile]
        self.haematoxylin = unmix_stain(log_pixels, UNMIX[:, 0])
        self.melanin = unmix_stain(log_pixels, UNMIX[:, 2])
        self.otsu_factor = otsu_factor

    def objects(self, kind: str) -> np.ndarray:
        """Return the nuclei or the cells, less those that touch pigment, which may be melanophages."""
        mask = self.blurred_for_threshold >= self.threshold(kind)
        labels = identify_objects(self.haematoxylin, mask, MAX_DIAMETER, blurred=self.blurred_for_seeds)
        keep = np.ones(labels.max() + 1, bool)
        keep[labels[self.pigment > 0]] = False
        return keep_objects(labels, keep)

    def threshold(self, kind: str) -> float:
        """Return the amount of haematoxylin from which a pixel belongs to an object. A flat tile has no objects."""
        if np.ptp(self.haematoxylin) < EPSILON:
            return math.inf
        if kind == "cells":
            return li_threshold(self.haematoxylin)
        return min(1.0, float(threshold_otsu(self.haematoxylin)) * self.otsu_factor)

    @cached_property
    def pigment(self) -> np.ndarray:
        return identify_objects(self.melanin, self.melanin >= PIGMENT_THRESHOLD, MAX_PIGMENT_DIAMETER)

    @cached_property
    def blurred_for_threshold(self) -> np.ndarray:
        return blur(self.haematoxylin, sigma=1, radius=4)

    @cached_property
    def blurred_for_seeds(self) -> np.ndarray:
        return blur_for_seeds(self.haematoxylin)


def unmix_stain(log_pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return how much of one stain each pixel holds, from 0 to 1."""
    return 1 - (np.exp(log_pixels @ weights) - EPSILON).clip(0, 1)


def blur(image: np.ndarray, sigma: float, radius: int) -> np.ndarray:
    """Return a Gaussian blur that, at the image's edges, averages over the part of the kernel that lies on it."""
    height, width = image.shape
    weight_down = ndimage.gaussian_filter1d(np.ones(height), sigma, mode="constant", radius=radius)
    weight_across = ndimage.gaussian_filter1d(np.ones(width), sigma, mode="constant", radius=radius)
    return ndimage.gaussian_filter(image, sigma, mode="constant", radius=radius) / np.outer(weight_down, weight_across)


def blur_for_seeds(channel: np.ndarray) -> np.ndarray:
    return blur(channel, sigma=MIN_DIAMETER / 3.5, radius=3)


def li_threshold(channel: np.ndarray) -> float:
    """Return Li's threshold, with the coarse stop of scikit-image 0.14. The exact one moves the cells' borders."""
    values = np.sort(channel, axis=None) - channel.min()
    running_sums = np.cumsum(values)
    tolerance = values[-1] / 512
    previous = -np.inf
    estimate = values.mean() + 2 * tolerance
    for _ in range(256):
        if abs(estimate - previous) <= tolerance:
            break
        previous = estimate
        count_below = min(len(values) - 1, int(np.searchsorted(values, previous, "right")))
        sum_below = running_sums[count_below - 1]
        background = max(sum_below / count_below, 1e-12)
        foreground = (running_sums[-1] - sum_below) / (len(values) - count_below)
        estimate = (background - foreground) / (np.log(background) - np.log(foreground))
    return float(estimate + channel.min())


def identify_objects(
    channel: np.ndarray, mask: np.ndarray, max_diameter: int, blurred: np.ndarray | None = None
) -> np.ndarray:
    """Split the mask's clumps by intensity, and return the objects of a nucleus' size that are off the border.

    `blurred` is `blur_for_seeds(channel)`, if the caller has it already.
    """
    if not mask.any():
        return np.zeros(mask.shape, np.int32)
    if blurred is None:
        blurred = blur_for_seeds(channel)
    labels = split_clumps(channel, blurred, fill_holes(mask, smaller_than=max_diameter**2))
    areas = np.bincount(labels.ravel())
    keep = (areas >= math.pi * MIN_DIAMETER**2 / 4) & (areas <= math.pi * max_diameter**2 / 4)
    keep[labels_on_border(labels)] = False
    return fill_objects(keep_objects(labels, keep))


def split_clumps(channel: np.ndarray, blurred: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return a label image in which each connected part of the mask is divided among its seeds."""
    clumps, clump_count = ndimage.label(mask, EIGHT_NEIGHBOURS)
    seeds, seed_count = ndimage.label(find_seeds(blurred, clumps), EIGHT_NEIGHBOURS)
    clump_of_seed = np.zeros(seed_count + 1, int)
    clump_of_seed[seeds[seeds > 0]] = clumps[seeds > 0]

    # The watershed is the slow step, so a clump with one seed takes that seed's number without it.
    has_many_seeds = np.bincount(clump_of_seed, minlength=clump_count + 1) > 1
    only_seed = np.zeros(clump_count + 1, np.int32)
    only_seed[clump_of_seed] = np.arange(seed_count + 1)
    only_seed[has_many_seeds] = 0
    labels = only_seed[clumps]
    if has_many_seeds.any():
        labels += watershed(1 - channel, seeds, connectivity=2, mask=has_many_seeds[clumps])
    return labels


def offsets_within(radius: float) -> np.ndarray:
    """Return the (y, x) steps from a pixel to the others within `radius`, nearest first."""
    steps = range(-int(radius), int(radius) + 1)
    offsets = [(y, x) for y in steps for x in steps if 0 < math.hypot(y, x) <= radius]
    return np.array(sorted(offsets, key=lambda offset: math.hypot(*offset)))


SEED_OFFSETS = offsets_within(SEED_RADIUS)


def find_seeds(blurred: np.ndarray, clumps: np.ndarray) -> np.ndarray:
    """Return the mask of the pixels that no other pixel of their clump exceeds within `SEED_RADIUS`."""
    # In the padded and flattened images, a step to a neighbour is one number.
    padded = np.pad(blurred, SEED_REACH)
    values = padded.ravel()
    clump_at = np.pad(clumps, SEED_REACH).ravel()
    steps = SEED_OFFSETS @ [padded.shape[1], 1]

    candidates = np.flatnonzero(clump_at)
    # The nearest few neighbours rule out nearly every pixel, so the many others are tried on the few that are left.
    for group in np.split(steps, [1, 2, 3, 4, 8]):
        neighbours = candidates[:, None] + group
        is_higher = values[neighbours] > values[candidates, None]
        in_same_clump = clump_at[neighbours] == clump_at[candidates, None]
        candidates = candidates[~(is_higher & in_same_clump).any(axis=1)]
    seeds = np.zeros(values.shape, bool)
    seeds[candidates] = True
    return seeds.reshape(padded.shape)[SEED_REACH:-SEED_REACH, SEED_REACH:-SEED_REACH]
