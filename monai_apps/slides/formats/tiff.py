"""The pixels of a TIFF, through tifffile: tiles or strips, in any codec that imagecodecs has."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFrame, TiffPage

from monai_apps.base.errors import SlideError
from monai_apps.slides.formats.decoders import MAX_PLAIN_PIXELS, CorruptPixels, mosaic, to_bytes, to_rgb

Page = TiffPage | TiffFrame
SAVE_TILED = "save it in tiles (vips tiffsave IN OUT.tif --tile --pyramid --bigtiff)"
PILLOW_MODES = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr"}
READ_COLOURS = {PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE, *PILLOW_MODES}
JPEGS = {COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY}
END_OF_JPEG = b"\xff\xd9"
SAMPLED_SEGMENTS = 64
RAW_ROWS = 16


class Samples:
    """One page's values as they are stored. It keeps no file open."""

    def __init__(self, path: Path, page: Page) -> None:
        self.path, self.page = path, page
        layout: Any = page.keyframe
        self.layout = layout
        self.decode = layout.decode
        self.separate, _, self.height, self.width, self.together = layout.shaped
        self.segment = (layout.tilewidth, layout.tilelength) if layout.is_tiled else (self.width, layout.rowsperstrip)
        self.raw = not layout.is_tiled and layout.is_final and len(page.dataoffsets) == self.separate
        if self.raw:  # One strip may be the whole slide, and its rows can be read alone.
            self.segment = (self.width, RAW_ROWS)
        self.cols, self.rows = (-(-side // step) for side, step in zip(self.size, self.segment, strict=True))

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def stored(self, start: int, length: int) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            file.seek(start)
            return file.read(length)

    def part(self, plane: int, col: int, row: int) -> np.ndarray | None:
        if self.raw:
            line = self.width * self.together * np.dtype(self.layout.dtype).itemsize
            rows = min(RAW_ROWS, self.height - row * RAW_ROWS)
            data = self.stored(self.page.dataoffsets[plane] + row * RAW_ROWS * line, rows * line)
            stored = np.frombuffer(data, self.layout.dtype.newbyteorder(self.layout.parent.byteorder))
            return stored.astype(self.layout.dtype, copy=False).reshape(rows, self.width, self.together)
        index = (plane * self.rows + row) * self.cols + col
        if not (start := self.page.dataoffsets[index]) or not (length := self.page.databytecounts[index]):
            return None
        data = self.stored(start, length)
        # libjpeg makes up what is missing.
        if self.layout.compression in JPEGS and data.rfind(END_OF_JPEG) < 0:
            raise CorruptPixels("corrupt JPEG data")
        try:
            return np.asarray(self.decode(data, index, jpegtables=self.page.jpegtables)[0])[0]
        except (RuntimeError, ValueError) as error:
            raise CorruptPixels(str(error)) from error

    def at(self, col: int, row: int) -> np.ndarray | None:
        """A tile or strip as (height, width, samples). None where nothing was stored."""
        parts = [part for plane in range(self.separate) if (part := self.part(plane, col, row)) is not None]
        return None if len(parts) < self.separate else np.dstack(parts) if len(parts) > 1 else parts[0]

    def require_readable(self) -> None:
        if self.segment[0] * self.segment[1] > MAX_PLAIN_PIXELS:
            raise SlideError(f"it is compressed in one piece of over {MAX_PLAIN_PIXELS:,} pixels", SAVE_TILED)
        if self.layout.imagedepth > 1:
            raise SlideError("its focal planes are stored as one volume, which is not read", "export a single plane")
        try:
            self.decode(None, 0)
        except (ValueError, NotImplementedError) as error:
            raise SlideError(f"its pixels cannot be decoded ({error})", "export it with JPEG or LZW") from error


class Raster:
    """One level of one focal plane: a page in colour, or a page for each of red, green and blue."""

    def __init__(self, path: Path, pages: Sequence[Page]) -> None:
        self.channels = [Samples(path, page) for page in pages]
        self.first = self.channels[0]
        self.bits = 8

    def require_readable(self) -> None:
        self.first.require_readable()
        if (layout := self.first.layout).dtype not in (np.uint8, np.uint16):
            raise SlideError(f"its samples are {layout.dtype}, not 8 or 16 bits", "export it as 8-bit RGB")
        if layout.photometric not in READ_COLOURS:
            name = getattr(layout.photometric, "name", layout.photometric)
            raise SlideError(f"its colours are stored as {name}", "export it as 8-bit RGB")

    def samples(self, col: int, row: int) -> np.ndarray | None:
        parts = [part for channel in self.channels if (part := channel.at(col, row)) is not None]
        return None if len(parts) < len(self.channels) else np.dstack(parts) if len(parts) > 1 else parts[0]

    def some_samples(self) -> np.ndarray:
        """From all over the picture, without any alpha."""
        first, found = self.first, [np.zeros(1, np.uint16)]
        count = first.cols * first.rows
        for place in np.random.default_rng(0).permutation(count)[:SAMPLED_SEGMENTS].tolist():
            try:
                samples = self.samples(place % first.cols, place // first.cols)
            except CorruptPixels:  # Tiling counts these.
                continue
            found += [] if samples is None else [samples[::4, ::4, :3].ravel()]
        return np.concatenate(found)

    def colours(self, col: int, row: int) -> np.ndarray | None:
        if (samples := self.samples(col, row)) is None:
            return None
        layout = self.first.layout
        if layout.photometric == PHOTOMETRIC.PALETTE:
            return to_bytes(np.asarray(layout.colormap).T, 16)[samples[..., 0]]
        alpha = to_bytes(samples[..., -1], 8 * samples.itemsize) if has_alpha(layout) else None
        samples = to_bytes(samples[..., : -1 if has_alpha(layout) else None], self.bits)
        if layout.photometric == PHOTOMETRIC.MINISWHITE:
            samples = ~samples
        elif (mode := PILLOW_MODES.get(layout.photometric)) and (mode == "CMYK" or layout.compression not in JPEGS):
            samples = np.asarray(Image.frombytes(mode, samples.shape[1::-1], samples.tobytes()).convert("RGB"))
        return to_rgb(samples, alpha)

    def read(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        segment = self.colours if self.first.layout.is_tiled else lambda col, row: recent_strip(self, row)
        return mosaic(segment, self.first.segment, x, y, width, height)


@lru_cache(maxsize=1)  # A strip may be the whole picture.
def recent_strip(raster: Raster, row: int) -> np.ndarray | None:
    return raster.colours(0, row)


def has_alpha(layout: TiffPage) -> bool:
    return bool(layout.extrasamples) and layout.extrasamples[-1] in (1, 2)
