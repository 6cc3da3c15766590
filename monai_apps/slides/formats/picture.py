"""PNG and JPEG pictures, which have one level and no scale."""

from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, UnidentifiedImageError

from monai_apps.base.errors import SlideError
from monai_apps.slides.formats.decoders import CONVERT_TO_OME, MAX_PLAIN_PIXELS, SAVE_TILED, Incomplete
from monai_apps.slides.formats.header import Header, SlideFile, StatedScale, make_level
from monai_apps.slides.formats.pixels import bits_remark, count_used_bits, flatten_onto_white, to_rgb, to_uint8
from monai_apps.slides.formats.tiff import is_tiff

# OpenSlide recognises these formats only once their other files have arrived.
MULTI_FILE_SUFFIXES = {".mrxs", ".vms", ".vmu"}
PNG_BIT_DEPTH_OFFSET = 24


def read_picture_header(file: SlideFile) -> Header:
    """Return the header of a PNG or a JPEG. A file that no other format has matched is refused here."""
    Image.MAX_IMAGE_PIXELS = None  # `MAX_PLAIN_PIXELS` takes the place of Pillow's limit.
    try:
        with Image.open(file.path, formats=["PNG", "JPEG"]) as image:
            size = image.size
            kind = image.format
    except UnidentifiedImageError as error:
        may_be_arriving = is_tiff(file.path) or file.suffix in MULTI_FILE_SUFFIXES
        error_type = Incomplete if may_be_arriving else SlideError
        remedy = f"copy it again, or {CONVERT_TO_OME}"
        raise error_type("not a slide in a known format, or cut short", remedy) from error
    if size[0] * size[1] > MAX_PLAIN_PIXELS:
        raise SlideError(f"a {kind} picture may have {MAX_PLAIN_PIXELS:,} pixels at most", SAVE_TILED)
    pyramid = (make_level(0, size, full_size=size),)
    return Header(
        decoder="pillow",
        planes=(pyramid,),
        scale=StatedScale(why_missing=f"a {kind} picture states no scale that can be trusted"),
        vendor="image",
        remark=bits_remark(PictureDecoder(file.path).bits) if is_16_bit_png(file.path) else "",
    )


class PictureDecoder:
    """Decodes the whole picture once, and keeps it in memory."""

    def __init__(self, path: Path) -> None:
        if is_16_bit_png(path):
            self.pixels, self.bits = decode_16_bit_png(path)
        else:
            self.pixels = decode_with_pillow(path)
            self.bits = 8

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        return self.pixels[y : y + height, x : x + width]


def is_16_bit_png(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(PNG_BIT_DEPTH_OFFSET + 1)
    return start.startswith(b"\x89PNG") and start[PNG_BIT_DEPTH_OFFSET:] == bytes([16])


def decode_16_bit_png(path: Path) -> tuple[np.ndarray, int]:
    """Return the pixels as 8-bit RGB, and how many bits the file uses. Pillow would keep the upper byte alone."""
    samples = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    channel_count = samples.shape[-1]
    colours = samples[..., :1] if channel_count < 3 else samples[..., :3]
    bits = count_used_bits(colours[::4, ::4])
    alpha = to_uint8(samples[..., -1], bits=16) if channel_count in (2, 4) else None
    return to_rgb(to_uint8(colours, bits), alpha), bits


def decode_with_pillow(path: Path) -> np.ndarray:
    Image.MAX_IMAGE_PIXELS = None  # The size was checked with the header, perhaps in another process.
    try:
        with Image.open(path) as image:
            return flatten_onto_white(image.convert("RGBA"))
    except OSError as error:
        raise Incomplete(f"the picture is cut short or damaged ({error})", "copy it again") from error
