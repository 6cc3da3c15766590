"""The pictures that `melapath nuclei` writes: sample tiles with their objects outlined, and box plots by class."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw
from skimage.segmentation import find_boundaries

from monai_apps.nuclei.cellprofiler import MPP
from monai_apps.nuclei.measurement import TILING
from monai_apps.nuclei.segmenter import Objects, Segmenter, Window
from monai_apps.nuclei.shapes import Shapes
from monai_apps.output.figures import new_figure
from monai_apps.reports.picture import LINE, font, save_png
from monai_apps.reports.plots import draw_boxes, save_figure
from monai_apps.tasks.catalog import BIOMARKERS

OBJECT_COLOUR = (255, 235, 0)
LYMPHOCYTE_COLOUR = (0, 255, 70)
PIGMENT_COLOUR = (0, 220, 255)
GAP_PX = 8
MIN_TILES_ACROSS = 3
"""The page is at least this wide, so that its heading fits."""
PANELS_ACROSS = 6


class SampleTile(NamedTuple):
    """A tile to show, and the region that it is from."""

    region: str
    window: Window


def write_overlays(path: Path, slide_id: str, samples: Sequence[SampleTile], segmenter: Segmenter) -> None:
    """Write a page with a column for each sample tile, and a row for each kind of object."""
    column_width = TILING.tile_px + GAP_PX
    row_height = LINE + TILING.tile_px + GAP_PX
    heading_height = 3 * LINE
    width = GAP_PX + max(len(samples), MIN_TILES_ACROSS) * column_width
    height = heading_height + len(segmenter.kinds) * row_height
    page = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(page)

    if segmenter.marks_lymphocytes:
        legend = "Yellow: objects. Green: lymphocyte-like. Cyan: pigment"
    else:
        legend = "Yellow: objects. Cyan: pigment"
    draw.text((GAP_PX, GAP_PX), f"{slide_id}: tiles of 149.5 µm. Segmenter: {segmenter.name}", "black", font())
    draw.text((GAP_PX, GAP_PX + LINE), legend, "black", font())
    for column, (region, window) in enumerate(samples):
        objects = segmenter.finder(replace(window, whole_only=False))()
        left = GAP_PX + column * column_width
        for row, kind in enumerate(segmenter.kinds):
            top = heading_height + row * row_height
            draw.text((left, top), f"{region}: {kind}", "black", font())
            page.paste(Image.fromarray(draw_outlines(window, objects, kind)), (left, top + LINE))
    save_png(path, page)


def draw_outlines(window: Window, objects: Objects, kind: str) -> np.ndarray:
    """Return the tile's pixels, with the edges of one kind of object and of the pigment in colour."""
    pixels = window.pixels.copy()
    labels = objects.labels[kind]
    edges = find_boundaries(labels, mode="inner")
    pixels[edges] = OBJECT_COLOUR
    lymphocyte_like = objects.lymphocyte_like(Shapes(labels).features(MPP))
    if lymphocyte_like is not None:
        by_label = np.concatenate([[False], lymphocyte_like])  # Label 0 is the background.
        pixels[edges & by_label[labels]] = LYMPHOCYTE_COLOUR
    pixels[find_boundaries(objects.pigment, mode="inner")] = PIGMENT_COLOUR
    return window.inside(pixels)


def box_plots_name(biomarker: str, kind: str) -> str:
    return f"{biomarker}_{kind}_boxplots.png"


def write_box_plots(out: Path, features: pd.DataFrame, tests: pd.DataFrame, note: str) -> list[Path]:
    """Write a figure for each biomarker and kind of object, and return their paths.

    Each tested feature has a panel, with tumour and other tiles side by side.
    """
    paths = []
    for (biomarker, kind), figure_tests in tests.groupby(["biomarker", "objects"]):
        patients = features[features.objects == kind]
        tumor_first = figure_tests.sort_values("region", ascending=False, kind="stable")
        panels = tumor_first.groupby("feature", sort=False)
        figure, grid = new_figure(math.ceil(len(panels) / PANELS_ACROSS), PANELS_ACROSS, (3.1, 3.2))
        for axes, (feature, panel_tests) in zip(grid.flat, panels, strict=False):
            boxes = {}
            for region in panel_tests.region:
                for class_name in BIOMARKERS[str(biomarker)].classes:
                    in_box = (patients.region == region) & (patients[biomarker] == class_name)
                    boxes[f"{region}\n{class_name}"] = patients[feature][in_box].dropna()
            draw_boxes(axes, boxes)
            p_values = ", ".join(f"{test.region} {test.p_adjusted:.2g}" for test in panel_tests.itertuples())
            axes.set_title(f"{feature}\nadjusted p: {p_values}", fontsize=9)
        for unused in grid.flat[len(panels) :]:
            unused.remove()
        path = out / box_plots_name(str(biomarker), str(kind))
        save_figure(figure, path, f"{biomarker}: {kind}, one value for each patient", note)
        paths.append(path)
    return paths
