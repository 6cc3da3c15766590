"""A slide, read in microns. Positions are (x, y) in level-0 pixels as OpenSlide counts them."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monai_apps.digests import digest, sampled_digest, stamp
from monai_apps.errors import SlideError
from monai_apps.slides.decoders import read_header
from monai_apps.slides.dicom import is_dicom_result, series_in, series_of
from monai_apps.slides.isolation import isolated
from monai_apps.slides.resample import Request, read_boxes
from monai_apps.slides.scale import resolve_mpp, stated_mpp

SYNTHETIC_MARK = "melapath synthetic slide"
MAX_SIDE_PX = 1_000_000
# A level that is this little too coarse still serves: downsamples of 64.08 and pixels of 0.2527 µm are usual.
LEVEL_TOLERANCE = 1.02
# The side of a block in stored pixels: 27 MB, and few stored tiles cut by its edge.
BLOCK_PX = 3000


@dataclass(frozen=True, kw_only=True)
class Slide:
    """Holds no open file, so it can be pickled, forked and kept by the thousand."""

    path: Path
    mpp: float
    file_mpp: float | None
    """What the file states, usable or not."""
    decoder: str
    levels: tuple[tuple[int, int], ...]
    bounds_origin: tuple[int, int]
    """Where the scanned area starts. QuPath counts from here."""
    vendor: str
    synthetic: bool

    @property
    def width(self) -> int:
        return self.levels[0][0]

    @property
    def height(self) -> int:
        return self.levels[0][1]

    @property
    def scale_remark(self) -> str:
        if self.file_mpp is None or math.isclose(self.mpp, self.file_mpp, rel_tol=1e-3):
            return ""
        return f"read at the given {self.mpp:.4g} µm per pixel, though the file states {self.file_mpp:.4g}"

    def fingerprint(self) -> str:
        return digest(file_stamps(self.path), self.mpp)

    def downsample(self, level: int) -> np.ndarray:
        """Per axis: OpenSlide's single figure, the mean of both, drifts in the far corner of a long slide."""
        return np.divide(self.levels[0], self.levels[level])

    def level_for(self, shrink: float) -> int:
        """The coarsest level that is fine enough for a picture `shrink` times smaller than level 0."""
        fine = [n for n in range(len(self.levels)) if self.downsample(n).min() <= shrink * LEVEL_TOLERANCE]
        return max(fine, default=0)

    def block_side(self, shrink: float) -> float:
        """The side, in level-0 pixels, of a block that is worth reading at once."""
        return float(BLOCK_PX * self.downsample(self.level_for(shrink)).min())

    def request(self, boxes: np.ndarray, size: tuple[int, int], level: int | None = None) -> Request:
        if level is None:
            level = self.level_for((boxes[0, 2] - boxes[0, 0]) / size[0])
        return Request(
            path=self.path,
            decoder=self.decoder,
            level=level,
            level_size=self.levels[level],
            level_mpp=self.mpp * float(self.downsample(level).min()),
            boxes=boxes / np.tile(self.downsample(level), 2),
            size=size,
        )

    def read(self, boxes: np.ndarray, size: tuple[int, int], level: int | None = None) -> np.ndarray:
        """Neighbouring boxes (left, top, right, bottom) of one size, as uint8 (n, height, width, 3)."""
        return isolated(read_boxes, self.request(boxes, size, level))


def file_stamps(path: Path) -> list[object]:
    """DICOM and MIRAX keep their pixels in other files than the one that is named."""
    files = [path]
    if path.suffix.lower() == ".dcm":
        files += sorted(path.parent.glob("*.[dD][cC][mM]"))
    elif path.suffix.lower() == ".mrxs":
        # Slidedat.ini holds the scale. Results may lie in this folder too.
        files += sorted(file for file in path.with_suffix("").glob("*") if file.suffix.lower() in (".dat", ".ini"))
    elif os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an unreadable or overlong path)
        files += sorted(path.glob("*.[dD][cC][mM]"))
    return [stamp(file) for file in files if not is_dicom_result(file)]


def slide_file(path: Path) -> Path:
    try:
        if not path.is_dir():
            with path.open("rb"):
                return path
        series = series_in(sorted(file for file in path.iterdir() if file.suffix.lower() == ".dcm"))
    except OSError as error:
        raise SlideError(f"{path}: {error.strerror}; check the path, which is relative to the manifest") from error
    if len(series) != 1:
        raise SlideError(f"a folder with {len(series)} DICOM series; name one file of the slide")
    return series[0][0]


def scan_digest(path: Path) -> str | None:
    """The same for a copy under any name. None for a file that is missing or empty."""
    try:
        path = slide_file(path)
        if path.suffix.lower() == ".dcm" and (series := series_of(path)):
            return digest(series)
        parts = sorted(path.with_suffix("").glob("*.dat")) if path.suffix.lower() == ".mrxs" else []
        sizes = [part.stat().st_size for part in parts]
        return digest(sampled_digest(path), sizes) if path.stat().st_size else None
    except (SlideError, OSError):
        return None


def open_slide(path: Path | str, mpp: float | None = None, fallback_mpp: float | None = None) -> Slide:
    """`path` is a slide file, or a folder with one DICOM series.

    `mpp` overrides the file, and `fallback_mpp` serves if the file has no usable scale.
    """
    path = slide_file(Path(path).absolute())
    header = isolated(read_header, path)
    if max(header.levels[0]) > MAX_SIDE_PX:
        raise SlideError(f"{max(header.levels[0]):,} px long, and the limit is {MAX_SIDE_PX:,}; crop it")
    properties = header.properties
    return Slide(
        path=path,
        mpp=resolve_mpp(properties, mpp, fallback_mpp),
        file_mpp=stated_mpp(properties, "x"),
        decoder=header.decoder,
        levels=header.levels,
        bounds_origin=(int(properties.get("openslide.bounds-x", 0)), int(properties.get("openslide.bounds-y", 0))),
        vendor=properties.get("openslide.vendor", "image"),
        synthetic=SYNTHETIC_MARK in properties.get("openslide.comment", ""),
    )
