"""Tile probabilities over the slide."""

from itertools import repeat
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import shapely

from monai_apps.reports.picture import SlidePicture
from monai_apps.results.prediction import Prediction, in_words
from monai_apps.tiling.grid import boxes_of
from monai_apps.tiling.survey import Survey

# Safe for colour-blind readers, and nowhere the pink or purple of H&E.
COLOUR_MAP = "cividis"
OPACITY = 185
# Evidence for a call and against it.
FOR, AGAINST = "#ff7a00", "#0066ff"


def colours(probabilities: np.ndarray) -> np.ndarray:
    return matplotlib.colormaps[COLOUR_MAP](probabilities.astype(float), bytes=True)[:, :3]


def shades(tiles: pd.DataFrame, column: str) -> np.ndarray:
    """From 0 to 1. Attention has no ceiling, so its map runs up to the slide's 99th percentile."""
    values = tiles[column].to_numpy(float)
    return (values / np.quantile(values, 0.99)).clip(max=1) if column == "attention" else values


def legend_of(finding: str, column: str) -> str:
    return "relative attention" if column == "attention" else f"probability of {finding}"


def write_heatmap(
    path: Path,
    prediction: Prediction,
    survey: Survey,
    column: str = "probability",
    outline: shapely.Geometry | None = None,
) -> None:
    picture = SlidePicture(survey)
    if len(tiles := prediction.tiles):
        picture.boxes(boxes_of(tiles), zip(*colours(shades(tiles, column)).T.tolist(), repeat(OPACITY)))
    if outline is not None:
        picture.outline(outline, (230, 90, 0, 255))
    caption = [prediction.slide_id, f"{prediction.model}: {in_words(prediction.row())}"]
    caption.append(picture.passed_over(survey.outlined if prediction.tumor_from == "outlines" else None))
    caption.append(f"For research use. {prediction.note.capitalize()}")
    picture.save(
        path, caption, (colours(np.linspace(0, 1, 256)), legend_of(prediction.task.classes[prediction.shown], column))
    )
