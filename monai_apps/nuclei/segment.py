"""CellProfiler 3.1.8's IdentifyPrimaryObjects with the BRAF paper's settings. Sizes are pixels of 0.5 µm."""

import math
from functools import cached_property

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu
from skimage.segmentation import watershed

from monai_apps.tiling.stain import UNMIX

MPP = 0.5
KINDS = ("nuclei", "cells")
OTSU_FACTOR = 1.3
PIGMENT_THRESHOLD = 0.8
MIN_DIAMETER, MAX_DIAMETER, MAX_PIGMENT_DIAMETER = 10, 40, 100
EPSILON = 1 / 512
LOG_LEVELS = np.log(np.arange(256) / 255 + EPSILON)
EIGHT = np.ones((3, 3), bool)
SEED_RADIUS = MIN_DIAMETER / 1.5 - 0.5
REACH = int(SEED_RADIUS)
# Nearest first, since the first few rule out nearly every pixel.
DISC = np.array(
    sorted(
        (
            (y, x)
            for y in range(-REACH, REACH + 1)
            for x in range(-REACH, REACH + 1)
            if 0 < math.hypot(y, x) <= SEED_RADIUS
        ),
        key=lambda offset: math.hypot(*offset),
    )
)


def blur(image: np.ndarray, sigma: float, radius: int) -> np.ndarray:
    """At the edges, over the part of the kernel that lies on the image."""
    down, across = (ndimage.gaussian_filter1d(np.ones(n), sigma, mode="constant", radius=radius) for n in image.shape)
    return ndimage.gaussian_filter(image, sigma, mode="constant", radius=radius) / np.outer(down, across)


def li_threshold(channel: np.ndarray) -> float:
    """Li's iteration with the coarse stop of scikit-image 0.14; the exact one moves the cells' borders."""
    values = np.sort(channel, axis=None) - channel.min()
    sums, tolerance = np.cumsum(values), values[-1] / 512
    previous, estimate = -np.inf, values.mean() + 2 * tolerance
    for _ in range(256):
        if abs(estimate - previous) <= tolerance:
            break
        previous = estimate
        below = min(len(values) - 1, int(np.searchsorted(values, previous, "right")))
        back, front = max(sums[below - 1] / below, 1e-12), (sums[-1] - sums[below - 1]) / (len(values) - below)
        estimate = (back - front) / (np.log(back) - np.log(front))
    return float(estimate + channel.min())


def edge_values(labels: np.ndarray) -> np.ndarray:
    return np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])


def fill_holes(mask: np.ndarray, smaller_than: float) -> np.ndarray:
    gaps, _ = ndimage.label(~mask)
    is_hole = np.bincount(gaps.ravel()) < smaller_than
    is_hole[edge_values(gaps)] = False
    return mask | is_hole[gaps]


def fill_objects(labels: np.ndarray) -> np.ndarray:
    """Give an object the background that it alone encloses."""
    gaps, count = ndimage.label(labels == 0)
    for number, box in enumerate(ndimage.find_objects(gaps, count), 1):
        if all(part.start > 0 and part.stop < side for part, side in zip(box, labels.shape, strict=True)):
            around = tuple(slice(part.start - 1, part.stop + 1) for part in box)
            hole = gaps[around] == number
            neighbours = np.unique(labels[around][ndimage.binary_dilation(hole) & ~hole])
            if len(neighbours) == 1:
                labels[around][hole] = neighbours[0]
    return labels


def seeds_of(smooth: np.ndarray, clumps: np.ndarray) -> np.ndarray:
    """Pixels that no other of their clump exceeds within the disc."""
    values, owners = (np.pad(image, REACH).ravel() for image in (smooth, clumps))
    offsets, places = DISC @ [smooth.shape[1] + 2 * REACH, 1], np.flatnonzero(owners)
    for group in np.split(offsets, [1, 2, 3, 4, 8]):
        around = places[:, None] + group
        places = places[~((values[around] > values[places, None]) & (owners[around] == owners[places, None])).any(1)]
    seeds = np.zeros(values.shape, bool)
    seeds[places] = True
    return seeds.reshape(len(smooth) + 2 * REACH, -1)[REACH:-REACH, REACH:-REACH]


def keeping(labels: np.ndarray, kept: np.ndarray) -> np.ndarray:
    kept[0] = False
    return (np.cumsum(kept, dtype=np.int32) * kept)[labels]


def identify(channel: np.ndarray, mask: np.ndarray, max_diameter: int, smooth: np.ndarray | None = None) -> np.ndarray:
    """Split the mask's clumps by intensity, and keep the objects of a nucleus' size that are off the border."""
    if not mask.any():
        return np.zeros(mask.shape, np.int32)
    clumps, count = ndimage.label(fill_holes(mask, max_diameter**2), EIGHT)
    seeds, seed_count = ndimage.label(seeds_of(seed_blur(channel) if smooth is None else smooth, clumps), EIGHT)
    clump_of = np.zeros(seed_count + 1, int)
    clump_of[seeds[seeds > 0]] = clumps[seeds > 0]
    # Flooding is the slow step, and a clump with one seed needs none.
    shared = np.bincount(clump_of, minlength=count + 1) > 1
    sole_seed = np.zeros(count + 1, np.int32)
    sole_seed[clump_of] = np.arange(seed_count + 1)
    labels = (sole_seed * ~shared)[clumps]
    if shared.any():
        labels += watershed(1 - channel, seeds, connectivity=2, mask=shared[clumps])
    areas = np.bincount(labels.ravel())
    kept = (areas >= math.pi * MIN_DIAMETER**2 / 4) & (areas <= math.pi * max_diameter**2 / 4)
    kept[edge_values(labels)] = False
    return fill_objects(keeping(labels, kept))


def seed_blur(channel: np.ndarray) -> np.ndarray:
    return blur(channel, MIN_DIAMETER / 3.5, 3)


class Segmentation:
    """One RGB tile's objects, as label images."""

    def __init__(self, tile: np.ndarray, otsu_factor: float = OTSU_FACTOR) -> None:
        logs = LOG_LEVELS[tile]
        self.haematoxylin, self.melanin = (1 - (np.exp(logs @ UNMIX[:, n]) - EPSILON).clip(0, 1) for n in (0, 2))
        self.otsu_factor = otsu_factor

    @cached_property
    def pigment(self) -> np.ndarray:
        return identify(self.melanin, self.melanin >= PIGMENT_THRESHOLD, MAX_PIGMENT_DIAMETER)

    @cached_property
    def blurred(self) -> tuple[np.ndarray, np.ndarray]:
        return blur(self.haematoxylin, 1, 4), seed_blur(self.haematoxylin)

    def threshold(self, kind: str) -> float:
        if np.ptp(self.haematoxylin) < EPSILON:
            return math.inf
        if kind == "cells":
            return li_threshold(self.haematoxylin)
        return min(1.0, float(threshold_otsu(self.haematoxylin)) * self.otsu_factor)

    def objects(self, kind: str) -> np.ndarray:
        """Less those that touch pigment, which may be melanophages."""
        labels = identify(self.haematoxylin, self.blurred[0] >= self.threshold(kind), MAX_DIAMETER, self.blurred[1])
        kept = np.ones(labels.max() + 1, bool)
        kept[labels[self.pigment > 0]] = False
        return keeping(labels, kept)
