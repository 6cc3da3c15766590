"""The squares of a slide that the map asks for. At zoom 0 a pixel is one of level 0, and each step down halves it."""

import io

import numpy as np
from PIL import Image

from monai_apps.base.errors import SlideError
from monai_apps.slides.slide import Slide
from monai_apps.slides.tissue_map import OVERVIEW_PX

SQUARE_PX = 512
MAX_REDUCTION = 8
"""If the nearest level must be shrunk more than this, a square would take too long, and the overview stands in."""


def coarsest_zoom(slide: Slide) -> int:
    """Return the last zoom that is served in squares. Beyond it, the map shows the overview."""
    zoom = 0
    while is_worth_squares(slide, zoom - 1):
        zoom -= 1
    return zoom


def is_worth_squares(slide: Slide, zoom: int) -> bool:
    shrink = 2**-zoom
    is_quick = shrink <= MAX_REDUCTION * slide.downsample(slide.level_for(shrink)).min()
    is_finer_than_overview = max(slide.size) / shrink > OVERVIEW_PX[0]
    return bool(is_quick and is_finer_than_overview)


def require_square(slide: Slide, zoom: int, col: int, row: int) -> None:
    is_served = coarsest_zoom(slide) <= zoom <= 0
    if not is_served or max(col, row) * SQUARE_PX * 2**-zoom > max(slide.size):
        raise SlideError("no such square of the slide")


def square_jpeg(slide: Slide, zoom: int, col: int, row: int) -> bytes:
    """Return one square. Any part of it that lies beyond the slide is white."""
    shrink = 2**-zoom
    corner = np.array([col, row]) * SQUARE_PX * shrink
    width, height = np.minimum((slide.size - corner) // shrink, SQUARE_PX).tolist()
    image = Image.new("RGB", (SQUARE_PX, SQUARE_PX), "white")
    if min(width, height) > 0:
        box = np.hstack([corner, corner + np.array([width, height]) * shrink])
        image.paste(Image.fromarray(slide.read(box[None], (width, height))[0]))
    buffer = io.BytesIO()
    image.save(buffer, "jpeg", quality=90, subsampling=0)
    return buffer.getvalue()
