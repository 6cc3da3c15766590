"""One slide's tile features in a file: TRIDENT's, STAMP's or CLAM's `.h5`, a `.pt` or a `.npy`. Rows stay on disk."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from monai_apps.base.digests import file_version
from monai_apps.base.errors import SlideError, one_line
from monai_apps.base.memory import require_memory, within_memory
from monai_apps.cohort.tables import MAX_ROWS
from monai_apps.features.h5_metadata import (
    STAMP_DATASET,
    TRIDENT_DATASET,
    Provenance,
    read_coordinates,
    read_provenance,
    tile_spacing,
)
from monai_apps.slides.slide import Slide

READER_VERSION = 2
"""Raise it when a change to `slides` or `tiling` gives a tile other pixels, or another verdict.

It is in the digest of all features that melapath keeps. No other code shapes them.
"""
MAX_VALUES = 2**30
# Small files stay in memory, half a gigabyte of them at most: opening one takes longer than training on it.
MAX_KEPT_FILES = 2048
MAX_KEPT_VALUES = 2**16
# Scoring a file takes this much memory for each number in it, and for each tile. Small reads are not checked.
BYTES_PER_VALUE = 14
BYTES_PER_TILE = 2048
MAX_UNCHECKED_VALUES = 2**22
FORMAT_REMEDY = "give .h5 from TRIDENT, STAMP or CLAM, or .pt or .npy of shape (tiles, width)"


@dataclass(frozen=True, kw_only=True)
class FeatureFile:
    """The header of a file of features: its shape, and what it says of how they were made."""

    path: Path
    version: object
    """Changes when the file does, so that no cache gives the rows of an earlier file."""
    tiles: int
    width: int
    encoder: str = ""
    checksum: str = ""
    """The checksum of the encoder's weights, in the files that melapath writes."""
    tile_um: float | None = None
    synthetic: bool = False

    @classmethod
    def from_path(cls, path: Path) -> "FeatureFile":
        """Read a file's header, and refuse a file that holds no features."""
        return read_header(path, file_version(path))

    def read(self, rows: np.ndarray | None = None) -> torch.Tensor:
        """Return the features as float32: all of them, or those at `rows`, which must ascend."""
        if self.tiles * self.width > MAX_KEPT_VALUES:
            return read_rows(self, rows)
        features = read_and_keep(self)
        return features if rows is None else features[rows]

    def boxes(self, slide: Slide) -> np.ndarray | None:
        """Return each tile's (left, top, right, bottom) in level-0 pixels, if the file says where they lie."""
        with open_features(self.path) as features:
            if not isinstance(features, h5py.Dataset):
                return None
            coordinates = read_coordinates(features, slide.mpp, self.tile_um)
        if coordinates is None:
            return None
        corners = coordinates.corners
        if corners.shape != (self.tiles, 2) or not np.isfinite(corners).all():
            raise SlideError(f"its coords do not fit its {self.tiles} tiles", "extract them again", self.path.name)
        side = coordinates.tile_side
        if not side and not coordinates.is_stamp:
            side = tile_spacing(corners)  # CLAM does not store a tile's size.
        if not side:
            return None
        lies_off_slide = (corners >= slide.size).any() or (corners < -side).any()
        if lies_off_slide or coordinates.slide_size not in (None, slide.size):
            raise SlideError(
                f"{self.path.name} was made from a scan of another size than {slide.path.name}",
                "check the manifest's slide and features columns",
            )
        return np.hstack([corners, corners + side])


@contextmanager
def open_features(path: Path) -> Iterator[Any]:
    """Yield the array of features, mapped and not read. A failure to read it in the block is a `SlideError` too."""
    if not path.is_file():
        raise SlideError("no such file", "check the features column", path)
    suffix = path.suffix.lower()
    try:
        if suffix in (".h5", ".hdf5"):
            with h5py.File(path, "r") as file:
                yield find_dataset(file, path)
        elif suffix == ".npy":
            yield np.load(path, mmap_mode="r", allow_pickle=False)
        elif suffix in (".pt", ".pth"):
            yield load_tensor(path)
        else:
            raise SlideError(f"{path.name} is no file of features", FORMAT_REMEDY)
    except pickle.UnpicklingError as error:
        raise SlideError(f"{path.name} holds more than a tensor, and its code is never run", FORMAT_REMEDY) from error
    except (OSError, ValueError, RuntimeError, EOFError, KeyError, IndexError, TypeError) as error:
        raise SlideError(f"{path.name} cannot be read ({one_line(error, 100)})", FORMAT_REMEDY) from error


def find_dataset(file: h5py.File, path: Path) -> h5py.Dataset:
    for name in (TRIDENT_DATASET, STAMP_DATASET):
        if name in file:
            return file[name]
    contents = ", ".join(file) or "nothing"
    raise SlideError(f"{path.name} holds {contents}, and no features", FORMAT_REMEDY)


def load_tensor(path: Path) -> object:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"  # Only those of torch 1.6 and later can be mapped.
    return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)


@lru_cache(maxsize=MAX_ROWS)
def read_header(path: Path, version: object) -> FeatureFile:
    """Check that a file holds a table of features, and return its header."""
    with open_features(path) as features:
        shape = tuple(getattr(features, "shape", ()))
        dtype = str(getattr(features, "dtype", "")).removeprefix("torch.")
        if len(shape) != 2 or shape[1] == 0 or "float" not in dtype:
            contents = f"{dtype} of shape {shape}" if dtype else f"a {type(features).__name__}"
            raise SlideError(f"{path.name} holds {contents}, and no table of decimal numbers", FORMAT_REMEDY)
        tiles, width = shape
        if tiles * width > MAX_VALUES:
            cause = f"{path.name} holds {tiles:,} x {width:,} numbers, and the limit is {MAX_VALUES:,}"
            raise SlideError(cause, "extract fewer tiles, or larger ones")
        provenance = read_provenance(features) if isinstance(features, h5py.Dataset) else Provenance()
    return FeatureFile(path=path, version=version, tiles=tiles, width=width, **asdict(provenance))


def read_rows(file: FeatureFile, rows: np.ndarray | None = None) -> torch.Tensor:
    """Read features from disk as float32, and refuse any that are not finite."""
    count = file.tiles if rows is None else len(rows)
    if count * file.width > MAX_UNCHECKED_VALUES:
        require_memory(count * (BYTES_PER_VALUE * file.width + BYTES_PER_TILE), file.path.name)
    with open_features(file.path) as stored, within_memory(file.path.name):
        if rows is None:
            values = stored[:]
        elif isinstance(stored, h5py.Dataset) and len(rows):
            values = np.stack([stored[row] for row in rows.tolist()])  # h5py takes 20 times as long over a list.
        else:
            values = stored[rows]
        if isinstance(values, np.ndarray):
            # torch needs an array that can be written to, in the machine's byte order.
            native = values.dtype.newbyteorder("=")
            values = torch.from_numpy(np.require(values, native, ["OWNDATA", "WRITEABLE"]))
        features = values.detach().float()
    if not features.sum(1).isfinite().all():
        raise SlideError(f"{file.path.name} holds NaN or infinite features", "extract them again, in float32")
    return features


@lru_cache(maxsize=MAX_KEPT_FILES)
def read_and_keep(file: FeatureFile) -> torch.Tensor:
    """Return a small file's features from memory. They are a copy, so that the file does not stay mapped."""
    return read_rows(file).clone()


@lru_cache(maxsize=MAX_ROWS)
def require_finite(file: FeatureFile) -> None:
    """Refuse a file with NaN or infinite features. It is read for this once, however many folds ask."""
    file.read()
