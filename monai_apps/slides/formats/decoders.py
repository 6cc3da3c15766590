"""The interface of a decoder, its errors, and the two decoders that read whole pyramids: OpenSlide and cuCIM.

Decoders run in the helper processes of `isolation`.
"""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

import numpy as np
import openslide
import tifffile

from monai_apps.base.errors import SlideError
from monai_apps.slides.formats.header import Header
from monai_apps.slides.formats.pixels import flatten_onto_white
from monai_apps.slides.isolation import bytes_printed

ICC_POLICY = "ignore"
# The most pixels that may have to be decoded in one piece.
MAX_PLAIN_PIXELS = 150_000_000
CONVERT_TO_OME = "convert it to OME-TIFF with bioformats2raw, then raw2ometiff --rgb"
SAVE_TILED = "save it in tiles (vips tiffsave IN OUT.tif --tile --pyramid --bigtiff)"
# JPEG and Aperio's two kinds of JPEG 2000. cuCIM 26.10 crashes on deflate with a predictor.
CUCIM_COMPRESSIONS = {7, 33003, 33005}
# The side of the square on which cuCIM is compared with another decoder.
CUCIM_SAMPLE_PX = 32


class CorruptPixels(SlideError):
    """Part of a region does not decode. The rest of the slide may."""


class Incomplete(SlideError):
    """The file may be one that is still being copied."""


class Decoder(Protocol):
    """Reads a file's pixels as 8-bit RGB, white where nothing was scanned, and ignores any ICC profile."""

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        """Return a region as (height, width, 3), or raise `CorruptPixels`.

        `level` is a `Level.raster` of the file's header, and `x` and `y` count pixels of that level.
        """


class OpenSlideDecoder:
    """Reads the scanners' own formats, and most DICOM."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.slide = openslide.OpenSlide(path)

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        downsample = self.slide.level_downsamples[level]
        location = (round(x * downsample), round(y * downsample))
        try:
            region = self.slide.read_region(location, level, (width, height))
        except openslide.OpenSlideError as error:
            # After one error a handle refuses every read.
            self.slide = openslide.OpenSlide(self.path)
            raise CorruptPixels(str(error)) from error
        return flatten_onto_white(region)


class CuCimDecoder:
    """Reads SVS and plain tiled TIFF faster than the other decoders do. cuCIM need not be installed."""

    def __init__(self, path: Path) -> None:
        from cucim.clara import CuImage

        self.image = CuImage(str(path))
        self.downsamples = self.image.resolutions["level_downsamples"]

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        # cuCIM rounds down to the level's pixel, so aim at its middle.
        location = [int((edge + 0.5) * self.downsamples[level]) for edge in (x, y)]
        printed_before = bytes_printed()
        try:
            region = self.image.read_region(location, (width, height), level)
        except RuntimeError as error:
            raise CorruptPixels(str(error).strip()) from error
        if bytes_printed() > printed_before:
            raise CorruptPixels("corrupt JPEG data")
        return np.asarray(region)


def prefer_cucim(header: Header, path: Path, reference: Decoder) -> Header:
    """Return the header with cuCIM as its decoder, if cuCIM sees the same levels and pixels as `reference`."""
    if find_spec("cucim") is None or not has_tiles_that_cucim_reads(path):
        return header
    level_sizes = tuple(level.size for level in header.planes[0])
    width, height = level_sizes[0]
    sample = (0, width // 2, height // 2, min(CUCIM_SAMPLE_PX, width // 2), min(CUCIM_SAMPLE_PX, height // 2))
    try:
        cucim = CuCimDecoder(path)
        if cucim.image.resolutions["level_dimensions"] != level_sizes:
            return header
        difference = np.abs(cucim.read(*sample).astype(int) - reference.read(*sample)).max()
    except (CorruptPixels, ImportError, RuntimeError, ValueError):
        return header
    return replace(header, decoder="cucim") if difference <= 1 else header


def has_tiles_that_cucim_reads(path: Path) -> bool:
    """Return whether a TIFF has tiled pages, all of them 8-bit RGB in one of the `CUCIM_COMPRESSIONS`."""
    with tifffile.TiffFile(path) as tiff:
        tiled_pages = [page for page in tiff.pages if isinstance(page, tifffile.TiffPage) and page.is_tiled]
    for page in tiled_pages:
        if page.compression not in CUCIM_COMPRESSIONS or page.shaped[-1] != 3 or page.bitspersample != 8:
            return False
    return len(tiled_pages) > 0
