"""Outlines from a mask picture. This code runs in the helpers of `isolation`."""

from pathlib import Path
from typing import Any

import contourpy
import numpy as np
import shapely
from PIL import Image

from monai_apps.base.errors import SlideError
from monai_apps.outlines.formats import MAX_VERTICES, Drawing, Outline
from monai_apps.slides.formats.containers import is_tiff
from monai_apps.slides.formats.decoders import MAX_PLAIN_PIXELS
from monai_apps.slides.formats.header import Size
from monai_apps.slides.formats.tiff import Samples
from monai_apps.slides.formats.tiff_images import open_tiff, require_whole

MASK_SUFFIXES = {".png", ".tif", ".tiff", ".jpg", ".jpeg", ".bmp", ".gif"}
MASK = "a mask"
# A larger mask is sampled down to between this and twice this.
WORKING_PX = 3000
MAX_VALUES = 16
# Smoothing and JPEG leave values in between, but only at the edges.
TWO_TONE_SHARE, TONE_WITHIN = 0.7, 50
BACKGROUND_EDGE = 0.9


def tiff_values(path: Path) -> tuple[np.ndarray, Size, int]:
    with open_tiff(path) as tiff:
        require_whole(tiff)
        levels = tiff.series[0].levels
        if len(levels[0].pages) > 1:
            raise SlideError(f"it has {len(levels[0].pages)} pages; save the tumour's alone")
        fine = [level for level in levels if max(level.keyframe.shaped[2:4]) >= WORKING_PX] or levels[:1]
        samples = Samples(path, fine[-1].keyframe)
    samples.require_readable()
    every, (wide, high) = max(1, max(samples.size) // WORKING_PX), samples.segment
    shape = (-(-samples.height // every), -(-samples.width // every), samples.separate * samples.together)
    values = np.zeros(shape, samples.layout.dtype)
    for row, col in np.ndindex(samples.rows, samples.cols):
        if (part := samples.at(col, row)) is not None:
            top, left = -(-row * high // every), -(-col * wide // every)
            part = part[top * every - row * high :: every, left * every - col * wide :: every]
            place = values[top : top + part.shape[0], left : left + part.shape[1]]
            place[:] = part[: place.shape[0], : place.shape[1]]
    return values, samples.size, every


def picture_values(path: Path) -> tuple[np.ndarray, Size, int]:
    Image.MAX_IMAGE_PIXELS = None
    try:
        with Image.open(path, formats=["PNG", "JPEG", "BMP", "GIF"]) as image:
            if image.width * image.height > MAX_PLAIN_PIXELS:
                raise SlideError(f"it has over {MAX_PLAIN_PIXELS:,} pixels; save it smaller, or as a tiled TIFF")
            every = max(1, max(image.size) // WORKING_PX)
            return np.atleast_3d(np.asarray(image))[::every, ::every], image.size, every
    except (OSError, SyntaxError) as error:
        raise SlideError(f"it cannot be read as a picture ({error}); save it again as PNG") from error


def labelled(values: np.ndarray) -> tuple[np.ndarray, dict[int, str]]:
    """One number for each pixel, 0 for the background, and what each number is called."""
    if values.shape[-1] in (2, 4):
        colours, opaque = values[..., :-1], values[..., -1] > values[..., -1].max() / 2
        # On a clear ground, black is a colour like any other.
        values = colours if opaque.all() else np.where(opaque[..., None], np.maximum(colours, 1), 0)
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise SlideError("it holds fractions, as a map of probabilities does; save it with 0 and 1 alone")
    coloured = values.shape[-1] == 3 and values.dtype == np.uint8 and np.ptp(values, axis=-1).any()
    numbers = values.astype(np.int32) @ (65536, 256, 1) if coloured else values.max(-1).astype(np.int32)
    if len(found := np.unique(numbers)) > MAX_VALUES // 2 and is_smoothed(values):
        brightest = values.max(-1)
        return 255 * (brightest > brightest.max() / 2).astype(np.int32), {0: "0", 255: "255"}
    if len(found) > MAX_VALUES:
        raise SlideError(
            f"it has {len(found):,} values, so it is no mask of classes; save a PNG with the tumour as 255 on 0"
        )
    return numbers, {int(one): f"#{one:06x}" if coloured else str(one) for one in found}


def is_smoothed(values: np.ndarray) -> bool:
    """Whether it is one bright colour on black, with blurred edges."""
    marked = values[values.max(-1) > TONE_WITHIN]
    if values.dtype != np.uint8 or not 0 < marked.size < values.size:
        return False
    if (tone := np.median(marked, 0)).max() < 3 * TONE_WITHIN:
        return False
    other_hue = (marked - tone).max(-1) > 2 * TONE_WITHIN
    return (np.abs(marked - tone).max(-1) < TONE_WITHIN).mean() >= TWO_TONE_SHARE and other_hue.mean() < 0.001


def shape_of(inside: np.ndarray) -> shapely.Geometry:
    contours = contourpy.contour_generator(z=np.pad(inside, 1), fill_type="OuterOffset")
    filled: Any = contours.filled(0.5, 2)
    points, offsets = filled
    if sum(map(len, points)) > MAX_VERTICES:
        raise SlideError(f"its edges have over {MAX_VERTICES:,} vertices; smooth it, or save it smaller")
    rings = [np.split(own - 0.5, starts[1:-1]) for own, starts in zip(points, offsets, strict=True)]
    return shapely.MultiPolygon([(outer, holes) for outer, *holes in rings]).simplify(0, preserve_topology=False)


def read_mask(path: Path, slide: Size, bounds: tuple[int, int, int, int] | None) -> Drawing:
    """It may be the slide at any scale, or the slide's scanned area, as QuPath exports it."""
    values, size, every = tiff_values(path) if is_tiff(path) else picture_values(path)
    frames = [np.array(frame) for frame in ((0, 0, *slide), bounds) if frame]
    # Each side is rounded by up to a pixel.
    fitting = [one for one in frames if abs(one[2] * size[1] - one[3] * size[0]) <= one[2] + one[3]]
    if not fitting or (len(fitting) > 1 and (fitting[0] != fitting[1]).any()):
        problem = "fits both the slide and its scanned area" if fitting else "has not the slide's shape"
        raise SlideError(
            f"at {size[0]:,} x {size[1]:,} px it {problem} ({slide[0]:,} x {slide[1]:,} px); "
            "save a mask of the whole slide, or export GeoJSON"
        )
    (numbers, names), origin, scale = labelled(values), fitting[0][:2], fitting[0][2:] / size * every
    edge = np.concatenate([numbers[0], numbers[-1], numbers[:, 0], numbers[:, -1]])
    # Black on white is as usual as white on black, so a mask whose ground is not 0 must be told its tumour.
    plain = len(names.keys() - {0}) == 1 and not (0 in names and (edge != 0).mean() >= BACKGROUND_EDGE)
    outlines = [
        Outline(
            shape=shapely.transform(shape_of(numbers == value), lambda xy: xy * scale + origin),
            layer=name,
            classes=() if plain else (name,),
        )
        for value, name in names.items()
        if value or (edge != 0).mean() >= BACKGROUND_EDGE
    ]
    return Drawing(program=MASK, outlines=outlines)
