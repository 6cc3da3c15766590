"""OpenSlide, cuCIM and Pillow behind one interface. This code runs in the helpers of `isolation`.

Every decoder gives 8-bit RGB, white where nothing was scanned, and ignores ICC profiles.
"""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import imagecodecs
import numpy as np
import openslide
from PIL import Image

from monai_apps.base.errors import SlideError
from monai_apps.slides.isolation import bytes_printed

ICC_POLICY = "ignore"
MAX_PLAIN_PIXELS = 150_000_000


class CorruptPixels(SlideError):
    """Part of a region does not decode; the rest of the slide may."""


class Incomplete(SlideError):
    """The file may be one that is still being copied."""


class Decoder(Protocol):
    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        """Pixels as (height, width, 3). `x` and `y` count pixels of `level`."""


def mosaic(
    segment: Callable[[int, int], np.ndarray | None], size: tuple[int, int], x: int, y: int, width: int, height: int
) -> np.ndarray:
    """A region, from the stored tiles of `size` that `segment` gives by column and row."""
    pixels, (wide, high) = np.full((height, width, 3), 255, np.uint8), size
    rows, cols = range(y // high, -(-(y + height) // high)), range(x // wide, -(-(x + width) // wide))
    for row, col in itertools.product(rows, cols):
        if (stored := segment(col, row)) is not None:
            left, top = col * wide - x, row * high - y
            part = stored[max(0, -top) : height - top, max(0, -left) : width - left]
            pixels[max(0, top) :, max(0, left) :][: part.shape[0], : part.shape[1]] = part
    return pixels


def used_bits(samples: np.ndarray) -> int:
    """Cameras put 10, 12 or 14 bits into 16, and files seldom say so. Glass is nearly as bright as they can show."""
    return max(8, int(np.quantile(samples, 0.999)).bit_length())


def bits_remark(bits: int) -> str:
    return f"its 16-bit samples were read as holding {bits} bits, by the brightest of them" * (bits < 16)


def to_bytes(samples: np.ndarray, bits: int) -> np.ndarray:
    return samples if samples.dtype == np.uint8 else np.minimum(samples >> bits - 8, 255).astype(np.uint8)


def to_rgb(samples: np.ndarray, alpha: np.ndarray | None = None) -> np.ndarray:
    """One channel is grey, and two are fluorescence."""
    if (count := samples.shape[-1]) < 3:
        samples = samples.repeat(3, -1) if count == 1 else np.pad(samples, ((0, 0), (0, 0), (0, 1)))
    return samples[..., :3] if alpha is None else on_white(Image.fromarray(np.dstack([samples[..., :3], alpha])))


def on_white(image: Image.Image) -> np.ndarray:
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return np.asarray(white)


class OpenSlideDecoder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.slide = openslide.OpenSlide(path)

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        downsample = self.slide.level_downsamples[level]
        try:
            region = self.slide.read_region((round(x * downsample), round(y * downsample)), level, (width, height))
        except openslide.OpenSlideError as error:
            # After one error a handle refuses every read.
            self.slide = openslide.OpenSlide(self.path)
            raise CorruptPixels(str(error)) from error
        return on_white(region)


class CuCimDecoder:
    def __init__(self, path: Path) -> None:
        from cucim.clara import CuImage

        self.image = CuImage(str(path))
        self.downsamples = self.image.resolutions["level_downsamples"]

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        # cuCIM rounds down to the level's pixel, so aim at its middle.
        location = [int((edge + 0.5) * self.downsamples[level]) for edge in (x, y)]
        before = bytes_printed()
        try:
            region = self.image.read_region(location, (width, height), level)
        except RuntimeError as error:
            raise CorruptPixels(str(error).strip()) from error
        if bytes_printed() > before:
            raise CorruptPixels("corrupt JPEG data")
        return np.asarray(region)


def is_deep_png(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(25)
    return start.startswith(b"\x89PNG") and start[24:] == b"\x10"


class PictureDecoder:
    def __init__(self, path: Path) -> None:
        self.bits = 8
        if is_deep_png(path):  # Pillow would keep the upper byte alone.
            samples = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
            colours = samples[..., : 1 if samples.shape[-1] < 3 else 3]
            self.bits = used_bits(colours[::4, ::4])
            alpha = to_bytes(samples[..., -1], 16) if samples.shape[-1] in (2, 4) else None
            self.pixels = to_rgb(to_bytes(colours, self.bits), alpha)
        else:
            Image.MAX_IMAGE_PIXELS = None  # The header's check has its own limit.
            try:
                with Image.open(path) as image:
                    self.pixels = on_white(image.convert("RGBA"))
            except OSError as error:
                raise Incomplete(f"the picture is cut short or damaged ({error})", "copy it again") from error

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        return self.pixels[y : y + height, x : x + width]
