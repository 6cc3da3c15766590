"""The one place where slide pixels change size. This code runs in the helpers of `isolation`."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from monai_apps.slides.formats.containers import open_decoder
from monai_apps.slides.isolation import result_pixels

BICUBIC_REACH = 2


@dataclass(frozen=True, kw_only=True)
class Request:
    """Neighbouring boxes (left, top, right, bottom) of one size, in fractional pixels of `level`."""

    path: Path
    decoder: str
    level: int
    level_size: tuple[int, int]
    level_mpp: float
    boxes: np.ndarray
    size: tuple[int, int]
    """The width and height that each box is resampled to."""

    @property
    def as_stored(self) -> bool:
        """Whether the boxes are whole stored pixels, of the size that is asked for."""
        boxes = np.clip(self.boxes, 0, self.level_size * 2)
        aligned = np.allclose(boxes, boxes.round(), rtol=0, atol=1e-3)
        return aligned and np.allclose(boxes[:, 2:] - boxes[:, :2], self.size, rtol=0, atol=1e-2)

    @property
    def margin(self) -> int:
        """Room for the kernel, so that a box's pixels do not depend on which others were read with it."""
        return math.ceil(BICUBIC_REACH * max((self.boxes[0, 2] - self.boxes[0, 0]) / self.size[0], 1) - 1e-6) + 1


class Block:
    """The stored pixels around a request's boxes, decoded once."""

    def __init__(self, request: Request) -> None:
        self.request = request
        boxes = np.clip(request.boxes, 0, request.level_size * 2)
        self.as_stored = request.as_stored
        boxes, margin = (boxes.round(), 0) if self.as_stored else (boxes, request.margin)
        self.start = np.maximum(np.floor(boxes[:, :2].min(axis=0)) - margin, 0).astype(int)
        stop = np.minimum(np.ceil(boxes[:, 2:].max(axis=0)) + margin, request.level_size).astype(int)
        decoder = open_decoder(request.path, request.decoder)
        self.pixels = decoder.read(request.level, *self.start.tolist(), *(stop - self.start).tolist())
        self.boxes = boxes - np.tile(self.start, 2)

    @cached_property
    def image(self) -> Image.Image:
        return Image.fromarray(self.pixels)

    def stored(self, number: int) -> np.ndarray:
        left, top, right, bottom = self.boxes[number].round().astype(int)
        return self.pixels[top:bottom, left:right]

    def resampled(self, numbers: np.ndarray) -> np.ndarray:
        size = self.request.size
        tiles = result_pixels(len(numbers), size[1], size[0], 3)
        for tile, number in zip(tiles, numbers, strict=True):
            box = tuple(self.boxes[number].tolist())
            source = self.stored(number) if self.as_stored else self.image.resize(size, Image.Resampling.BICUBIC, box)
            tile[:] = np.asarray(source)
        return tiles


def read_boxes(request: Request) -> np.ndarray:
    return Block(request).resampled(np.arange(len(request.boxes)))
