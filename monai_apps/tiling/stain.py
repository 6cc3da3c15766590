"""A slide's own haematoxylin and eosin, by Macenko's method, and the map that turns them into standard ones."""

import numpy as np


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


# Optical densities in red, green and blue: Ruifrok and Johnston's two, and the BRAF paper's pigment.
HAEMATOXYLIN, EOSIN, PIGMENT = unit(
    np.array([(0.644, 0.717, 0.267), (0.093, 0.954, 0.283), (0.348408, 0.652754, 0.672699)])
)
UNMIX = np.linalg.inv([HAEMATOXYLIN, EOSIN, PIGMENT])
# What stored models were trained to see, so never to be changed: the two stains' 99th percentiles.
STANDARD_STRENGTH = np.array([2.0, 1.2])
STANDARD_GLASS = 243
# Macenko's limit, above the glass; and one that allows for the glass where that is not known.
MIN_DENSITY, MIN_DENSITY_FROM_WHITE = 0.15, 0.25
# Darker or more coloured than this, a slide's brightest part is tissue.
DARKEST_GLASS, MAX_GLASS_TINT = 180, 40
MIN_PIXELS = 300
# JPEG stores colour more coarsely than brightness, so finer pixels would give each scanner another estimate.
POOLED_UM = 4
MAX_RESCALING = 3
MIN_ANGLE = np.radians(6)


def with_residual(haematoxylin: np.ndarray, eosin: np.ndarray) -> np.ndarray:
    """The third row keeps what neither stain explains, such as melanin."""
    return np.array([haematoxylin, eosin, unit(np.cross(haematoxylin, eosin))])


STANDARD_STAINS = with_residual(HAEMATOXYLIN, EOSIN)


def density_of(pixels: np.ndarray | float) -> np.ndarray:
    return -np.log((np.asarray(pixels, float) + 1) / 256)


def glass_colour(pixels: np.ndarray) -> np.ndarray:
    """The brightest of an overview. Pure white is unscanned, and counts only where no other glass shows."""
    colours = pixels.reshape(-1, 3)[:: 1 + pixels.size // 600_000]
    if len(colours := colours[colours.min(1) < 255]):
        glass = np.median(colours[colours.min(1) >= np.percentile(colours.min(1), 99)], 0)
        if glass.min() >= DARKEST_GLASS and np.ptp(glass) <= MAX_GLASS_TINT:
            return glass
    return np.full(3, 255.0)


def stain_map(pixels: np.ndarray, glass: np.ndarray | None) -> np.ndarray | None:
    """Three rows to multiply optical densities by, and the glass's, to take off first. None with too little stain.

    With no `glass` there is no fourth row: densities count from white, and glass is taken for stain.
    """
    density = density_of(pixels.reshape(-1, 3)) - (0 if glass is None else density_of(glass))
    # Melanin takes more blue than red and nearly as much as green, which neither stain does.
    brown = (density[:, 2] > density[:, 0]) & (density[:, 2] > 0.8 * density[:, 1])
    density = density[(density.max(axis=1) > (MIN_DENSITY_FROM_WHITE if glass is None else MIN_DENSITY)) & ~brown]
    if len(density) < MIN_PIXELS:
        return None
    second, first = np.linalg.eigh(density.T @ density)[1].T[1:]
    plane = np.array([first * np.sign(first.sum()), second * np.sign(second[0])])
    along, across = (density @ plane.T).T
    angles = np.percentile(np.arctan2(across, along), [99, 1])
    # Where one stain is all but absent, its direction cannot be found.
    distinct = angles[0] - angles[1] > MIN_ANGLE
    stains = with_residual(*np.column_stack([np.cos(angles), np.sin(angles)]) @ plane) if distinct else STANDARD_STAINS
    unmix = np.linalg.inv(stains)
    strength = np.percentile(density @ unmix[:, :2], 99, axis=0).clip(min=1e-3)
    scale = (STANDARD_STRENGTH / strength).clip(1 / MAX_RESCALING, MAX_RESCALING)
    matrix = unmix @ np.diag([*scale, 1]) @ STANDARD_STAINS
    return (matrix if glass is None else np.vstack([matrix, density_of(glass)])).astype(np.float32)


def pigment_density(pixels: np.ndarray) -> np.ndarray:
    """Each scanner gives plain H&E some of this, so only differences within a slide mean anything."""
    densities = -np.log(np.arange(1, 257, dtype=np.float32) / 256)
    return densities[pixels] @ UNMIX[:, 2].astype(np.float32)
