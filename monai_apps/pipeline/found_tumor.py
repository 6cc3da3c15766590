"""From TumorNet's tiles to the tumour that a biomarker scores, and whether TumorNet can be trusted on this slide."""

from functools import cached_property

import numpy as np
import shapely
from scipy import ndimage

from monai_apps.base.errors import Problem
from monai_apps.networks.familiarity import NEW_PATIENT_MARGIN
from monai_apps.results.tile_scores import TileScores
from monai_apps.tiling.grid import Grid, values_at
from monai_apps.tiling.selection import Tiles

NEIGHBOURS = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]])
ENCLOSING_NEIGHBOURS = 5
"""A tile on a straight edge of the tumour has five tumour tiles around it, and one just outside has three."""
ENCLOSING_SHARE = 0.8
"""Beside glass fewer neighbours are tissue, and then this share of them must be tumour."""
MIN_ENCLOSING_NEIGHBOURS = 3
FILLING_ROUNDS = 2

# These are shares of the tiles that TumorNet chose and the unfamiliar ones that it passed over, together.
MAX_DOUBTFUL_SHARE = 1 / 3
REMARKED_SHARE = 0.1
MIN_DOUBTFUL_TILES = 5

USUAL_STRANGENESS = 1 / NEW_PATIENT_MARGIN
PIGMENT_DENSITY = 0.6
"""A tile is pigmented this far above the slide's usual tiles, in optical density. Plain tissues lie 0.3 apart."""
CHECK_THE_MAP = "check that the heat map covers the tumour"


class FoundTumor:
    """The tumour that TumorNet found on one slide, with its small holes filled."""

    def __init__(self, tiles: Tiles, scores: TileScores, is_tumor: np.ndarray) -> None:
        self.grid = tiles.grid
        cells = scores.cells
        found = self.grid.lay_out(cells, is_tumor) > 0
        tissue = self.grid.lay_out(cells, np.ones(len(cells))) > 0
        self.mask = without_holes(found, tissue)

        overview = tiles.survey.overview
        pigment = values_at(self.grid.cover_by_mask(overview.pigment, overview.step_x, overview.step_y), cells)
        strangeness = np.asarray(scores.strangeness)
        is_chosen = values_at(self.mask, cells)
        is_new = is_new_to_tumornet(strangeness, pigment)
        self.objection = objection_to(is_new, is_chosen)
        """Why no call may rest on this tumour."""
        self.remark: Problem | None = None
        if self.objection is None:
            is_dark = is_pigmented(strangeness, pigment)
            self.remark = new_tissue_remark(is_new, is_chosen) or pigment_remark(is_dark, is_chosen)

    @cached_property
    def shape(self) -> shapely.Geometry:
        """The tumour in level-0 pixels. It is joined from runs of tiles, which are far fewer than the tiles."""
        rows, edges = np.nonzero(np.diff(self.mask, axis=1, prepend=False, append=False))
        runs = shapely.box(edges[::2], rows[::2], edges[1::2], rows[::2] + 1)
        in_cells = shapely.union_all(runs).simplify(0)
        return shapely.transform(in_cells, lambda corners: corners * self.grid.step)

    def cover(self, grid: Grid) -> np.ndarray:
        """Return the share of tumour in each tile of another grid."""
        return grid.cover_by_mask(self.mask, self.grid.step, self.grid.step)


def count_neighbours(mask: np.ndarray) -> np.ndarray:
    return ndimage.correlate(mask.astype(int), NEIGHBOURS, mode="constant")


def without_holes(found: np.ndarray, tissue: np.ndarray) -> np.ndarray:
    """Fill scattered misses, as a pathologist's line goes round them. A wider gap stays, and so do the edges."""
    needed = np.ceil(ENCLOSING_SHARE * count_neighbours(tissue)).clip(MIN_ENCLOSING_NEIGHBOURS, ENCLOSING_NEIGHBOURS)
    needed[~tissue] = ENCLOSING_NEIGHBOURS + 1
    for _ in range(FILLING_ROUNDS):
        found = found | (count_neighbours(found) >= needed)
    return found


def is_pigmented(strangeness: np.ndarray, pigment: np.ndarray) -> np.ndarray:
    is_usual = strangeness <= USUAL_STRANGENESS
    if not is_usual.any():
        return np.zeros(len(pigment), bool)
    return pigment > np.median(pigment[is_usual]) + PIGMENT_DENSITY


def is_new_to_tumornet(strangeness: np.ndarray, pigment: np.ndarray) -> np.ndarray:
    """Pigment hides tumour before it makes a tile strange, so a pigmented tile counts as soon as it is not usual."""
    return (strangeness > 1) | (is_pigmented(strangeness, pigment) & (strangeness > USUAL_STRANGENESS))


def are_many(count: int, share: float, passed_over: int, chosen: int) -> bool:
    """Return whether `count` tiles are at least `share` of all that may be tumour."""
    return count >= max(MIN_DOUBTFUL_TILES, share * (passed_over + chosen))


def describe_new_tissue(is_new: np.ndarray, passed_over: int) -> str:
    return (
        f"{is_new.mean():.0%} of the tissue is unlike anything in training for TumorNet, as heavy pigment can be, "
        f"and it passed over {passed_over} such tiles"
    )


def objection_to(is_new: np.ndarray, is_chosen: np.ndarray) -> Problem | None:
    """Return an objection if much of the tumour may lie unseen in tissue that is new to TumorNet."""
    passed_over = int((is_new & ~is_chosen).sum())
    chosen = int(is_chosen.sum())
    if not are_many(passed_over, MAX_DOUBTFUL_SHARE, passed_over, chosen):
        return None
    cause = f"{describe_new_tissue(is_new, passed_over)} and chose {chosen}"
    return Problem(cause, "outline the tumour, and give it as the slide's annotation")


def new_tissue_remark(is_new: np.ndarray, is_chosen: np.ndarray) -> Problem | None:
    passed_over = int((is_new & ~is_chosen).sum())
    if not are_many(int(is_new.sum()), REMARKED_SHARE, passed_over, int(is_chosen.sum())):
        return None
    return Problem(describe_new_tissue(is_new, passed_over), CHECK_THE_MAP)


def pigment_remark(is_dark: np.ndarray, is_chosen: np.ndarray) -> Problem | None:
    """Return a remark if TumorNet passed over much pigment.

    Stain augmentation makes pigment look familiar without teaching anything about it. This is no objection, since
    the pigment may be normal choroid.
    """
    passed_over = int((is_dark & ~is_chosen).sum())
    if not are_many(passed_over, MAX_DOUBTFUL_SHARE, passed_over, int(is_chosen.sum())):
        return None
    return Problem(f"TumorNet passed over {passed_over} pigmented tiles", CHECK_THE_MAP)
