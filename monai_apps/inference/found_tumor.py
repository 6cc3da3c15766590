"""From TumorNet's tiles to the tumour that a biomarker scores, and whether TumorNet can be trusted on this slide."""

import numpy as np
import pandas as pd
from scipy import ndimage

from monai_apps.errors import NoCall
from monai_apps.networks.familiarity import MARGIN
from monai_apps.slides.grid import Grid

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


def tumor_mask(tiles: pd.DataFrame, grid: Grid, threshold: float) -> np.ndarray:
    cells = tiles[["col", "row"]].to_numpy()
    found, tissue = (
        grid.lay_out(cells, values) > 0 for values in (tiles.probability >= threshold, np.ones(len(cells)))
    )
    return without_holes(found, tissue)


def new_to_tumornet(strangeness: np.ndarray, pigment: np.ndarray) -> np.ndarray:
    """Pigment hides tumour before it makes a tile strange, so a pigmented tile need only be less than usual."""
    usual = strangeness <= 1 / MARGIN
    pigmented = pigment > np.median(pigment[usual]) + PIGMENTED if usual.any() else False
    return (strangeness > 1) | (pigmented & ~usual)


def doubt(strange: np.ndarray, chosen: np.ndarray) -> str:
    """A remark on tissue that is new to TumorNet. Raises `NoCall` if much of the tumour may lie unseen in it."""
    passed_over = int((strange & ~chosen).sum())
    words = (
        f"{strange.mean():.0%} of the tissue is unlike anything in training for TumorNet, as heavy pigment can be, "
        f"and it passed over {passed_over} such tiles"
    )
    if passed_over >= max(MIN_DOUBTFUL_TILES, MAX_DOUBTFUL_SHARE * (passed_over + chosen.sum())):
        raise NoCall(f"{words} and chose {chosen.sum()}; outline the tumour, and give it as the slide's annotation")
    much = strange.sum() >= max(MIN_DOUBTFUL_TILES, REMARKED_SHARE * (passed_over + chosen.sum()))
    return f"{words}; check that the heat map covers the tumour" if much else ""
