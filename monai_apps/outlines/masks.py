"""Traces outlines in a mask picture. This code runs in the helper processes of `slides.isolation`."""

import math
from pathlib import Path
from typing import NamedTuple, cast

import contourpy
import numpy as np
import shapely
from PIL import Image

from monai_apps.base.errors import SlideError
from monai_apps.outlines.formats import MAX_VERTICES, Drawing, Outline
from monai_apps.slides.formats.decoders import MAX_PLAIN_PIXELS
from monai_apps.slides.formats.header import Size
from monai_apps.slides.formats.tiff import PageReader, is_tiff
from monai_apps.slides.formats.tiff_images import open_tiff, require_whole

MASK_SUFFIXES = {".png", ".tif", ".tiff", ".jpg", ".jpeg", ".bmp", ".gif"}
MASK = "a mask"
"""Stands for the program of a drawing that was traced in a mask."""
# A larger mask is sampled down until its long side is between this and twice this.
WORKING_PX = 3000
MAX_VALUES = 16
# Smoothing and JPEG leave values between black and the mask's colour, but only at the edges. So this share of the
# marked pixels is still within the tolerance of that colour.
MIN_PURE_SHARE = 0.7
TONE_TOLERANCE = 50
MAX_OTHER_HUE_SHARE = 0.001
# If this share of the picture's border is not 0, then 0 is not the background.
BACKGROUND_SHARE_OF_BORDER = 0.9

Rectangle = tuple[int, int, int, int]
"""(x, y, width, height) in level-0 pixels."""


class MaskPixels(NamedTuple):
    """A mask, sampled down to the working size."""

    values: np.ndarray
    """Indexed [row, col, channel]."""
    size: Size
    """The width and height before sampling."""
    stride: int
    """One pixel in this many was kept, along each side."""


def read_mask(path: Path, slide_size: Size, scanned_area: Rectangle | None) -> Drawing:
    """Return an outline for each value in a mask, in level-0 pixels.

    The mask may show the whole slide at any scale, or the slide's scanned area, as QuPath exports it.
    """
    pixels = read_tiff(path) if is_tiff(path) else read_picture(path)
    shown = area_shown(pixels.size, slide_size, scanned_area)
    origin = np.array(shown[:2])
    scale = np.array(shown[2:]) / pixels.size * pixels.stride
    codes, names = class_codes(pixels.values)

    border = np.concatenate([codes[0], codes[-1], codes[:, 0], codes[:, -1]])
    zero_is_a_class = 0 in names and (border != 0).mean() >= BACKGROUND_SHARE_OF_BORDER
    if not zero_is_a_class:
        names.pop(0, None)
    # A lone class gets no name, and so is taken for the tumour. Black on white is as usual as white on black, so a
    # mask whose background is not 0 has two classes, and must be told which is the tumour.
    has_one_class = len(names) == 1 and not zero_is_a_class
    outlines = []
    for code, name in names.items():
        shape = shapely.transform(trace(codes == code), lambda xy: xy * scale + origin)
        outlines.append(Outline(shape=shape, layer=name, classes=() if has_one_class else (name,)))
    return Drawing(program=MASK, outlines=outlines)


def area_shown(mask_size: Size, slide_size: Size, scanned_area: Rectangle | None) -> Rectangle:
    """Return the part of the slide that the mask shows, which is known by its proportions."""
    mask_width, mask_height = mask_size
    slide_width, slide_height = slide_size
    candidates = {(0, 0, slide_width, slide_height)}
    if scanned_area:
        candidates.add(scanned_area)
    # Each side of the mask is rounded by up to a pixel.
    fitting = [
        (x, y, width, height)
        for x, y, width, height in candidates
        if abs(width * mask_height - height * mask_width) <= width + height
    ]
    if len(fitting) != 1:
        fault = "fits both the slide and its scanned area" if fitting else "has not the slide's shape"
        raise SlideError(
            f"at {mask_width:,} x {mask_height:,} px it {fault} ({slide_width:,} x {slide_height:,} px)",
            "save a mask of the whole slide, or export GeoJSON",
        )
    return fitting[0]


