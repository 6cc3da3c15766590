"""Tile probabilities over the slide."""

from pathlib import Path

import matplotlib
import numpy as np

from monai_apps.cohort.labels import CLASSES
from monai_apps.reports.picture import SlidePicture
from monai_apps.reports.prediction import Prediction, in_words
from monai_apps.slides.grid import boxes_of
from monai_apps.slides.survey import Survey

# Safe for colour-blind readers, and nowhere the pink or purple of H&E.
COLOUR_MAP = "cividis"
OPACITY = 185


def colours(probabilities: np.ndarray) -> np.ndarray:
    return matplotlib.colormaps[COLOUR_MAP](probabilities.astype(float), bytes=True)[:, :3]


def write_heatmap(path: Path, prediction: Prediction, survey: Survey) -> None:
    picture = SlidePicture(survey)
    if (tiles := prediction.tiles) is not None:
        picture.boxes(
            boxes_of(tiles), [(*colour, OPACITY) for colour in colours(tiles.probability.to_numpy()).tolist()]
        )
    caption = [prediction.slide_id, f"{prediction.model}: {in_words(prediction.row())}"]
    caption.append(f"For research use. {prediction.note.capitalize()}")
    picture.save(path, caption, (colours(np.linspace(0, 1, 256)), f"probability of {CLASSES[prediction.model][1]}"))
