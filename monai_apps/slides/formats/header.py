"""What a file says of its scan, whatever the container."""

from dataclasses import dataclass

import numpy as np

Size = tuple[int, int]
# Spacings are written with few digits, which would add up to many pixels in the far corner.
WHOLE_RATIO_WITHIN = 0.03


@dataclass(frozen=True)
class Level:
    raster: int
    """Its number for the decoder."""
    size: Size
    downsample: tuple[float, float]
    """Per axis: OpenSlide's single figure, the mean of both, drifts in the far corner of a long slide."""


@dataclass(frozen=True)
class StatedScale:
    x: float | None = None
    y: float | None = None
    power: float = 0
    absence: str = "the file does not state its scale"
    """What to say if there is none."""


@dataclass(frozen=True, kw_only=True)
class Header:
    decoder: str
    planes: tuple[tuple[Level, ...], ...]
    """The levels of each focal plane, the finest first."""
    scale: StatedScale
    vendor: str
    bounds: tuple[int, int, int, int] | None = None
    """The scanned area's x, y, width and height, if it is not the whole of level 0."""
    comment: str = ""
    remark: str = ""
    in_strips: bool = False


def level_of(raster: int, size: Size, full: Size, spacing_ratio: float | None = None) -> Level:
    """A level may be padded to whole tiles, so its stated spacing comes before its size."""
    x, y = np.divide(full, size).tolist()

    def fits(ratio: float) -> bool:
        return bool(np.abs(np.divide(full, ratio) - size).max() < 1)

    if spacing_ratio and not fits(spacing_ratio):
        if abs(round(spacing_ratio) / spacing_ratio - 1) < WHOLE_RATIO_WITHIN:
            spacing_ratio = float(round(spacing_ratio))
        if not fits(spacing_ratio):
            x = y = spacing_ratio
    return Level(raster, size, (x, y))
