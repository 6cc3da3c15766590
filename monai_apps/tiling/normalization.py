"""The step that estimates a slide's stain map."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from monai_apps.base.errors import NoCall, remarks
from monai_apps.tiling.reader import TileReader
from monai_apps.tiling.selection import Tiles
from monai_apps.tiling.stain import POOLED_UM, glass_colour, stain_map
from monai_apps.tiling.survey import PATCH_UM

SAMPLED_TILES = 48
TOO_LITTLE = "too little haematoxylin and eosin to normalise the stain"


@dataclass(frozen=True)
class NormalizeStain:
    """Estimates on the tiles that reach it, against the slide's own glass.

    With `whole_slide`, on all tissue and against white: what bundles of format 1 were trained to see.
    """

    whole_slide: bool = False

    def __call__(self, tiles: Tiles) -> Tiles:
        if not len(tiles.cells):
            return tiles
        if self.whole_slide:
            size = (PATCH_UM // POOLED_UM,) * 2
            pooled = [Image.fromarray(patch).resize(size, Image.Resampling.BOX) for patch in tiles.survey.patches]
            stain = stain_map(np.array(pooled), None)
            return replace(tiles, stain=stain, remark=remarks(tiles.remark, TOO_LITTLE * (stain is None)))
        if (stain := stain_map(sampled_pixels(tiles), glass_colour(tiles.survey.overview.pixels))) is None:
            raise NoCall(f"{TOO_LITTLE}, as this model needs; check the section, or use a model trained without that")
        return replace(tiles, stain=stain)


def sampled_pixels(tiles: Tiles) -> np.ndarray:
    cells, side = tiles.cells, max(16, round(tiles.tiling.tile_um / POOLED_UM))
    sample = cells[np.linspace(0, len(cells) - 1, min(SAMPLED_TILES, len(cells))).astype(int)]
    reader = TileReader.of(tiles.survey, replace(tiles.tiling, tile_px=min(side, tiles.tiling.tile_px)))
    # One by one: a block around tiles that lie far apart would be mostly decoded in vain.
    parts = [part for cell in sample for part in reader.read_screened(cell[None])]
    return np.array([pixels for _, _, pixels in parts if pixels is not None])
