"""The evidence in one scored tile, made when it is asked for."""

import io
from typing import Any

import numpy as np
from PIL import Image

from monai_apps.base.errors import NoCall, SlideError, UserError
from monai_apps.results.prediction import Row, called_in
from monai_apps.tiling.reader import TileReader
from monai_apps.viewer.slides import ViewedSlide


def evidence_png(viewed: ViewedSlide, row: Row, model: Any, x: int, y: int) -> bytes:
    """Of the tile that holds this point."""
    from monai_apps.explain.evidence import evidence_map, stain_of, tile_as_seen  # Looking needs no torch.
    from monai_apps.explain.saliency_sheet import evidence_colours

    tiles = viewed.page.evidence[row["model"]].tiles
    if model.takes_features(viewed.entry):
        raise UserError("this answer is from imported features, which cannot be traced to pixels")
    holds = (tiles.x <= x) & (x < tiles.x + tiles.width) & (tiles.y <= y) & (y < tiles.y + tiles.height)
    if not holds.any():
        raise UserError("no tile was scored there; reload the page")
    cells = tiles[["col", "row"]].to_numpy()
    try:
        stain = stain_of(model, viewed.entry.survey(), cells)
    except NoCall as error:
        raise SlideError(str(error)) from error
    pixels = tile_as_seen(TileReader(viewed.slide, model.pixel_encoder.tiling), cells[holds][0], stain)
    colours = evidence_colours(evidence_map(model, pixels, called_in(row)))
    Image.fromarray((255 * colours).astype(np.uint8)).save(file := io.BytesIO(), "png")
    return file.getvalue()
