"""The pixels of a TIFF, read with tifffile: tiles or strips, in any codec that imagecodecs has."""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFrame, TiffPage

from monai_apps.base.errors import SlideError
from monai_apps.slides.formats.decoders import MAX_PLAIN_PIXELS, SAVE_TILED, CorruptPixels
from monai_apps.slides.formats.header import Size
from monai_apps.slides.formats.pixels import assemble_region, convert_to_rgb, to_rgb, to_uint8

Page = TiffPage | TiffFrame
# TIFF and BigTIFF, in either byte order.
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
READABLE_PHOTOMETRICS = {
    PHOTOMETRIC.MINISWHITE,
    PHOTOMETRIC.MINISBLACK,
    PHOTOMETRIC.RGB,
    PHOTOMETRIC.PALETTE,
    PHOTOMETRIC.SEPARATED,
    PHOTOMETRIC.YCBCR,
}
JPEG_COMPRESSIONS = {COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY}
END_OF_JPEG = b"\xff\xd9"
# How many tiles or strips are decoded to find the number of bits that a 16-bit file uses.
SAMPLED_SEGMENTS = 64
# An uncompressed page is read in strips of this many rows.
RAW_STRIP_ROWS = 16


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in TIFF_STARTS


class PageReader:
    """Reads one page's values as they are stored, a segment (a tile or a strip) at a time. It keeps no file open."""

    def __init__(self, path: Path, page: Page) -> None:
        self.path = path
        self.page = page
        # The page whose tags describe this one. tifffile types most of them as optional.
        layout: Any = page.keyframe
        self.layout = layout
        self.decode = layout.decode
        # A pixel's samples lie either in separate planes, or interleaved in one.
        self.separate_samples, _, self.height, self.width, self.interleaved_samples = layout.shaped
        self.is_raw = not layout.is_tiled and layout.is_final and len(page.dataoffsets) == self.separate_samples
        if layout.is_tiled:
            self.segment_size = (layout.tilewidth, layout.tilelength)
        elif self.is_raw:  # One strip may be the whole slide, and its rows can be read alone.
            self.segment_size = (self.width, RAW_STRIP_ROWS)
        else:
            self.segment_size = (self.width, layout.rowsperstrip)
        self.cols = math.ceil(self.width / self.segment_size[0])
        self.rows = math.ceil(self.height / self.segment_size[1])

    @property
    def size(self) -> Size:
        return self.width, self.height

    def require_readable(self) -> None:
        if self.segment_size[0] * self.segment_size[1] > MAX_PLAIN_PIXELS:
            raise SlideError(f"it is compressed in one piece of over {MAX_PLAIN_PIXELS:,} pixels", SAVE_TILED)
        if self.layout.imagedepth > 1:
            raise SlideError("its focal planes are stored as one volume, which is not read", "export a single plane")
        try:
            self.decode(None, 0)  # With no data, this only looks for the codec.
        except (ValueError, NotImplementedError) as error:
            raise SlideError(f"its pixels cannot be decoded ({error})", "export it with JPEG or LZW") from error

    def read_segment(self, col: int, row: int) -> np.ndarray | None:
        """Return a segment as (height, width, samples), or None where nothing was stored."""
        if self.is_raw:
            return stack_channels([self.read_raw_strip(plane, row) for plane in range(self.separate_samples)])
        return stack_channels([self.decode_segment(plane, col, row) for plane in range(self.separate_samples)])

    def read_raw_strip(self, plane: int, row: int) -> np.ndarray:
        dtype = self.layout.dtype
        line_bytes = self.width * self.interleaved_samples * np.dtype(dtype).itemsize
        first_line = row * RAW_STRIP_ROWS
        line_count = min(RAW_STRIP_ROWS, self.height - first_line)
        data = self.read_bytes(self.page.dataoffsets[plane] + first_line * line_bytes, line_count * line_bytes)
        values = np.frombuffer(data, dtype.newbyteorder(self.layout.parent.byteorder))
        return values.astype(dtype, copy=False).reshape(line_count, self.width, self.interleaved_samples)

    def decode_segment(self, plane: int, col: int, row: int) -> np.ndarray | None:
        index = (plane * self.rows + row) * self.cols + col
        offset = self.page.dataoffsets[index]
        if not offset or not self.page.databytecounts[index]:
            return None
        data = self.read_bytes(offset, self.page.databytecounts[index])
        # libjpeg would make up what is missing.
        if self.layout.compression in JPEG_COMPRESSIONS and data.rfind(END_OF_JPEG) < 0:
            raise CorruptPixels("corrupt JPEG data")
        try:
            volume, _, _ = self.decode(data, index, jpegtables=self.page.jpegtables)
            return np.asarray(volume)[0]
        except (RuntimeError, ValueError) as error:
            raise CorruptPixels(str(error)) from error

    def read_bytes(self, offset: int, length: int) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            file.seek(offset)
            return file.read(length)


