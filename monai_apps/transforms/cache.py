"""Decoded tiles on disk, so that training decodes each once."""

import os
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np

from monai_apps.slides.slide import Slide
from monai_apps.tiling.grid import Tiling

Cell = tuple[int, int]
GridKey = tuple[Slide, float, int]


def grid_key(slide: Slide, tiling: Tiling) -> GridKey:
    """Return all that decides a cell's pixels. The rest of a tiling only says which tiles count."""
    return slide, tiling.tile_um, tiling.tile_px


class TileCache:
    """Keeps tiles in one nameless file, which the system removes when the process ends, however it ends.

    It grows to `gigabytes` or half the free disk, whichever is less, and the ranks share that. Tiles beyond it are
    read from their slides.
    """

    def __init__(self, folder: Path | str, gigabytes: float = 100) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        rank_count = int(os.environ.get("WORLD_SIZE", 1))
        self.max_bytes = min(gigabytes * 1e9, shutil.disk_usage(folder).free / 2) / rank_count
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lives as long as the cache)
        self.used_bytes = 0
        self.offsets: dict[GridKey, dict[Cell, int]] = {}
        self.lock = threading.Lock()
        self.owner_pid = os.getpid()

    def put(self, slide: Slide, tiling: Tiling, cells: np.ndarray, pixels: np.ndarray) -> None:
        """Store those of the tiles that are new, for as long as there is room."""
        # Forked loader workers share the file but not the index, so they only read.
        if os.getpid() != self.owner_pid:
            return
        offsets = self.offsets.setdefault(grid_key(slide, tiling), {})
        for (col, row), tile in zip(cells.tolist(), pixels, strict=True):
            if (col, row) in offsets:
                continue
            offset = self.append(tile)
            if offset is None:
                return
            offsets[col, row] = offset

    def append(self, tile: np.ndarray) -> int | None:
        """Write a tile at the end of the file and return its offset, or None if there is no room."""
        with self.lock:
            offset = self.used_bytes
            if offset + tile.nbytes > self.max_bytes:
                return None
            self.used_bytes += tile.nbytes
        try:
            written = os.pwrite(self.file.fileno(), tile.tobytes(), offset)
        except OSError:
            written = 0
        if written < tile.nbytes:
            self.max_bytes = 0  # The disk is full, so the cache stops growing.
            return None
        return offset

    def get(self, slide: Slide, tiling: Tiling, col: int, row: int) -> np.ndarray | None:
        """Return a tile as uint8 (px, px, 3), or None if it is not stored."""
        offsets = self.offsets.get(grid_key(slide, tiling), {})
        offset = offsets.get((col, row))
        if offset is None:
            return None
        tile = np.empty((tiling.tile_px, tiling.tile_px, 3), np.uint8)
        os.preadv(self.file.fileno(), [tile.data], offset)
        return tile

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None: a spawned worker cannot share the file, and goes without a cache."""
        return type(None), ()
