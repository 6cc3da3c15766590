"""From TumorNet's tiles to the tumour that a biomarker scores, and whether TumorNet can be trusted on this slide."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import shapely
from scipy import ndimage

from monai_apps.base.errors import SlideError, UserError
from monai_apps.networks.familiarity import MARGIN
from monai_apps.results.tile_scores import TileScores
from monai_apps.tiling.grid import Grid, at, cover_of_boxes
from monai_apps.tiling.selection import Tiles
from monai_apps.tiling.survey import Survey

NEIGHBOURS = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]])
# A tile on a straight edge of the tumour has five tumour tiles around it, and one just outside has three.
ENCLOSED = 5
# Beside glass fewer neighbours are tissue, and then this share of them must be tumour.
ENCLOSED_SHARE, MIN_NEIGHBOURS = 0.8, 3
ROUNDS = 2
# Unfamiliar tiles that TumorNet passed over, as a share of those and the chosen ones together.
MAX_DOUBTFUL_SHARE, REMARKED_SHARE = 1 / 3, 0.1
MIN_DOUBTFUL_TILES = 5
PIGMENTED = 0.6
"""In optical density, above the slide's ordinary tiles. Kinds of plain tissue lie about 0.3 apart."""


def without_holes(found: np.ndarray, tissue: np.ndarray) -> np.ndarray:
    """Scattered misses are filled, as a pathologist's line goes round them. A wider gap stays, and so do the edges."""
    tissue_around = ndimage.correlate(tissue.astype(int), NEIGHBOURS, mode="constant")
    needed = np.where(tissue, np.ceil(ENCLOSED_SHARE * tissue_around).clip(MIN_NEIGHBOURS, ENCLOSED), ENCLOSED + 1)
    for _ in range(ROUNDS):
        found = found | (ndimage.correlate(found.astype(int), NEIGHBOURS, mode="constant") >= needed)
    return found


def is_pigmented(strangeness: np.ndarray, pigment: np.ndarray) -> np.ndarray:
    usual = strangeness <= 1 / MARGIN
    return pigment > (np.median(pigment[usual]) + PIGMENTED if usual.any() else np.inf)


def new_to_tumornet(strangeness: np.ndarray, pigment: np.ndarray) -> np.ndarray:
    """Pigment hides tumour before it makes a tile strange, so a pigmented tile need only be less than usual."""
    return (strangeness > 1) | (is_pigmented(strangeness, pigment) & (strangeness > 1 / MARGIN))


def pigment_remark(pigmented: np.ndarray, chosen: np.ndarray) -> str:
    """Stain augmentation makes pigment look familiar, and teaches nothing about it. It may also be normal choroid."""
    passed_over = int((pigmented & ~chosen).sum())
    if passed_over < max(MIN_DOUBTFUL_TILES, MAX_DOUBTFUL_SHARE * (passed_over + chosen.sum())):
        return ""
    return f"TumorNet passed over {passed_over} pigmented tiles; check that the heat map covers the tumour"


def doubt(strange: np.ndarray, chosen: np.ndarray) -> tuple[str, str]:
    """A remark on tissue that is new to TumorNet, and an objection if much of the tumour may lie unseen in it."""
    passed_over = int((strange & ~chosen).sum())
    words = (
        f"{strange.mean():.0%} of the tissue is unlike anything in training for TumorNet, as heavy pigment can be, "
        f"and it passed over {passed_over} such tiles"
    )
    if passed_over >= max(MIN_DOUBTFUL_TILES, MAX_DOUBTFUL_SHARE * (passed_over + chosen.sum())):
        return "", f"{words} and chose {chosen.sum()}; outline the tumour, and give it as the slide's annotation"
    much = strange.sum() >= max(MIN_DOUBTFUL_TILES, REMARKED_SHARE * (passed_over + chosen.sum()))
    return f"{words}; check that the heat map covers the tumour" if much else "", ""


class FoundTumor:
    """`found` says which of the scored tiles TumorNet takes for tumour."""

    def __init__(self, tiles: Tiles, scores: TileScores, found: np.ndarray) -> None:
        self.grid, cells, overview = tiles.grid, scores.cells, tiles.survey.overview
        self.mask = without_holes(*(self.grid.lay_out(cells, values) > 0 for values in (found, np.ones(len(cells)))))
        pigment = self.grid.cover_by_mask(overview.pigment, overview.step_x, overview.step_y)
        appearance, chosen = (np.asarray(scores.strangeness), at(pigment, cells)), at(self.mask, cells)
        self.remark, self.objection = doubt(new_to_tumornet(*appearance), chosen)
        if not self.remark and not self.objection:
            self.remark = pigment_remark(is_pigmented(*appearance), chosen)

    @cached_property
    def shape(self) -> shapely.Geometry:
        """From runs of tiles, which are far fewer."""
        rows, edges = np.nonzero(np.diff(self.mask, axis=1, prepend=False, append=False))
        runs = shapely.union_all(shapely.box(edges[::2], rows[::2], edges[1::2], rows[::2] + 1)).simplify(0)
        return shapely.transform(runs, lambda corners: corners * self.grid.step)

    def cover(self, grid: Grid) -> np.ndarray:
        return grid.cover_by_mask(self.mask, self.grid.step, self.grid.step)


@dataclass(frozen=True)
class TumorRegion:
    """Keeps the tiles that are more than `cover` tumour: by the slide's outlines if it has any, else by `finder`."""

    cover: float
    finder: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.cover, int | float) or not 0 <= self.cover < 1:
            raise UserError(f"tumor_cover is {self.cover}; give a share from 0 to below 1")

    def __call__(self, tiles: Tiles) -> Tiles:
        inside, found = self.among(tiles.survey, tiles.grid.boxes(tiles.cells), tiles)
        return replace(tiles.keep(inside, found.pop("remark", "")), **found)

    def among(self, survey: Survey, boxes: np.ndarray, tiles: Tiles | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Which boxes are tumour, and what is to be said of them. Our own `tiles` lie on a grid, which is quicker."""
        if outlined := survey.outlined:
            return cover_of_boxes(outlined.shape, boxes) > self.cover, {
                "source": "outlines",
                "region": outlined.shape,
                "remark": outlined.remark,
            }
        if self.finder is None:
            raise SlideError(
                "no outline and no TumorNet, so normal tissue would be scored as tumour; "
                "give the slide an annotation, draw its tumour in melapath view, or add a TumorNet with another --model"
            )
        found = self.finder.find(survey)
        cover = at(found.cover(tiles.grid), tiles.cells) if tiles else cover_of_boxes(found.shape, boxes)
        about = {"source": "tumornet", "region": found.shape, "remark": found.remark, "objection": found.objection}
        return cover > self.cover, about
