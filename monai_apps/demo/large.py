"""One synthetic slide of ordinary size. It repeats two drawn squares, since drawing it whole would take minutes."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import imagecodecs
import numpy as np
import shapely
import tifffile
from PIL import Image, ImageDraw

from monai_apps.output.ownership import replacing
from monai_apps.slides.reader import SYNTHETIC_MARK
from monai_apps.synthetic.section import GLASS, Look, Section, blob

MPP, SIZE_UM = 0.46, (24_000, 16_000)
TILE_PX, SQUARE_PX = 256, 4096
LOOK = Look(
    large_round_nuclei=True,
    crowded_nuclei=True,
    misleading_share=0.15,
    haematoxylin=1,
    eosin=1,
    melanin=0.3,
    tint=(1, 1, 1),
)


def square_of(tumor: bool, random: np.random.Generator) -> Image.Image:
    side = SQUARE_PX * MPP
    section = Section((side, side), MPP, LOOK, random)
    section.tissue = shapely.box(-1, -1, side + 1, side + 1)
    section.tumor = section.tissue if tumor else shapely.box(-9, -9, -8, -8)
    return section.render()


def stored_tiles(size: np.ndarray, parts: list[tuple[shapely.Geometry, Image.Image]]) -> Iterator[bytes]:
    """`parts` are painted in order, each shape with its square."""

    def piece(square: Image.Image, x: int, y: int) -> Image.Image:
        x, y = x % square.width, y % square.height
        return square.crop((x, y, x + TILE_PX, y + TILE_PX))

    def encoded(tile: Image.Image) -> bytes:
        return bytes(imagecodecs.jpeg8_encode(np.asarray(tile), level=80))

    @cache
    def plain(part: int, x: int, y: int) -> bytes:
        return encoded(piece(parts[part][1], x, y))

    shapes, period = np.array([shape for shape, _ in parts]), parts[0][1].width
    shapely.prepare(shapes)
    for y in range(0, size[1], TILE_PX):
        for x in range(0, size[0], TILE_PX):
            box = shapely.box(x, y, x + TILE_PX, y + TILE_PX)
            if shapes[top := int(np.flatnonzero(shapely.intersects(shapes, box))[-1])].covers(box):
                yield plain(top, x % period, y % period)
                continue
            tile = Image.new("RGB", (TILE_PX, TILE_PX))
            for shape, square in parts:
                mask = Image.new("1", tile.size)
                ImageDraw.Draw(mask).polygon((shapely.get_coordinates(shape) - (x, y)).ravel().tolist(), 1)
                tile.paste(piece(square, x, y), mask=mask)
            yield encoded(tile)


def write_large_slide(path: Path) -> None:
    """BRAF mutant and BAP1 lost, with patches that show the opposite."""
    random, (width, height) = np.random.default_rng(0), SIZE_UM
    tissue = blob(random, 0.27 * width, 0.26 * height, 0.73 * width, 0.74 * height)
    tumor = blob(random, 0.42 * width, 0.32 * height, 0.69 * width, 0.66 * height)
    parts = [(shapely.box(-1, -1, 2 * width, 2 * height), Image.new("RGB", (SQUARE_PX,) * 2, (GLASS,) * 3))]
    parts += [(tissue, square_of(False, random)), (tumor, square_of(True, random))]
    with replacing(path) as partial, tifffile.TiffWriter(partial) as tiff:
        for shrink in (1, 4, 16):
            step = MPP * shrink
            size = (np.array(SIZE_UM) / step).astype(int)
            own = [
                (shapely.affinity.scale(shape, 1 / step, 1 / step, origin=(0, 0)), one.reduce(shrink))
                for shape, one in parts
            ]
            tiff.write(
                stored_tiles(size, own),
                shape=(size[1], size[0], 3),
                dtype=np.uint8,
                tile=(TILE_PX, TILE_PX),
                compression="jpeg",
                description=f"Aperio Image Library\n{size[0]}x{size[1]}|MPP = {MPP}|Title = {SYNTHETIC_MARK}",
                metadata=None,
            )
