"""Another program's detections as a segmenter, so that they are measured as our own are."""

from functools import partial
from pathlib import Path

import numpy as np
import shapely

from monai_apps.base.errors import SlideError, remarks
from monai_apps.nuclei.cellprofiler import MPP
from monai_apps.nuclei.outline_files import rasterise, read_nucleus_outlines
from monai_apps.nuclei.screening import screen_nuclei
from monai_apps.nuclei.segmenter import Finder, Segmenter, Window
from monai_apps.tiling.survey import Survey
from monai_apps.tiling.tissue import Overview

IMPORTED = "imported"
MIN_SHARE_ON_TISSUE = 0.5


class ImportedNuclei(Segmenter):
    """The nuclei of one slide, from the file that the manifest's `nuclei` column names."""

    name = IMPORTED
    identity = IMPORTED

    def __init__(self, path: Path, survey: Survey) -> None:
        outlines = read_nucleus_outlines(path, survey.slide)
        self.rings = outlines.nuclei
        self.centres = np.array([ring.mean(axis=0) for ring in self.rings])
        # Rings and centres are in level-0 pixels. The index is in the pixels of a window.
        self.to_window_pixels = survey.slide.mpp / MPP
        self.index = shapely.STRtree(shapely.points(self.centres * self.to_window_pixels))
        self.remark = outlines.remark
        if outlines.regions:
            too_wide = f"{len(outlines.regions)} outlines in {path.name} are too wide for nuclei"
            self.remark = remarks(self.remark, too_wide)

        share = share_on_tissue(self.centres, survey.overview)
        if share < MIN_SHARE_ON_TISSUE:
            raise SlideError(
                f"only {share:.0%} of the nuclei in {path.name} lie on tissue",
                "check that they were found on this scan, and are in its full-size pixels",
            )

    def cells_with_nuclei(self, cells: np.ndarray, step: float) -> np.ndarray:
        """Return the grid cells that hold a detection. The program may have been run on part of the slide."""
        occupied = (self.centres // step).astype(int)
        to_one_number = np.array([1, 2**32])  # `isin` compares numbers, and not (col, row) pairs.
        return cells[np.isin(cells @ to_one_number, occupied @ to_one_number)]

    def finder(self, window: Window) -> Finder:
        height, width = window.pixels.shape[:2]
        left, top = window.corner
        in_window = self.index.query(shapely.box(left, top, left + width, top + height))
        rings = [self.rings[index] * self.to_window_pixels - window.corner for index in np.sort(in_window)]
        return partial(screen_nuclei, window, partial(rasterise, rings, window.pixels.shape))


def share_on_tissue(points: np.ndarray, overview: Overview) -> float:
    """Return the share of the level-0 points that lie on tissue. Those outside the slide do not."""
    height, width = overview.tissue.shape
    cols, rows = (points // (overview.step_x, overview.step_y)).astype(int).T
    on_slide = (cols >= 0) & (cols < width) & (rows >= 0) & (rows < height)
    return float(overview.tissue[rows[on_slide], cols[on_slide]].sum() / len(points))
