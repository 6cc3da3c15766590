"""What an `.h5` file of features says about its encoder and its tiles. Each tool says it in its own way.

TRIDENT and CLAM have the dataset `features`, with `coords` in level-0 pixels. STAMP has `feats`, with `coords` in
microns, or in its first version in pixels of its tiles.
"""

import re
from dataclasses import dataclass

import h5py
import numpy as np

TRIDENT_DATASET = "features"
STAMP_DATASET = "feats"
# TRIDENT states scales as magnifications, and takes 10x for this many µm per pixel.
TEN_X_MPP = 1.0
# The first STAMP had one size of tile, and did not state it.
FIRST_STAMP_TILE_PX = 224
FIRST_STAMP_TILE_UM = 256


@dataclass(frozen=True)
class Provenance:
    """How a file's features were made, as far as it says."""

    encoder: str = ""
    checksum: str = ""
    tile_um: float | None = None
    synthetic: bool = False


@dataclass(frozen=True)
class Coordinates:
    """Where a file says that its tiles lie, in level-0 pixels."""

    corners: np.ndarray
    """Each tile's top left (x, y), unchecked."""
    is_stamp: bool
    tile_side: float | None
    slide_size: tuple[int, int] | None


def read_provenance(features: h5py.Dataset) -> Provenance:
    tile_um = read_tile_um(features)
    return Provenance(
        encoder=read_encoder_name(features),
        checksum=as_text(features.attrs.get("melapath_checksum", "")),
        tile_um=round(float(tile_um), 3) if tile_um else None,
        synthetic=bool(features.attrs.get("melapath_synthetic")),
    )


def read_encoder_name(features: h5py.Dataset) -> str:
    """Return the encoder's name, or "" if the file does not give it."""
    if name := features.attrs.get("encoder") or features.file.attrs.get("extractor"):
        return as_text(name)
    # Older TRIDENT names its encoder only through the folder that it wrote to.
    folder = re.search(r"(?:^|/)features_([^/]+)/?$", as_text(features.attrs.get("savetodir", "")))
    return folder[1] if folder else ""


def read_tile_um(features: h5py.Dataset) -> float | None:
    """Return a tile's side in microns, or None if the file does not show it."""
    if tile_um := stamp_tile_um(features.file):
        return tile_um
    coords = features.file.get("coords")
    if coords is None:
        return None
    if coords.attrs.get("patch_size") and coords.attrs.get("target_magnification"):
        return coords.attrs["patch_size"] * TEN_X_MPP * 10 / coords.attrs["target_magnification"]
    if is_stamp(features) and tile_spacing(coords[:]) == FIRST_STAMP_TILE_PX:
        return FIRST_STAMP_TILE_UM
    return None


def read_coordinates(features: h5py.Dataset, mpp: float, tile_um: float | None) -> Coordinates | None:
    """Return the tiles' places on a slide of this scale, or None if the file has no `coords`."""
    if "coords" not in features.file:
        return None
    coords = features.file["coords"]
    corners = np.asarray(coords, float)
    tile_side = coords.attrs.get("patch_size_level0")
    if is_stamp(features):
        um_per_unit = 1 if stamp_tile_um(features.file) else FIRST_STAMP_TILE_UM / FIRST_STAMP_TILE_PX
        corners = corners * (um_per_unit / mpp)
        if tile_um:
            tile_side = tile_um / mpp
    slide_size = (coords.attrs.get("level0_width"), coords.attrs.get("level0_height"))
    return Coordinates(
        corners=corners,
        is_stamp=is_stamp(features),
        tile_side=tile_side,
        slide_size=slide_size if all(slide_size) else None,
    )


def is_stamp(features: h5py.Dataset) -> bool:
    return features.name == f"/{STAMP_DATASET}"


def stamp_tile_um(file: h5py.File) -> float | None:
    """Return the tile's side in a file of STAMP 2, which counts in microns and says so in one of two ways."""
    if "tile_size_um" in file.attrs:
        return file.attrs["tile_size_um"]
    if as_text(file.attrs.get("unit")) == "um":
        return file.attrs.get("tile_size")
    return None


def tile_spacing(corners: np.ndarray) -> float | None:
    """Return the commonest step from a tile to the next in its row or column, or None if no two share one."""
    x, y = corners.T
    steps = np.concatenate([steps_within_lines(x, lines=y), steps_within_lines(y, lines=x)])
    values, counts = np.unique(steps[steps > 0], return_counts=True)
    return float(values[counts.argmax()]) if len(values) else None


def steps_within_lines(positions: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Return the distances between neighbouring positions that lie on the same line."""
    order = np.lexsort([positions, lines])
    on_same_line = np.diff(lines[order]) == 0
    return np.diff(positions[order])[on_same_line]


def as_text(attribute: object) -> str:
    """Return an HDF5 attribute as text. Some tools store bytes."""
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else str(attribute)
