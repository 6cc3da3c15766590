"""The one place where slide pixels change size. This code runs in the helpers of `isolation`."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from monai_apps.slides.decoders import open_decoder

BICUBIC_REACH = 2


def read_boxes(
    path: Path, decoder: str, level: int, level_size: tuple[int, int], boxes: np.ndarray, size: tuple[int, int]
) -> np.ndarray:
    """Decode the block around `boxes` once, and resample each box to `size` (width, height).

    A box is (left, top, right, bottom) in fractional pixels of `level`. The block has a margin for the kernel, so
    that a box's pixels do not depend on which others were read with it.
    """
    boxes = np.clip(boxes, 0, level_size * 2)
    shrink = (boxes[0, 2] - boxes[0, 0]) / size[0]
    aligned = np.allclose(boxes, boxes.round(), rtol=0, atol=1e-3)
    as_stored = aligned and np.allclose(boxes[:, 2:] - boxes[:, :2], size, rtol=0, atol=1e-2)
    if as_stored:
        boxes = boxes.round()
    margin = 0 if as_stored else math.ceil(BICUBIC_REACH * max(shrink, 1)) + 1
    start = np.maximum(np.floor(boxes[:, :2].min(axis=0)) - margin, 0).astype(int).tolist()
    stop = np.minimum(np.ceil(boxes[:, 2:].max(axis=0)) + margin, level_size).astype(int).tolist()
    block = open_decoder(path, decoder).read(level, start[0], start[1], stop[0] - start[0], stop[1] - start[1])
    boxes = boxes - start * 2
    if as_stored:
        return np.stack([block[top:bottom, left:right] for left, top, right, bottom in boxes.astype(int)])
    image = Image.fromarray(block)
    return np.stack([np.asarray(image.resize(size, Image.Resampling.BICUBIC, tuple(box))) for box in boxes.tolist()])
