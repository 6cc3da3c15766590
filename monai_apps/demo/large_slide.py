"""One synthetic slide of ordinary size. It repeats two drawn squares, since drawing it whole would take minutes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import imagecodecs
import numpy as np
import shapely
import tifffile
from PIL import Image, ImageDraw

from monai_apps.demo.cohort import JPEG_QUALITY, PYRAMID_DOWNSAMPLES, TIFF_TILE_PX, aperio_description
from monai_apps.output.ownership import replacing
from monai_apps.synthetic.section import GLASS, Appearance, Section, blob

MPP = 0.46
SIZE_UM = (24_000, 16_000)
PATTERN_PX = 4096
"""The side of a drawn square. At the pyramid's smallest level it is still a whole TIFF tile."""
APPEARANCE = Appearance(
    large_round_nuclei=True,
    crowded_nuclei=True,
    misleading_share=0.15,
    haematoxylin=1,
    eosin=1,
    melanin=0.3,
    tint=(1, 1, 1),
)


@dataclass(frozen=True)
class Layer:
    """A shape that is filled by repeating a square pattern."""

    shape: shapely.Geometry
    pattern: Image.Image

    def at_level(self, downsample: int) -> "Layer":
        """Return this layer, whose shape is in µm and whose pattern is at full size, in the pixels of a level."""
        pixels_per_um = 1 / (MPP * downsample)
        shape = shapely.affinity.scale(self.shape, pixels_per_um, pixels_per_um, origin=(0, 0))
        return Layer(shape, self.pattern.reduce(downsample))

    def pattern_at(self, x: int, y: int) -> Image.Image:
        """Return the piece of the pattern that fills the TIFF tile with this corner."""
        left = x % self.pattern.width
        top = y % self.pattern.height
        return self.pattern.crop((left, top, left + TIFF_TILE_PX, top + TIFF_TILE_PX))


def write_large_slide(path: Path) -> None:
    """Write a slide that is BRAF mutant and BAP1 lost, with patches that show the opposite."""
    random = np.random.default_rng(0)
    width_um, height_um = SIZE_UM
    everywhere = shapely.box(-1, -1, 2 * width_um, 2 * height_um)
    tissue = blob(random, 0.27 * width_um, 0.26 * height_um, 0.73 * width_um, 0.74 * height_um)
    tumor = blob(random, 0.42 * width_um, 0.32 * height_um, 0.69 * width_um, 0.66 * height_um)
    layers = [
        Layer(everywhere, Image.new("RGB", (PATTERN_PX, PATTERN_PX), (GLASS, GLASS, GLASS))),
        Layer(tissue, draw_pattern(random, is_tumor=False)),
        Layer(tumor, draw_pattern(random, is_tumor=True)),
    ]
    with replacing(path) as partial, tifffile.TiffWriter(partial) as tiff:
        for downsample in PYRAMID_DOWNSAMPLES:
            width = int(width_um / (MPP * downsample))
            height = int(height_um / (MPP * downsample))
            tiff.write(
                jpeg_tiles(width, height, [layer.at_level(downsample) for layer in layers]),
                shape=(height, width, 3),
                dtype=np.uint8,
                tile=(TIFF_TILE_PX, TIFF_TILE_PX),
                compression="jpeg",
                description=aperio_description(width, height, MPP),
                metadata=None,
            )


def draw_pattern(random: np.random.Generator, is_tumor: bool) -> Image.Image:
    """Return a square that is all tumour, or all other tissue."""
    side_um = PATTERN_PX * MPP
    section = Section((side_um, side_um), MPP, APPEARANCE, random)
    section.tissue = shapely.box(-1, -1, side_um + 1, side_um + 1)
    outside_the_square = shapely.box(-9, -9, -8, -8)
    section.tumor = section.tissue if is_tumor else outside_the_square
    return section.render()


def jpeg_tiles(width: int, height: int, layers: Sequence[Layer]) -> Iterator[bytes]:
    """Yield a level's TIFF tiles, row by row. Later layers lie over earlier ones."""

    @cache
    def plain_tile(layer_index: int, x: int, y: int) -> bytes:
        """Most tiles lie within one layer, and are the same as many others."""
        return encode_jpeg(layers[layer_index].pattern_at(x, y))

    shapes = np.array([layer.shape for layer in layers])
    shapely.prepare(shapes)
    period = layers[0].pattern.width
    for y in range(0, height, TIFF_TILE_PX):
        for x in range(0, width, TIFF_TILE_PX):
            box = shapely.box(x, y, x + TIFF_TILE_PX, y + TIFF_TILE_PX)
            top_layer = int(np.flatnonzero(shapely.intersects(shapes, box))[-1])
            if shapes[top_layer].covers(box):
                yield plain_tile(top_layer, x % period, y % period)
            else:
                yield encode_jpeg(paint_tile(layers, x, y))


def paint_tile(layers: Sequence[Layer], x: int, y: int) -> Image.Image:
    """Return a tile that the edge of a layer crosses."""
    tile = Image.new("RGB", (TIFF_TILE_PX, TIFF_TILE_PX))
    for layer in layers:
        outline = shapely.get_coordinates(layer.shape) - (x, y)
        mask = Image.new("1", tile.size)
        ImageDraw.Draw(mask).polygon(outline.ravel().tolist(), fill=1)
        tile.paste(layer.pattern_at(x, y), mask=mask)
    return tile


def encode_jpeg(tile: Image.Image) -> bytes:
    return bytes(imagecodecs.jpeg8_encode(np.asarray(tile), level=JPEG_QUALITY))
