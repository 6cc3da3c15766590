"""Finds a slide's haematoxylin and eosin by Macenko's method, and the map that turns them into standard ones.

A stain is a unit vector of optical densities in red, green and blue.
"""

import numpy as np


def to_unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def stain_matrix(haematoxylin: np.ndarray, eosin: np.ndarray) -> np.ndarray:
    """Return the two stains as rows, with a third row that keeps what neither explains, such as melanin."""
    return np.array([haematoxylin, eosin, to_unit_length(np.cross(haematoxylin, eosin))])


# Ruifrok and Johnston's two stains, and the BRAF paper's pigment.
HAEMATOXYLIN = to_unit_length(np.array([0.644, 0.717, 0.267]))
EOSIN = to_unit_length(np.array([0.093, 0.954, 0.283]))
PIGMENT = to_unit_length(np.array([0.348408, 0.652754, 0.672699]))
# Optical densities times this matrix are the amounts of those three.
UNMIX = np.linalg.inv([HAEMATOXYLIN, EOSIN, PIGMENT])

# Stored models were trained to see these stains, with these 99th percentiles, on this grey. Never change them.
STANDARD_STAINS = stain_matrix(HAEMATOXYLIN, EOSIN)
STANDARD_STRENGTH = np.array([2.0, 1.2])
STANDARD_GLASS = 243

# Macenko's least density of a stained pixel, above the glass.
MIN_DENSITY = 0.15
# The same limit where the glass is not known, with room for the glass.
MIN_DENSITY_FROM_WHITE = 0.25
# Darker or more coloured than this, a slide's brightest part is tissue.
DARKEST_GLASS = 180
MAX_GLASS_TINT = 40
# About this many of an overview's values are enough to find its glass.
GLASS_SAMPLE_VALUES = 600_000
MIN_STAINED_PIXELS = 300
# Stains are estimated on pixels of this side. JPEG stores colour more coarsely than brightness, so finer pixels would
# give each scanner another estimate.
POOLED_UM = 4
# A stain is made at most this many times stronger or weaker.
MAX_RESCALING = 3
# If the two stains lie closer than this, one is all but absent and its direction cannot be found.
MIN_ANGLE = np.radians(6)


def stain_map(pixels: np.ndarray, glass: np.ndarray | None) -> np.ndarray | None:
    """Return the map from the pixels' stains to the standard ones, or None if too few pixels are stained.

    Its first three rows multiply optical densities. The fourth is the density of the glass, to be taken off first.
    With no `glass` there is no fourth row: densities count from white, and glass is taken for stain.
    """
    densities = stained_densities(pixels, glass)
    if len(densities) < MIN_STAINED_PIXELS:
        return None
    unmix = np.linalg.inv(estimate_stains(densities))
    strength = np.percentile(densities @ unmix[:, :2], 99, axis=0).clip(min=1e-3)
    scale = (STANDARD_STRENGTH / strength).clip(1 / MAX_RESCALING, MAX_RESCALING)
    matrix = unmix @ np.diag([*scale, 1]) @ STANDARD_STAINS
    if glass is not None:
        matrix = np.vstack([matrix, density_of(glass)])
    return matrix.astype(np.float32)


def stained_densities(pixels: np.ndarray, glass: np.ndarray | None) -> np.ndarray:
    """Return the optical densities, as (n, 3), of the pixels that are neither glass nor melanin."""
    densities = density_of(pixels.reshape(-1, 3))
    if glass is None:
        min_density = MIN_DENSITY_FROM_WHITE
    else:
        min_density = MIN_DENSITY
        densities = densities - density_of(glass)
    red, green, blue = densities.T
    # Melanin takes more blue than red and nearly as much as green, which neither stain does.
    is_melanin = (blue > red) & (blue > 0.8 * green)
    return densities[(densities.max(axis=1) > min_density) & ~is_melanin]


def estimate_stains(densities: np.ndarray) -> np.ndarray:
    """Return a `stain_matrix` of the two outermost directions in the plane where most of the densities lie."""
    _, eigenvectors = np.linalg.eigh(densities.T @ densities)  # They are columns, and the strongest is the last.
    first = eigenvectors[:, 2]
    second = eigenvectors[:, 1]
    # With these signs the greater angle is the one that takes more red, which is haematoxylin.
    plane = np.array([first * np.sign(first.sum()), second * np.sign(second[0])])
    along, across = (densities @ plane.T).T
    angles = np.percentile(np.arctan2(across, along), [99, 1])
    if angles[0] - angles[1] <= MIN_ANGLE:
        return STANDARD_STAINS
    haematoxylin, eosin = np.column_stack([np.cos(angles), np.sin(angles)]) @ plane
    return stain_matrix(haematoxylin, eosin)


def glass_colour(pixels: np.ndarray) -> np.ndarray:
    """Return an overview's brightest colour. Pure white is unscanned, and counts only where no other glass shows."""
    stride = 1 + pixels.size // GLASS_SAMPLE_VALUES
    colours = pixels.reshape(-1, 3)[::stride]
    scanned = colours[colours.min(axis=1) < 255]
    if len(scanned) > 0:
        brightness = scanned.min(axis=1)
        glass = np.median(scanned[brightness >= np.percentile(brightness, 99)], axis=0)
        if glass.min() >= DARKEST_GLASS and np.ptp(glass) <= MAX_GLASS_TINT:
            return glass
    return np.full(3, 255.0)


def density_of(pixels: np.ndarray | float) -> np.ndarray:
    """Return the optical density of grey levels, against white."""
    return -np.log((np.asarray(pixels, float) + 1) / 256)


def pigment_density(pixels: np.ndarray) -> np.ndarray:
    """Return the amount of melanin in each pixel.

    Each scanner gives plain H&E some of this, so only differences within a slide mean anything.
    """
    density_by_grey = -np.log(np.arange(1, 257, dtype=np.float32) / 256)
    return density_by_grey[pixels] @ UNMIX[:, 2].astype(np.float32)
