"""Pictures of the nuclear pipeline: sample tiles with their objects, and box plots by class."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw
from skimage.segmentation import find_boundaries

from monai_apps.cohort.labels import BIOMARKERS
from monai_apps.nuclei.segment import KINDS, Segmentation
from monai_apps.reports.picture import LINE, font, save_png
from monai_apps.reports.plots import draw_boxes, new_figure, save_figure

OBJECT_EDGE, PIGMENT_EDGE = (255, 235, 0), (0, 220, 255)
PANELS_ACROSS, GAP = 6, 8


def write_overlays(path: Path, slide_id: str, samples: Sequence[tuple[str, np.ndarray]], otsu_factor: float) -> None:
    side = len(samples[0][1])
    page = Image.new(
        "RGB", (max(len(samples), 3) * (side + GAP) + GAP, len(KINDS) * (side + LINE + GAP) + 2 * LINE), "white"
    )
    draw = ImageDraw.Draw(page)
    draw.text((GAP, GAP), f"{slide_id}: objects (yellow) and pigment (cyan); tiles of 149.5 µm", "black", font())
    for column, (region, tile) in enumerate(samples):
        segmentation = Segmentation(tile, otsu_factor)
        for row, kind in enumerate(KINDS):
            drawn, objects = tile.copy(), segmentation.objects(kind)
            drawn[find_boundaries(objects, mode="inner")] = OBJECT_EDGE
            drawn[find_boundaries(segmentation.pigment, mode="inner")] = PIGMENT_EDGE
            left, top = GAP + column * (side + GAP), 2 * LINE + row * (side + LINE + GAP)
            draw.text((left, top), f"{region}: {objects.max()} {kind}", "black", font())
            page.paste(Image.fromarray(drawn), (left, top + LINE))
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
