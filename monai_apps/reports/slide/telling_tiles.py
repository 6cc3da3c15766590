"""The tiles that speak most strongly for and against an answer, at the scan's own resolution."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from monai_apps.base.errors import SlideError
from monai_apps.output.pictures import data_uri
from monai_apps.slides.slide import Slide
from monai_apps.tasks.answer import Answer
from monai_apps.tiling.grid import boxes_of

TILES_IN_GROUP = 4
MAX_TILE_PX = 1280
"""This keeps the scan's own pixels for tiles of up to 256 µm, from any scanner."""


@dataclass(frozen=True)
class TellingTile:
    """One of the tiles that scored highest or lowest, as the page shows it."""

    image: str
    """The tile as a `data:` address."""
    score: float
    box: str
    """Its left, top, right and bottom in level-0 pixels, for the page's script."""


def telling_groups(answer: Answer, tiles: pd.DataFrame) -> dict[str, pd.Index]:
    """Return two headings, and the rows of the tiles under each. A tile stands only on its score's side."""
    sides = answer.task.tile_sides(answer)
    distance = tiles[answer.task.tile_column(answer)] - sides.dividing_value
    weighted = (distance * tiles.get("attention", 1)).sort_values(kind="stable")
    highest = weighted.index[weighted >= 0][::-1][:TILES_IN_GROUP]
    lowest = weighted.index[weighted < 0][:TILES_IN_GROUP]
    high_heading = f"Most like {sides.above}"
    low_heading = f"Most like {sides.below}"

    rising = distance.sort_values(kind="stable").index
    if lowest.empty:
        low_heading = f"No tile leans to {sides.below}. These score lowest"
        lowest = rising.difference(highest, sort=False)[:TILES_IN_GROUP]
    elif highest.empty:
        high_heading = f"No tile leans to {sides.above}. These score highest"
        highest = rising[::-1].difference(lowest, sort=False)[:TILES_IN_GROUP]
    return {high_heading: highest, low_heading: lowest}


def telling_tiles(answer: Answer, tiles: pd.DataFrame, slide: Slide) -> dict[str, list[TellingTile]]:
    """Return the pictures of the telling tiles, by their headings. A tile that cannot be read is left out."""
    groups: dict[str, list[TellingTile]] = {}
    for heading, rows in telling_groups(answer, tiles).items():
        chosen = tiles.loc[rows]
        for box, score in zip(boxes_of(chosen), chosen[answer.task.tile_column(answer)], strict=True):
            width, height = np.minimum(box[2:] - box[:2], MAX_TILE_PX).astype(int).tolist()
            with suppress(SlideError):
                image = data_uri(slide.read(box[None], (width, height))[0], "jpeg")
                edges = " ".join(f"{edge:.0f}" for edge in box)
                groups.setdefault(heading, []).append(TellingTile(image, score, edges))
    return groups
