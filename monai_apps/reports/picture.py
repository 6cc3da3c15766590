"""A slide's overview to draw on, with a caption and a scale bar below it."""

import base64
import io
import math
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
import shapely
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from monai_apps.cohort.companions import PNG_MARK
from monai_apps.outlines.regions import Region
from monai_apps.output.ownership import replacing
from monai_apps.tiling.survey import Survey

LONG_SIDE_PX = 1200
MIN_WIDTH_PX = 760
MARGIN = 12
LINE = 24
LEGEND_PX = 300
PASSED_OVER = (0, 0, 0, 255)
Colour = tuple[int, ...]


@cache
def font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf", 16)


def data_uri(pixels: np.ndarray, kind: str) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def save_png(path: Path, image: Image.Image) -> None:
    """Marked as ours, so that it is never taken for a slide."""
    mark = PngInfo()
    for key, text in PNG_MARK.items():
        mark.add_text(key, text)
    with replacing(path) as partial:
        image.save(partial, compress_level=1, pnginfo=mark)


class SlidePicture:
    """The slide fills the picture's top left corner. Drawing takes level-0 pixels."""

    def __init__(self, survey: Survey) -> None:
        slide = survey.slide
        self.scale = LONG_SIDE_PX / max(slide.width, slide.height)
        self.microns_per_px = slide.mpp / self.scale
        size = (max(1, round(slide.width * self.scale)), max(1, round(slide.height * self.scale)))
        self.image = Image.fromarray(survey.overview.pixels).resize(size, Image.Resampling.BILINEAR)
        self.draw = ImageDraw.Draw(self.image, "RGBA")

    def boxes(self, boxes: np.ndarray, fills: Iterable[Colour | None], edge: Colour | None = None) -> None:
        for left, top, right, bottom, fill in zip(*(boxes * self.scale).round().T.tolist(), fills, strict=True):
            self.draw.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), fill, edge)

    def outline(self, shape: shapely.Geometry, colour: Colour) -> None:
        for part in shapely.get_parts(shape):
            for line in shapely.get_rings(part) if part.area else [part]:
                if len(points := shapely.get_coordinates(line) * self.scale) == 1:
                    self.draw.circle(points[0].tolist(), 3, colour)
                self.draw.line(points.ravel().tolist(), colour, width=3)

    def passed_over(self, region: Region | None) -> str:
        """Draws what the outlines' file holds besides the tumour, and gives the caption's words for it."""
        for shape in (shapes := region.passed_over if region else []):
            self.outline(shape, PASSED_OVER)
        return "Black: what was passed over in the outlines' file" * bool(shapes)

    def save(self, path: Path, caption: Sequence[str], ramp: tuple[np.ndarray, str] | None = None) -> None:
        """`ramp` is the colours from 0 to 1, and what they stand for."""
        width = max(self.image.width, MIN_WIDTH_PX)
        lines = [part for line in caption for part in textwrap.wrap(line, (width - 2 * MARGIN) // 9)]
        page = Image.new("RGB", (width, self.image.height + 2 * MARGIN + LINE * (len(lines) + 2)), "white")
        page.paste(self.image)
        draw = ImageDraw.Draw(page)
        top = self.image.height + MARGIN
        self.scale_bar(draw, width - MARGIN, top)
        if ramp:
            page.paste(Image.fromarray(ramp[0][None]).resize((LEGEND_PX, 14)), (MARGIN, top))
            for share, anchor, text in ((0, "la", "0"), (0.5, "ma", ramp[1]), (1, "ra", "1")):
                draw.text((MARGIN + share * LEGEND_PX, top + 18), text, "black", font(), anchor)
        for number, line in enumerate(lines, 2):
            draw.text((MARGIN, top + number * LINE), line, "black", font())
        save_png(path, page)

    def scale_bar(self, draw: ImageDraw.ImageDraw, right: int, top: int) -> None:
        longest = LEGEND_PX * self.microns_per_px
        power = 10 ** math.floor(math.log10(longest))
        microns = max(step * power for step in (1, 2, 5) if step * power <= longest)
        draw.rectangle((right - round(microns / self.microns_per_px), top + 4, right - 1, top + 10), "black")
        text = f"{microns / 1000:g} mm" if microns >= 1000 else f"{microns:g} µm"
        draw.text((right, top + 18), text, "black", font(), "ra")
