"""A slide, read in microns. Positions are (x, y) in level-0 pixels as OpenSlide counts them."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monai_apps.base.digests import digest, stamp
from monai_apps.base.errors import remarks
from monai_apps.slides.formats.dicom import dicom_files, files_of_series, is_dicom
from monai_apps.slides.formats.header import Level, Size
from monai_apps.slides.isolation import isolated
from monai_apps.slides.resample import Request, read_boxes

# A level that is this little too coarse still serves: downsamples of 64.08 and pixels of 0.2527 µm are usual.
LEVEL_TOLERANCE = 1.02
# The side of a block in stored pixels: 33 MB, and few stored tiles cut by its edge.
BLOCK_PX = 3300


@dataclass(frozen=True, kw_only=True)
class Slide:
    """Holds no open file, so it can be pickled, forked and kept by the thousand."""

    path: Path
    mpp: float
    file_mpp: float | None
    """What the file states, usable or not."""
    decoder: str
    levels: tuple[Level, ...]
    bounds: tuple[int, int, int, int] | None
    vendor: str
    synthetic: bool
    in_strips: bool
    reading: str
    """What was chosen or passed over in the file."""

    @property
    def size(self) -> Size:
        return self.levels[0].size

    @property
    def width(self) -> int:
        return self.size[0]

    @property
    def height(self) -> int:
        return self.size[1]

    @property
    def bounds_origin(self) -> tuple[int, int]:
        """Where the scanned area starts. QuPath counts from here."""
        return self.bounds[:2] if self.bounds else (0, 0)

    @property
    def scale_remark(self) -> str:
        if self.file_mpp is None or math.isclose(self.mpp, self.file_mpp, rel_tol=1e-3):
            return ""
        return f"read at the given {self.mpp:.4g} µm per pixel, though the file states {self.file_mpp:.4g}"

    @property
    def remark(self) -> str:
        return remarks(self.reading, self.scale_remark)

    def fingerprint(self) -> str:
        return digest(file_stamps(self.path), self.mpp, self.levels)

    def downsample(self, level: int) -> np.ndarray:
        return np.array(self.levels[level].downsample)

    def level_for(self, shrink: float) -> int:
        """The coarsest level that is fine enough for a picture `shrink` times smaller than level 0."""
        fine = [n for n, level in enumerate(self.levels) if min(level.downsample) <= shrink * LEVEL_TOLERANCE]
        return max(fine, default=0)

    def block_size(self, shrink: float) -> np.ndarray:
        """The width and height, in level-0 pixels, of a block that is worth reading at once."""
        level = self.levels[self.level_for(shrink)]
        # A strip is decoded across the whole slide, whatever part of it is wanted.
        width = max(BLOCK_PX, min(level.size[0], BLOCK_PX**2 // 64)) if self.in_strips else BLOCK_PX
        return np.array([width, BLOCK_PX**2 / width]) * min(level.downsample)

    def request(self, boxes: np.ndarray, size: Size, level: int | None = None) -> Request:
        own = self.levels[self.level_for((boxes[0, 2] - boxes[0, 0]) / size[0]) if level is None else level]
        return Request(
            path=self.path,
            decoder=self.decoder,
            level=own.raster,
            level_size=own.size,
            level_mpp=self.mpp * min(own.downsample),
            boxes=boxes / (own.downsample * 2),
            size=size,
        )

    def read(self, boxes: np.ndarray, size: Size, level: int | None = None) -> np.ndarray:
        """Neighbouring boxes (left, top, right, bottom) of one size, as uint8 (n, height, width, 3)."""
        return isolated(read_boxes, self.request(boxes, size, level))


def files_of(path: Path) -> list[Path]:
    """DICOM and MIRAX keep their pixels in other files than the one that is named."""
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an unreadable or overlong path)
        return dicom_files(path) or [path]
    if is_dicom(path):
        return files_of_series(path) or [path]
    if path.suffix.lower() == ".mrxs":
        # Slidedat.ini holds the scale. Results may lie in this folder too.
        return [
            path,
            *sorted(file for file in path.with_suffix("").glob("*") if file.suffix.lower() in (".dat", ".ini")),
        ]
    return [path]


def file_stamps(path: Path) -> list[object]:
    return [stamp(file) for file in files_of(path)]
