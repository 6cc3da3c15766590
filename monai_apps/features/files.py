"""One slide's tile features in a file: TRIDENT's, STAMP's or CLAM's `.h5`, a `.pt` or a `.npy`. Rows stay on disk."""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from monai_apps.base.digests import stamp
from monai_apps.base.errors import SlideError
from monai_apps.cohort.tables import MAX_ROWS
from monai_apps.slides.slide import Slide

READING = 2
"""Raise it when a change to `slides` gives a tile other pixels, or another verdict. No other code shapes features."""
DATASETS = ("features", "feats")
MAX_VALUES = 2**30
KEPT_FILES, KEPT_VALUES = 2048, 2**16
"""Small files stay in memory, half a gigabyte of them at most: opening one takes longer than training on it."""
TEN_X_MPP = 1.0
FIRST_STAMP_PX, FIRST_STAMP_UM = 224, 256
FORMS = "give .h5 from TRIDENT, STAMP or CLAM, or .pt or .npy of shape (tiles, width)"


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The array of features, mapped and not read."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise SlideError(f"{path}: no such file; check the features column")
    try:
        if suffix in (".h5", ".hdf5"):
            with h5py.File(path, "r") as file:
                if not (names := [name for name in DATASETS if name in file]):
                    raise SlideError(f"{path.name} holds {', '.join(file) or 'nothing'}, and no features; {FORMS}")
                yield file[names[0]]
        elif suffix == ".npy":
            yield np.load(path, mmap_mode="r", allow_pickle=False)
        elif suffix in (".pt", ".pth"):
            with path.open("rb") as file:
                is_zip = file.read(2) == b"PK"  # Only those of torch 1.6 and later can be mapped.
            yield torch.load(path, "cpu", weights_only=True, mmap=is_zip)
        else:
            raise SlideError(f"{path.name} is no file of features; {FORMS}")
    except pickle.UnpicklingError as error:
        raise SlideError(f"{path.name} holds more than a tensor, and its code is never run; {FORMS}") from error
    except (OSError, ValueError, RuntimeError, EOFError, KeyError, IndexError, TypeError) as error:
        raise SlideError(f"{path.name} cannot be read ({' '.join(str(error).split())[:100]}); {FORMS}") from error


@dataclass(frozen=True, kw_only=True)
class FeatureFile:
    path: Path
    version: object
    tiles: int
    width: int
    encoder: str = ""
    checksum: str = ""
    """Of the encoder's weights, in the files that melapath writes."""
    tile_um: float | None = None
    synthetic: bool = False

    @classmethod
    def at(cls, path: Path) -> "FeatureFile":
        return header(path, stamp(path))

    def read(self, rows: np.ndarray | None = None) -> torch.Tensor:
        """`rows` ascend."""
        if self.tiles * self.width > KEPT_VALUES:
            return read_rows(self, rows)
        return kept_rows(self) if rows is None else kept_rows(self)[rows]

    def boxes(self, slide: Slide) -> np.ndarray | None:
        """Each tile's (left, top, right, bottom) in level-0 pixels, if the file says where they lie."""
        with opened(self.path) as features:
            if not isinstance(features, h5py.Dataset) or "coords" not in features.file:
                return None
            corners, about = np.asarray(features.file["coords"], float), dict(features.file["coords"].attrs)
            is_stamps, px_per_unit = features.name == "/feats", 1.0
            if is_stamps:
                px_per_unit = (1 if stamp_tile_um(features.file) else FIRST_STAMP_UM / FIRST_STAMP_PX) / slide.mpp
        if corners.shape != (self.tiles, 2) or not np.isfinite(corners).all():
            raise SlideError(f"{self.path.name}: its coords do not fit its {self.tiles} tiles; extract them again")
        # CLAM does not store a tile's size.
        side = self.tile_um / slide.mpp if is_stamps and self.tile_um else about.get("patch_size_level0")
        if not (side := side or (None if is_stamps else spacing(corners))):
            return None
        corners, size = corners * px_per_unit, (about.get("level0_width"), about.get("level0_height"))
        if (corners >= slide.size).any() or (corners < -side).any() or (all(size) and size != slide.size):
            raise SlideError(
                f"{self.path.name} was made from a scan of another size than {slide.path.name}; "
                "check the manifest's slide and features columns"
            )
        return np.hstack([corners, corners + side])


