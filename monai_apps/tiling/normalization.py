"""The step that estimates a slide's stain map."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from monai_apps.base.errors import NoCall, Problem
from monai_apps.tiling.reader import TileReader
from monai_apps.tiling.selection import Tiles
from monai_apps.tiling.stain import POOLED_UM, glass_colour, stain_map
from monai_apps.tiling.survey import PATCH_UM

SAMPLED_TILES = 48
TOO_LITTLE_STAIN = "too little haematoxylin and eosin to normalise the stain"


@dataclass(frozen=True)
class NormalizeStain:
    """Estimates the stains of the tiles that reach it, against the slide's own glass."""

    whole_slide: bool = False
    """Estimate on all tissue and against white instead, which is what bundles of format 1 were trained to see."""

    def __call__(self, tiles: Tiles) -> Tiles:
        if not len(tiles.cells):
            return tiles
        if self.whole_slide:
            return with_stain_of_whole_slide(tiles)
        stain = stain_map(sampled_pixels(tiles), glass_colour(tiles.survey.overview.pixels))
        if stain is None:
            remedy = "check the section, or use a model trained without that"
            raise NoCall(f"{TOO_LITTLE_STAIN}, as this model needs", remedy)
        return replace(tiles, stain=stain)


def with_stain_of_whole_slide(tiles: Tiles) -> Tiles:
    side = PATCH_UM // POOLED_UM
    pooled = [Image.fromarray(patch).resize((side, side), Image.Resampling.BOX) for patch in tiles.survey.patches]
    tiles = replace(tiles, stain=stain_map(np.array(pooled), None))
    return tiles.with_remarks(Problem(TOO_LITTLE_STAIN)) if tiles.stain is None else tiles


def sampled_pixels(tiles: Tiles) -> np.ndarray:
    """Return an even sample of the tiles, in pixels that are coarse enough to average out the scanner's noise."""
    count = min(SAMPLED_TILES, len(tiles.cells))
    sample = tiles.cells[np.linspace(0, len(tiles.cells) - 1, count).astype(int)]
    side = max(16, round(tiles.tiling.tile_um / POOLED_UM))
    reader = TileReader.for_survey(tiles.survey, replace(tiles.tiling, tile_px=min(side, tiles.tiling.tile_px)))
    pixels = []
    for cell in sample:  # One by one: a block around tiles that lie far apart would mostly be decoded in vain.
        for _, _, tile in reader.read_screened(cell[None]):
            if tile is not None:
                pixels.append(tile)
    return np.array(pixels)
