"""The squares of a slide that the map asks for. At zoom 0 a pixel is one of level 0, and each step down halves it."""

import io

import numpy as np
from PIL import Image

from monai_apps.errors import SlideError
from monai_apps.slides.slide import Slide

SQUARE_PX = 512
# Where the nearest level is finer than this, a square would take too long, and the overview stands in.
MAX_REDUCTION = 8
COARSEST = -12


def coarsest_zoom(slide: Slide) -> int:
    def is_quick(zoom: int) -> bool:
        return bool(2**-zoom <= MAX_REDUCTION * slide.downsample(slide.level_for(2**-zoom)).min())

    return next((zoom + 1 for zoom in range(0, COARSEST, -1) if not is_quick(zoom)), COARSEST)


def square(slide: Slide, zoom: int, col: int, row: int) -> bytes:
    shrink = 2**-zoom
    corner = np.array([col, row]) * SQUARE_PX * shrink
    width, height = np.minimum((slide.size - corner) // shrink, SQUARE_PX).tolist()
    image = Image.new("RGB", (SQUARE_PX, SQUARE_PX), "white")
    if min(width, height) > 0:
        box = np.hstack([corner, corner + np.array([width, height]) * shrink])
        image.paste(Image.fromarray(slide.read(box[None], (width, height))[0]))
    image.save(buffer := io.BytesIO(), "jpeg", quality=90, subsampling=0)
    return buffer.getvalue()


def require_square(slide: Slide, zoom: int, col: int, row: int) -> None:
    if not coarsest_zoom(slide) <= zoom <= 0 or max(col, row) * SQUARE_PX * 2**-zoom > max(slide.size):
        raise SlideError("no such square of the slide")
