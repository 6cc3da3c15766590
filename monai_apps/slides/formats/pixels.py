"""What the decoders share to turn stored samples into a region of 8-bit RGB."""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image

from monai_apps.slides.formats.header import Size

TileSource = Callable[[int, int], np.ndarray | None]
"""Gives the stored tile at a column and a row, or None where nothing was stored."""


def assemble_region(read_tile: TileSource, tile_size: Size, x: int, y: int, width: int, height: int) -> np.ndarray:
    """Return a region that is pieced together from stored tiles. It is white where a tile is missing."""
    region = np.full((height, width, 3), 255, np.uint8)
    tile_width, tile_height = tile_size
    for row in range(y // tile_height, math.ceil((y + height) / tile_height)):
        for col in range(x // tile_width, math.ceil((x + width) / tile_width)):
            tile = read_tile(col, row)
            if tile is None:
                continue
            # The tile's corner, counted from the region's. It is negative if the tile sticks out.
            left = col * tile_width - x
            top = row * tile_height - y
            overlap = tile[max(0, -top) : height - top, max(0, -left) : width - left]
            target = region[max(0, top) :, max(0, left) :]
            target[: overlap.shape[0], : overlap.shape[1]] = overlap
    return region


def count_used_bits(samples: np.ndarray) -> int:
    """Return how many of their 16 bits the samples use.

    Cameras put 10, 12 or 14 bits into 16, and files seldom say so. Glass is nearly as bright as a camera can show.
    """
    return max(8, int(np.quantile(samples, 0.999)).bit_length())


def bits_remark(bits: int) -> str:
    """Return a remark on 16-bit samples that do not use all their bits."""
    if bits >= 16:
        return ""
    return f"its 16-bit samples were read as holding {bits} bits, by the brightest of them"


def to_uint8(samples: np.ndarray, bits: int) -> np.ndarray:
    """Return the upper 8 of the `bits` that the samples use."""
    if samples.dtype == np.uint8:
        return samples
    return np.minimum(samples >> (bits - 8), 255).astype(np.uint8)


def to_rgb(samples: np.ndarray, alpha: np.ndarray | None = None) -> np.ndarray:
    """Return three channels, whatever number there are. One channel is grey, and two are fluorescence."""
    channel_count = samples.shape[-1]
    if channel_count == 1:
        samples = samples.repeat(3, axis=-1)
    elif channel_count < 3:
        samples = np.pad(samples, ((0, 0), (0, 0), (0, 1)))
    rgb = samples[..., :3]
    if alpha is None:
        return rgb
    return flatten_onto_white(Image.fromarray(np.dstack([rgb, alpha])))


def convert_to_rgb(samples: np.ndarray, mode: str) -> np.ndarray:
    """Return RGB for 8-bit samples in another of Pillow's modes, such as "YCbCr"."""
    height, width = samples.shape[:2]
    return np.asarray(Image.frombytes(mode, (width, height), samples.tobytes()).convert("RGB"))


def flatten_onto_white(image: Image.Image) -> np.ndarray:
    """Return an RGBA image as RGB, on a white ground."""
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return np.asarray(white)