def spacing(corners: np.ndarray) -> float | None:
    """The commonest step from a tile to the next in its row or column."""
    steps = []
    for along, across in (corners.T, corners.T[::-1]):
        order = np.lexsort([along, across])
        steps.append(np.diff(along[order])[np.diff(across[order]) == 0])
    values, counts = np.unique([step for step in np.concatenate(steps) if step > 0], return_counts=True)
    return float(values[counts.argmax()]) if len(values) else None


def text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def stamp_tile_um(file: h5py.File) -> float | None:
    """STAMP 2 counts in microns, and says so in one of two ways."""
    return file.attrs.get("tile_size_um", file.attrs.get("tile_size") if text(file.attrs.get("unit")) == "um" else None)


def stated(features: h5py.Dataset) -> dict[str, Any]:
    """What an `.h5` file says of its encoder and its tiles."""
    file, own = features.file, features.attrs
    coords = file.get("coords")
    about = {} if coords is None else coords.attrs
    tile_um = stamp_tile_um(file)
    if not tile_um and about.get("patch_size") and about.get("target_magnification"):
        tile_um = about["patch_size"] * TEN_X_MPP * 10 / about["target_magnification"]
    elif not tile_um and features.name == "/feats" and coords is not None and spacing(coords[:]) == FIRST_STAMP_PX:
        tile_um = FIRST_STAMP_UM
    # Older TRIDENT names its encoder only through the folder that it wrote to.
    folder = re.search(r"(?:^|/)features_([^/]+)/?$", text(own.get("savetodir", "")))
    return {
        "encoder": text(own.get("encoder") or file.attrs.get("extractor") or (folder[1] if folder else "")),
        "checksum": text(own.get("melapath_checksum", "")),
        "tile_um": round(float(tile_um), 3) if tile_um else None,
        "synthetic": bool(own.get("melapath_synthetic")),
    }


@lru_cache(maxsize=MAX_ROWS)
def header(path: Path, version: object) -> FeatureFile:
    with opened(path) as features:
        shape, kind = tuple(getattr(features, "shape", ())), str(getattr(features, "dtype", ""))
        if len(shape) != 2 or not shape[1] or "float" not in kind:
            held = f"{kind.removeprefix('torch.')} of shape {shape}" if kind else f"a {type(features).__name__}"
            raise SlideError(f"{path.name} holds {held}, and no table of decimal numbers; {FORMS}")
        if shape[0] * shape[1] > MAX_VALUES:
            raise SlideError(f"{path.name} holds {shape[0]:,} x {shape[1]:,} numbers, and the limit is {MAX_VALUES:,}")
        about = stated(features) if isinstance(features, h5py.Dataset) else {}
    return FeatureFile(path=path, version=version, tiles=shape[0], width=shape[1], **about)


def read_rows(file: FeatureFile, rows: np.ndarray | None = None) -> torch.Tensor:
    with opened(file.path) as features:
        values: Any
        if isinstance(features, h5py.Dataset) and rows is not None and len(rows):
            values = np.stack([features[row] for row in rows.tolist()])  # h5py takes 20 times as long over a list.
        else:
            values = features[:] if rows is None else features[rows]
        if isinstance(values, np.ndarray):
            values = torch.from_numpy(np.require(values, values.dtype.newbyteorder("="), ["O", "W"]))
        own = values.detach().float()
    if not own.sum(1).isfinite().all():
        raise SlideError(f"{file.path.name} holds NaN or infinite features; extract them again, in float32")
    return own


@lru_cache(maxsize=KEPT_FILES)
def kept_rows(file: FeatureFile) -> torch.Tensor:
    return read_rows(file).clone()


@lru_cache(maxsize=MAX_ROWS)
def require_finite(file: FeatureFile) -> None:
    """Once for all folds."""
    file.read()
