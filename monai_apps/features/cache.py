"""A frozen encoder whose features are kept on disk, so that each tile is encoded once for all folds and runs.

The cache has a folder for each slide and settings, and in it a file for each choice of tiles.
"""

import hashlib
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from monai_apps.base.digests import digest
from monai_apps.features.files import READER_VERSION
from monai_apps.output.ownership import replacing
from monai_apps.runtime.bag import Bag
from monai_apps.runtime.encoder import TileEncoder
from monai_apps.tiling.selection import Tiles

APPEARANCE_KEY = "looks"
"""The name of a bag's `appearance` in a cached file."""


class CachedEncoder(TileEncoder):
    """A `TileEncoder` of a frozen network that keeps its bags in `folder`. It passes the other arguments on."""

    def __init__(self, folder: str, **encoder: Any) -> None:
        super().__init__(**encoder)
        self.folder = Path(folder)
        self.frozen_network = encoder["network"]

    @cached_property
    def digest(self) -> str:
        """A digest of the weights, of the inferer, and of what the steps before them make of fixed tiles."""
        prepared = self.prepare(probe_tiles(self.tiling.tile_px))
        hashed = hashlib.sha256(self.frozen_network.description.encode())
        hashed.update(prepared.cpu().numpy().tobytes())
        return digest(self.frozen_network.checksum, hashed.hexdigest(), type(self.inferer).__name__, vars(self.inferer))

    def encode(self, tiles: Tiles) -> Bag:
        return read_bag(self.cached_file(tiles))

    def cached_file(self, tiles: Tiles) -> Path:
        """Return the file that holds the bag of these tiles. If there is none yet, write it first."""
        folder = self.slide_folder(tiles)
        path = folder / f"{digest(tiles.cells.tolist())}.safetensors"
        if not path.is_file():
            write_bag(path, self.encode_with_reuse(tiles, folder))
        return path

    def slide_folder(self, tiles: Tiles) -> Path:
        """Return the folder for this slide's bags. Its name is a digest of all that shapes a tile's features."""
        tiling = [float(value) for value in astuple(self.tiling)]
        stain = None if tiles.stain is None else tiles.stain.tolist()
        settings = (READER_VERSION, self.digest, str(self.engine.precision), tiling, stain)
        return self.folder / digest(settings, tiles.survey.slide.fingerprint())

    def encode_with_reuse(self, tiles: Tiles, folder: Path) -> Bag:
        """Encode only the tiles that no file in the folder holds. Outlines and TumorNet choose many of the same."""

        def numbers_of(cells: np.ndarray) -> np.ndarray:
            return cells[:, 0] + cells[:, 1] * tiles.grid.cols

        parts = []
        missing = tiles.cells
        for path in sorted(folder.glob("[!.]*.safetensors")):
            earlier = read_bag(path)
            is_wanted = np.isin(numbers_of(earlier.cells), numbers_of(missing))
            if is_wanted.any():
                parts.append(earlier.rows(is_wanted))
                missing = missing[~np.isin(numbers_of(missing), numbers_of(earlier.cells))]
        new = super().encode(replace(tiles, cells=missing))
        if len(new.cells):
            parts.append(new)
        return replace(Bag.concatenate(parts), remark=new.remark)


def probe_tiles(tile_px: int) -> torch.Tensor:
    """Return four fixed uint8 tiles, bright and dark, on which a change to the preprocessing would show."""
    ramp = torch.arange(3 * tile_px**2).remainder(251).view(3, tile_px, tile_px)
    ramps = torch.stack([ramp, ramp // 4])
    return torch.cat([ramps, 255 - ramps]).byte()


@dataclass(frozen=True)
class CachedBag:
    """A bag that stays in its file until it is needed."""

    path: Path
    count: int

    def __len__(self) -> int:
        return self.count

    def bag(self, rows: np.ndarray | None = None) -> Bag:
        """Return all tiles, or those at `rows`. The file is mapped, so that only they are read."""
        whole = read_bag(self.path)
        return whole if rows is None else whole.rows(rows)


def write_bag(path: Path, bag: Bag) -> None:
    tensors = {
        "logits": bag.logits,
        "features": bag.features,
        APPEARANCE_KEY: bag.appearance,
        "cells": torch.tensor(bag.cells).contiguous(),
    }
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata={"remark": bag.remark}))


def read_bag(path: Path) -> Bag:
    with safetensors.safe_open(path, "pt") as file:
        return Bag(
            cells=file.get_tensor("cells").numpy(),
            logits=file.get_tensor("logits"),
            features=file.get_tensor("features"),
            appearance=file.get_tensor(APPEARANCE_KEY),
            remark=file.metadata()["remark"],
        )
