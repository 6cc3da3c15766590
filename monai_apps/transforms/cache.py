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


def key_of(slide: Slide, tiling: Tiling) -> tuple[object, ...]:
    """The rest of a tiling says which tiles count, and changes no pixel."""
    return slide, tiling.tile_um, tiling.tile_px


class TileCache:
    """One nameless file, which the system removes when the process ends, however it ends.

    It grows to `gigabytes` or half the free disk, whichever is less. Tiles beyond that are read from their slides.
    """

    def __init__(self, folder: Path | str, gigabytes: float = 100) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        self.limit = min(gigabytes * 1e9, shutil.disk_usage(folder).free / 2) / ranks
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lives as long as the cache)
        self.size = 0
        self.offsets: dict[tuple[object, ...], dict[tuple[int, int], int]] = {}
        self.lock = threading.Lock()
        self.owner = os.getpid()

    def put(self, slide: Slide, tiling: Tiling, cells: np.ndarray, pixels: np.ndarray) -> None:
        # Forked loader workers share the file but not the index, so they only read.
        if os.getpid() != self.owner:
            return
        for (col, row), tile in zip(cells.tolist(), pixels, strict=True):
            if (col, row) in self.offsets.get(key_of(slide, tiling), {}):
                continue
            with self.lock:
                offset = self.size
                if offset + tile.nbytes > self.limit:
                    return
                self.size += tile.nbytes
            try:
                written = os.pwrite(self.file.fileno(), tile.tobytes(), offset)
            except OSError:
                written = 0
            if written < tile.nbytes:
                self.limit = 0
                return
            self.offsets.setdefault(key_of(slide, tiling), {})[col, row] = offset

    def get(self, slide: Slide, tiling: Tiling, col: int, row: int) -> np.ndarray | None:
        offset = self.offsets.get(key_of(slide, tiling), {}).get((col, row))
        if offset is None:
            return None
        tile = np.empty((tiling.tile_px, tiling.tile_px, 3), np.uint8)
        os.preadv(self.file.fileno(), [tile.data], offset)
        return tile

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker cannot share the file, and goes without."""
        return type(None), ()