def read_tiff(path: Path) -> MaskPixels:
    """Read the coarsest level of a TIFF that still has the working size."""
    with open_tiff(path) as tiff:
        require_whole(tiff)
        levels = tiff.series[0].levels
        if len(levels[0].pages) > 1:
            raise SlideError(f"it has {len(levels[0].pages)} pages", "save the tumour's alone")
        large_levels = [level for level in levels if max(level.keyframe.shaped[2:4]) >= WORKING_PX]
        chosen = large_levels[-1] if large_levels else levels[0]
        samples = PageReader(path, chosen.keyframe)
    samples.require_readable()
    stride = max(1, max(samples.size) // WORKING_PX)
    return MaskPixels(read_with_stride(samples, stride), samples.size, stride)


def read_with_stride(samples: PageReader, stride: int) -> np.ndarray:
    """Return every `stride`th pixel of a TIFF page. Only one of its tiles or strips is in memory at a time."""
    segment_width, segment_height = samples.segment_size
    channels = samples.separate_samples * samples.interleaved_samples
    shape = (math.ceil(samples.height / stride), math.ceil(samples.width / stride), channels)
    values = np.zeros(shape, samples.layout.dtype)
    for row, col in np.ndindex(samples.rows, samples.cols):
        segment = samples.read_segment(col, row)
        if segment is None:
            continue
        x = col * segment_width
        y = row * segment_height
        left = math.ceil(x / stride)
        top = math.ceil(y / stride)
        kept = segment[top * stride - y :: stride, left * stride - x :: stride]
        # The last tiles of a page reach past its edge.
        target = values[top : top + kept.shape[0], left : left + kept.shape[1]]
        target[:] = kept[: target.shape[0], : target.shape[1]]
    return values


def read_picture(path: Path) -> MaskPixels:
    """Read a mask that is not a TIFF."""
    Image.MAX_IMAGE_PIXELS = None  # Our limit, below, has a better message.
    try:
        with Image.open(path, formats=["PNG", "JPEG", "BMP", "GIF"]) as image:
            if image.width * image.height > MAX_PLAIN_PIXELS:
                raise SlideError(f"it has over {MAX_PLAIN_PIXELS:,} pixels", "save it smaller, or as a tiled TIFF")
            stride = max(1, max(image.size) // WORKING_PX)
            values = np.atleast_3d(np.asarray(image))
            return MaskPixels(values[::stride, ::stride], image.size, stride)
    except (OSError, SyntaxError) as error:
        raise SlideError(f"it cannot be read as a picture ({error})", "save it again as PNG") from error


def class_codes(values: np.ndarray) -> tuple[np.ndarray, dict[int, str]]:
    """Return one integer for each pixel, which is 0 for black, and the name of each integer: "2" or "#ff0000"."""
    values = without_alpha(values)
    if values.dtype.kind == "f" and (values != values.round()).any():
        raise SlideError("it holds fractions, as a map of probabilities does", "save it with 0 and 1 alone")
    is_coloured = values.shape[-1] == 3 and values.dtype == np.uint8 and np.ptp(values, axis=-1).any()
    codes = values.astype(np.int32) @ (0x10000, 0x100, 1) if is_coloured else values.max(-1).astype(np.int32)
    distinct = np.unique(codes)
    if len(distinct) > MAX_VALUES // 2 and is_smoothed(values):
        brightness = values.max(-1)
        is_marked = brightness > brightness.max() / 2
        return 255 * is_marked.astype(np.int32), {0: "0", 255: "255"}
    if len(distinct) > MAX_VALUES:
        raise SlideError(
            f"it has {len(distinct):,} values, so it is no mask of classes", "save a PNG with the tumour as 255 on 0"
        )
    return codes, {code: f"#{code:06x}" if is_coloured else str(code) for code in distinct.tolist()}


def without_alpha(values: np.ndarray) -> np.ndarray:
    """Return the colour channels alone, with 0 where the picture is clear."""
    if values.shape[-1] not in (2, 4):
        return values
    colours = values[..., :-1]
    alpha = values[..., -1]
    is_opaque = alpha > alpha.max() / 2
    if is_opaque.all():
        return colours
    # On a clear background, black is a colour like any other.
    return np.where(is_opaque[..., None], np.maximum(colours, 1), 0)


def is_smoothed(values: np.ndarray) -> bool:
    """Return whether the picture is one bright colour on black, with blurred edges."""
    marked = values[values.max(-1) > TONE_TOLERANCE]
    if values.dtype != np.uint8 or not 0 < marked.size < values.size:
        return False
    tone = np.median(marked, axis=0)
    if tone.max() < 3 * TONE_TOLERANCE:
        return False
    is_pure = np.abs(marked - tone).max(-1) < TONE_TOLERANCE
    is_other_hue = (marked - tone).max(-1) > 2 * TONE_TOLERANCE
    return is_pure.mean() >= MIN_PURE_SHARE and is_other_hue.mean() < MAX_OTHER_HUE_SHARE


def trace(inside: np.ndarray) -> shapely.Geometry:
    """Return the area of a boolean mask as polygons, in the mask's pixels."""
    contours = contourpy.contour_generator(z=np.pad(inside, 1), fill_type="OuterOffset")
    all_points, all_offsets = cast(tuple[list[np.ndarray], list[np.ndarray]], contours.filled(0.5, 2))
    if sum(len(points) for points in all_points) > MAX_VERTICES:
        raise SlideError(f"its edges have over {MAX_VERTICES:,} vertices", "smooth it, or save it smaller")
    polygons = []
    for points, ring_offsets in zip(all_points, all_offsets, strict=True):
        # The padding added one pixel, and contourpy counts from a pixel's centre, which is half a pixel in.
        outer, *holes = np.split(points - 0.5, ring_offsets[1:-1])
        polygons.append((outer, holes))
    return shapely.MultiPolygon(polygons).simplify(0, preserve_topology=False)
