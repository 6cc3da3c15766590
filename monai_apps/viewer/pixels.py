"""The squares of a slide that the map asks for. At zoom 0 a pixel is one of level 0, and each step down halves it."""

import io
import itertools

import numpy as np
from PIL import Image

from monai_apps.base.errors import SlideError
from monai_apps.slides.slide import Slide
from monai_apps.tiling.tissue import OVERVIEW_PX

SQUARE_PX = 512
# Where the nearest level is finer than this, a square would take too long, and the overview stands in.
MAX_REDUCTION = 8


def coarsest_zoom(slide: Slide) -> int:
    """The overview is as good as any square that is coarser than itself."""

    def is_served(zoom: int) -> bool:
        quick = 2**-zoom <= MAX_REDUCTION * slide.downsample(slide.level_for(2**-zoom)).min()
        return bool(quick and max(slide.size) * 2**zoom > OVERVIEW_PX[0])

    return next(zoom + 1 for zoom in itertools.count(-1, -1) if not is_served(zoom))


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
