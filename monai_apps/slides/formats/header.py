"""What a file says of its scan, whatever its format."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Size = tuple[int, int]
"""A width and a height."""
# Spacings are written with few digits, which would add up to many pixels in the far corner.
WHOLE_RATIO_WITHIN = 0.03


@dataclass(frozen=True, kw_only=True)
class SlideFile:
    """A file whose header is to be read."""

    path: Path
    series: tuple[Path, ...]
    """All the files of a DICOM slide. It is empty for any other."""
    vendor: str | None
    """The name of its format in OpenSlide, if OpenSlide knows it."""
    scene: int | None
    """The scene that the user chose, counted from 1."""

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()


@dataclass(frozen=True)
class Level:
    """One resolution of one focal plane."""

    raster: int
    """The number by which the decoder knows it."""
    size: Size
    downsample: tuple[float, float]
    """It is given for x and y. OpenSlide's single figure, the mean of both, drifts in a long slide's far corner."""


Pyramid = tuple[Level, ...]
"""The levels of one focal plane, the finest first."""


@dataclass(frozen=True)
class StatedScale:
    """The microns per pixel that a file states, plausible or not."""

    x: float | None = None
    y: float | None = None
    power: float = 0
    """The magnification of the objective, or 0 if the file does not state it."""
    why_missing: str = "the file does not state its scale"
    """What to tell the user if there is no scale."""


@dataclass(frozen=True, kw_only=True)
class Header:
    """All that must be known of a file before its pixels are read."""

    decoder: str
    """A key of `containers.DECODERS`."""
    planes: tuple[Pyramid, ...]
    scale: StatedScale
    vendor: str
    bounds: tuple[int, int, int, int] | None = None
    """The scanned area's x, y, width and height, if it is not the whole of level 0."""
    comment: str = ""
    """The description that the file's writer left in it."""
    remark: str = ""
    """What was chosen or passed over in the file."""
    in_strips: bool = False
    """Whether the pixels are stored in strips as wide as the slide, and not in tiles."""


def make_level(raster: int, size: Size, full_size: Size, spacing_ratio: float | None = None) -> Level:
    """Return a level with its downsample.

    `spacing_ratio` is the level's stated pixel spacing over that of level 0. A level may be padded to whole tiles,
    so where its size and its spacing disagree, the spacing is believed.
    """
    x, y = np.divide(full_size, size).tolist()

    def explains_size(ratio: float) -> bool:
        return bool(np.abs(np.divide(full_size, ratio) - size).max() < 1)

    if spacing_ratio and not explains_size(spacing_ratio):
        if abs(round(spacing_ratio) / spacing_ratio - 1) < WHOLE_RATIO_WITHIN:
            spacing_ratio = float(round(spacing_ratio))
        if not explains_size(spacing_ratio):
            x = y = spacing_ratio
    return Level(raster=raster, size=size, downsample=(x, y))


def pyramids_by_plane(resolutions: Collection[Sequence[Level]], plane_count: int) -> tuple[Pyramid, ...]:
    """Return a pyramid for each focal plane, given the planes that are stored at each resolution.

    A resolution that does not have every plane gives its first to all the pyramids.
    """
    pyramids = []
    for plane in range(plane_count):
        levels = [stored[plane] if len(stored) == plane_count else stored[0] for stored in resolutions]
        pyramids.append(tuple(levels))
    return tuple(pyramids)
