"""OpenSlide, cuCIM and Pillow behind one interface. This code runs in the helpers of `isolation`.

Every decoder gives 8-bit RGB, white where nothing was scanned, and ignores ICC profiles.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

import numpy as np
import openslide
import tifffile
from PIL import Image, UnidentifiedImageError

from monai_apps.errors import SlideError
from monai_apps.slides.isolation import bytes_printed

ICC_POLICY = "ignore"
MAX_PLAIN_PIXELS = 150_000_000
# JPEG and Aperio's two kinds of JPEG 2000. cuCIM 26.10 crashes on deflate with a predictor.
CUCIM_COMPRESSIONS = {7, 33003, 33005}
CONVERT_BIF = "export it from Roche's viewer as DICOM, or convert it with bioformats2raw and raw2ometiff --rgb"
CONVERT_ANY = "copy it again, or convert it to a tiled TIFF (vips tiffsave IN OUT.tif --tile --pyramid)"


class CorruptPixels(SlideError):
    """Part of a region does not decode; the rest of the slide may."""


@dataclass(frozen=True)
class Header:
    decoder: str
    levels: tuple[tuple[int, int], ...]
    properties: dict[str, str]


class Decoder(Protocol):
    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        """Pixels as (height, width, 3). `x` and `y` count pixels of `level`."""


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


class PillowDecoder:
    def __init__(self, path: Path) -> None:
        with Image.open(path) as image:
            self.pixels = on_white(image.convert("RGBA"))

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        return self.pixels[y : y + height, x : x + width]


DECODERS: dict[str, Callable[[Path], Decoder]] = {
    "openslide": OpenSlideDecoder,
    "cucim": CuCimDecoder,
    "pillow": PillowDecoder,
}


def open_decoder(path: Path, name: str) -> Decoder:
    status = path.stat()
    return cached_decoder(path, name, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=4)  # The slides being surveyed, scored and reported on.
def cached_decoder(path: Path, name: str, version: tuple[int, ...]) -> Decoder:
    return DECODERS[name](path)


def read_header(path: Path) -> Header:
    try:
        reference = OpenSlideDecoder(path)
    except openslide.OpenSlideUnsupportedFormatError:
        return plain_header(path)
    except openslide.OpenSlideError as error:
        # No other decoder is tried: one that ignores a Ventana scan's overlaps would give a wrong picture.
        fix = CONVERT_BIF if openslide.OpenSlide.detect_format(path) == "ventana" else CONVERT_ANY
        raise SlideError(f"OpenSlide refuses it ({error}); {fix}") from error
    slide = reference.slide
    return Header("cucim" if suits_cucim(reference) else "openslide", slide.level_dimensions, dict(slide.properties))


def suits_cucim(reference: OpenSlideDecoder) -> bool:
    """cuCIM is several times faster, and is used where it sees the same levels and pixels as OpenSlide."""
    slide = reference.slide
    if slide.properties["openslide.vendor"] not in ("aperio", "generic-tiff") or find_spec("cucim") is None:
        return False
    with tifffile.TiffFile(reference.path) as tiff:
        tiled = [page for page in tiff.pages if isinstance(page, tifffile.TiffPage) and page.is_tiled]
        if not all(page.compression in CUCIM_COMPRESSIONS and page.samplesperpixel == 3 for page in tiled):
            return False
    try:
        fast = CuCimDecoder(reference.path)
        if fast.image.resolutions["level_dimensions"] != slide.level_dimensions:
            return False
        width, height = slide.dimensions
        sample = (0, width // 2, height // 2, min(32, width // 2), min(32, height // 2))
        return bool(np.abs(fast.read(*sample).astype(int) - reference.read(*sample)).max() <= 1)
    except (CorruptPixels, ImportError, RuntimeError, ValueError):
        return False


def plain_header(path: Path) -> Header:
    Image.MAX_IMAGE_PIXELS = None
    try:
        with Image.open(path, formats=["PNG", "JPEG", "TIFF"]) as image:
            size = image.size
            # Scanners' files that reach this point are damaged; their first page may be anything.
            if image.format == "TIFF" and path.suffix.lower() not in (".tif", ".tiff"):
                raise UnidentifiedImageError
    except UnidentifiedImageError as error:
        raise SlideError(f"not a slide that OpenSlide or cuCIM opens, or cut short; {CONVERT_ANY}") from error
    if size[0] * size[1] > MAX_PLAIN_PIXELS:
        raise SlideError(f"an untiled image may have {MAX_PLAIN_PIXELS:,} pixels at most; {CONVERT_ANY}")
    return Header("pillow", (size,), {})
