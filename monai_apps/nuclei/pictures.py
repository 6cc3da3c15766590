"""Pictures of the nuclear pipeline: sample tiles with their objects, and box plots by class."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw
from skimage.segmentation import find_boundaries

from monai_apps.nuclei.objects import PAPER, Objects, Segmenter, Window
from monai_apps.nuclei.segment import MPP
from monai_apps.nuclei.shapes import Shapes
from monai_apps.nuclei.slide import TILING
from monai_apps.reports.picture import LINE, font, save_png
from monai_apps.reports.plots import draw_boxes, new_figure, save_figure
from monai_apps.tasks.task import BIOMARKERS

OBJECT_EDGE, LYMPHOCYTE_EDGE, PIGMENT_EDGE = (255, 235, 0), (0, 255, 70), (0, 220, 255)
PANELS_ACROSS, GAP = 6, 8


def outlined(window: Window, objects: Objects, kind: str) -> np.ndarray:
    drawn, labels = window.pixels.copy(), objects.labels[kind]
    like = objects.lymphocyte_like(Shapes(labels).features(MPP))
    edges = find_boundaries(labels, mode="inner")
    drawn[edges] = OBJECT_EDGE
    if like is not None:
        drawn[edges & np.r_[False, like][labels]] = LYMPHOCYTE_EDGE
    drawn[find_boundaries(objects.pigment, mode="inner")] = PIGMENT_EDGE
    return window.inside(drawn)


def write_overlays(path: Path, slide_id: str, samples: Sequence[tuple[str, Window]], segmenter: Segmenter) -> None:
    side, kinds = TILING.tile_px, segmenter.kinds
    page = Image.new(
        "RGB", (max(len(samples), 3) * (side + GAP) + GAP, len(kinds) * (side + LINE + GAP) + 3 * LINE), "white"
    )
    draw = ImageDraw.Draw(page)
    draw.text((GAP, GAP), f"{slide_id}: tiles of 149.5 µm. Segmenter: {segmenter.name}", "black", font())
    key = "Yellow: objects. " + "Green: lymphocyte-like. " * (segmenter.name != PAPER) + "Cyan: pigment"
    draw.text((GAP, GAP + LINE), key, "black", font())
    for column, (region, window) in enumerate(samples):
        objects = segmenter.finder(replace(window, whole_only=False))()
        for row, kind in enumerate(kinds):
            left, top = GAP + column * (side + GAP), 3 * LINE + row * (side + LINE + GAP)
            draw.text((left, top), f"{region}: {kind}", "black", font())
            page.paste(Image.fromarray(outlined(window, objects, kind)), (left, top + LINE))
    save_png(path, page)


def write_box_plots(out: Path, features: pd.DataFrame, tests: pd.DataFrame, note: str) -> list[Path]:
    """Tumour and other tiles side by side, for each biomarker and kind of object."""
    paths = []
    for (biomarker, kind), own in tests.groupby(["biomarker", "objects"]):
        by_feature = own.sort_values("region", ascending=False, kind="stable").groupby("feature", sort=False)
        figure, grid = new_figure(-(-len(by_feature) // PANELS_ACROSS), PANELS_ACROSS, (3.1, 3.2))
        for axes, (feature, rows) in zip(grid.flat, by_feature, strict=False):
            groups = {
                f"{region}\n{name}": features[feature][
                    (features.objects == kind) & (features.region == region) & (features[biomarker] == name)
                ].dropna()
                for region in rows.region
                for name in BIOMARKERS[str(biomarker)].classes
            }
            draw_boxes(axes, groups)
            adjusted = ", ".join(f"{row.region} {row.p_adjusted:.2g}" for row in rows.itertuples())
            axes.set_title(f"{feature}\nadjusted p: {adjusted}", fontsize=9)
        for axes in grid.flat[len(by_feature) :]:
            axes.remove()
        paths.append(out / f"{biomarker}_{kind}_boxplots.png")
        save_figure(figure, paths[-1], f"{biomarker}: {kind}, one value for each patient", note)
    return paths