class Raster:
    """One level of one focal plane: a page in colour, or a page for each of red, green and blue."""

    def __init__(self, path: Path, pages: Sequence[Page]) -> None:
        self.pages = [PageReader(path, page) for page in pages]
        self.first_page = self.pages[0]
        self.layout = self.first_page.layout
        # How many bits the samples use. For 16-bit samples, the decoder measures it before the first read.
        self.bits = 8

    def require_readable(self) -> None:
        self.first_page.require_readable()
        if self.layout.dtype not in (np.uint8, np.uint16):
            raise SlideError(f"its samples are {self.layout.dtype}, not 8 or 16 bits", "export it as 8-bit RGB")
        photometric = self.layout.photometric
        if photometric not in READABLE_PHOTOMETRICS:
            name = getattr(photometric, "name", photometric)
            raise SlideError(f"its colours are stored as {name}", "export it as 8-bit RGB")

    def read(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        """Return a region as 8-bit RGB."""
        read_segment = self.read_rgb if self.layout.is_tiled else lambda col, row: cached_strip(self, row)
        return assemble_region(read_segment, self.first_page.segment_size, x, y, width, height)

    def read_rgb(self, col: int, row: int) -> np.ndarray | None:
        """Return a segment as 8-bit RGB, or None where nothing was stored."""
        samples = self.read_samples(col, row)
        if samples is None:
            return None
        layout = self.layout
        if layout.photometric == PHOTOMETRIC.PALETTE:
            palette = to_uint8(np.asarray(layout.colormap).T, bits=16)
            return palette[samples[..., 0]]

        alpha = None
        if has_alpha(layout):
            alpha = to_uint8(samples[..., -1], bits=8 * samples.itemsize)
            samples = samples[..., :-1]
        samples = to_uint8(samples, self.bits)
        if layout.photometric == PHOTOMETRIC.MINISWHITE:
            samples = ~samples
        elif layout.photometric == PHOTOMETRIC.SEPARATED:
            samples = convert_to_rgb(samples, "CMYK")
        elif layout.photometric == PHOTOMETRIC.YCBCR and layout.compression not in JPEG_COMPRESSIONS:
            samples = convert_to_rgb(samples, "YCbCr")  # A JPEG decoder has done this already.
        return to_rgb(samples, alpha)

    def read_samples(self, col: int, row: int) -> np.ndarray | None:
        """Return a segment's stored values, from all the pages."""
        return stack_channels([page.read_segment(col, row) for page in self.pages])

    def sample_values(self) -> np.ndarray:
        """Return stored values from all over the picture, without any alpha, as one flat array."""
        cols = self.first_page.cols
        shuffled = np.random.default_rng(0).permutation(cols * self.first_page.rows)
        values = [np.zeros(1, np.uint16)]  # So that there is a value even if no segment decodes.
        for index in shuffled[:SAMPLED_SEGMENTS].tolist():
            try:
                samples = self.read_samples(col=index % cols, row=index // cols)
            except CorruptPixels:  # Tiling counts these.
                continue
            if samples is not None:
                values.append(samples[::4, ::4, :3].ravel())
        return np.concatenate(values)


@lru_cache(maxsize=1)  # A strip may be the whole picture.
def cached_strip(raster: Raster, row: int) -> np.ndarray | None:
    return raster.read_rgb(0, row)


def stack_channels(parts: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """Join the parts of a segment along their last axis. Return None if any part is missing."""
    stored = [part for part in parts if part is not None]
    if len(stored) < len(parts):
        return None
    return np.dstack(stored) if len(stored) > 1 else stored[0]


def has_alpha(layout: TiffPage) -> bool:
    if not layout.extrasamples:
        return False
    return layout.extrasamples[-1] in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
