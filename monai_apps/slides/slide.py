"""A slide, read in microns. Positions are (x, y) in level-0 pixels as OpenSlide counts them."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monai_apps.base.digests import digest, file_stamp
from monai_apps.base.errors import remarks
from monai_apps.slides.formats.dicom import dicom_files, files_of_series, is_dicom
from monai_apps.slides.formats.header import Pyramid, Size
from monai_apps.slides.isolation import run_isolated
from monai_apps.slides.resample import Request, read_boxes

# A level that is this little too coarse still serves: downsamples of 64.08 and pixels of 0.2527 µm are usual.
LEVEL_TOLERANCE = 1.02
# The side of a block in stored pixels: 33 MB, and few stored tiles cut by its edge.
BLOCK_PX = 3300
# A block of a file in strips is as wide as it can be, with the same area and at least this many rows.
MIN_BLOCK_ROWS = 64


@dataclass(frozen=True, kw_only=True)
class Slide:
    """One focal plane of one scan. It holds no open file, so it can be pickled, forked and kept by the thousand."""

    path: Path
    series: tuple[Path, ...]
    """All the files of a DICOM slide, as they were when it was opened. It is empty for any other."""
    mpp: float
    """The microns per pixel of level 0, at which the slide is read."""
    file_mpp: float | None
    """The microns per pixel that the file states, usable or not."""
    decoder: str
    """A key of `formats.containers.DECODERS`."""
    levels: Pyramid
    bounds: tuple[int, int, int, int] | None
    """The scanned area's x, y, width and height, if it is not the whole of level 0."""
    vendor: str
    synthetic: bool
    """Whether the demo drew it."""
    in_strips: bool
    """Whether the pixels are stored in strips as wide as the slide, and not in tiles."""
    file_remark: str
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
        """A remark if the slide is read at another scale than its file states."""
        if self.file_mpp is None or math.isclose(self.mpp, self.file_mpp, rel_tol=1e-3):
            return ""
        return f"read at the given {self.mpp:.4g} µm per pixel, though the file states {self.file_mpp:.4g}"

    @property
    def remark(self) -> str:
        return remarks(self.file_remark, self.scale_remark)

    def read(self, boxes: np.ndarray, size: Size, level: int | None = None) -> np.ndarray:
        """Return neighbouring boxes of one size, each resampled to `size`, as uint8 (n, height, width, 3).

        A box is (left, top, right, bottom). With no `level`, the coarsest one that is fine enough is read.
        """
        return run_isolated(read_boxes, self.request(boxes, size, level))

    def request(self, boxes: np.ndarray, size: Size, level: int | None = None) -> Request:
        """Return what a helper process needs to carry out a `read`."""
        if level is None:
            left, _, right, _ = boxes[0]
            level = self.level_for(shrink=(right - left) / size[0])
        source = self.levels[level]
        downsample_x, downsample_y = source.downsample
        return Request(
            path=self.path,
            series=self.series,
            decoder=self.decoder,
            level=source.raster,
            level_size=source.size,
            level_mpp=self.mpp * min(source.downsample),
            boxes=boxes / (downsample_x, downsample_y, downsample_x, downsample_y),
            size=size,
        )

    def downsample(self, level: int) -> np.ndarray:
        """Return how many times smaller than level 0 a level is, in x and in y."""
        return np.array(self.levels[level].downsample)

    def level_for(self, shrink: float) -> int:
        """Return the coarsest level that is fine enough for a picture `shrink` times smaller than level 0."""
        limit = shrink * LEVEL_TOLERANCE
        fine_enough = [number for number, level in enumerate(self.levels) if min(level.downsample) <= limit]
        return max(fine_enough, default=0)

    def block_size(self, shrink: float) -> np.ndarray:
        """Return the width and height, in level-0 pixels, of a block that is worth reading at once."""
        level = self.levels[self.level_for(shrink)]
        area = BLOCK_PX**2
        width = BLOCK_PX
        if self.in_strips:  # A strip is decoded across the whole slide, whatever part of it is wanted.
            width = max(BLOCK_PX, min(level.size[0], area // MIN_BLOCK_ROWS))
        return np.array([width, area / width]) * min(level.downsample)

    @property
    def scanner(self) -> str:
        """The format and the scale. Where no site is given, these tell one lab's slides from another's."""
        return f"{self.vendor} {self.mpp:.2g}"

    def fingerprint(self) -> str:
        """Return a digest that changes with the slide's files, its scale, its scene and its focal plane."""
        # Users' caches are named by this digest, so the text must stay as it is, whatever becomes of `Level`.
        levels = [
            f"Level(raster={level.raster}, size={level.size}, downsample={level.downsample})" for level in self.levels
        ]
        return digest(file_stamps(self.path), self.mpp, levels)


def files_of(path: Path) -> list[Path]:
    """Return all the files of a slide. DICOM and MIRAX keep their pixels in other files than the one that is named."""
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an unreadable or overlong path)
        return dicom_files(path) or [path]
    if is_dicom(path):
        return files_of_series(path) or [path]
    if path.suffix.lower() == ".mrxs":
        # Slidedat.ini holds the scale. Results may lie in this folder too.
        parts = [file for file in path.with_suffix("").glob("*") if file.suffix.lower() in (".dat", ".ini")]
        return [path, *sorted(parts)]
    return [path]


def file_stamps(path: Path) -> list[object]:
    """Return the path, size and time of each of a slide's files."""
    return [file_stamp(file) for file in files_of(path)]
