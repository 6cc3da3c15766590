"""Scored tiles, and the tumour that TumorNet found, for QuPath.

The file is put together as text. A dictionary for each tile would hold Python's lock while the next slide is scored.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from monai_apps.outlines.qupath_export import TUMOR_PROPERTIES
from monai_apps.output.files import write_text
from monai_apps.reports.slide.heatmap import tile_colours
from monai_apps.results.prediction import Prediction
from monai_apps.tiling.grid import boxes_of


class Feature(NamedTuple):
    """One of QuPath's objects, as two pieces of JSON."""

    geometry: str
    properties: str
    """The members of the object `properties`, without its braces."""


def write_geojson(path: Path, prediction: Prediction, qupath_origin: tuple[int, int]) -> None:
    note = prediction.answer.note
    metadata = f',"metadata":{json.dumps({"note": note})}' if note else ""
    features = ",".join(
        f'{{"type":"Feature","geometry":{feature.geometry},"properties":{{{feature.properties}{metadata}}}}}'
        for feature in features_of(prediction, qupath_origin)
    )
    write_text(path, f'{{"type":"FeatureCollection"{metadata},"features":[{features}]}}')


def features_of(prediction: Prediction, qupath_origin: tuple[int, int]) -> Iterator[Feature]:
    if prediction.tiles.empty:
        return
    boxes = boxes_of(prediction.tiles) - np.tile(qupath_origin, 2)
    if prediction.task.finds_tumor and prediction.in_tumor.any():
        yield tumor_feature(boxes[prediction.in_tumor])
    yield from tile_features(prediction, boxes)


def tumor_feature(boxes: np.ndarray) -> Feature:
    tumor = shapely.make_valid(shapely.coverage_union_all(shapely.box(*boxes.T))).simplify(0)
    properties = json.dumps(TUMOR_PROPERTIES, separators=(",", ":"))
    return Feature(shapely.to_geojson(tumor), properties.removeprefix("{").removesuffix("}"))


def tile_features(prediction: Prediction, boxes: np.ndarray) -> Iterator[Feature]:
    """Yield each tile in its heat map's colour, with each of the task's measures."""
    task = prediction.task
    measures = task.measures(prediction.answer)
    names = [json.dumps(measure.legend) for measure in measures]
    all_values = prediction.tiles[[measure.column for measure in measures]].to_numpy().tolist()
    all_colours = tile_colours(prediction.tiles, task.shown_measure(prediction.answer)).tolist()
    for box, (red, green, blue), values in zip(boxes.astype(int).tolist(), all_colours, all_values, strict=True):
        left, top, right, bottom = box
        ring = f"[{left},{top}],[{right},{top}],[{right},{bottom}],[{left},{bottom}],[{left},{top}]"
        measurements = ",".join(f"{name}:{value}" for name, value in zip(names, values, strict=True))
        yield Feature(
            geometry=f'{{"type":"Polygon","coordinates":[[{ring}]]}}',
            properties=f'"objectType":"tile","color":[{red},{green},{blue}],"measurements":{{{measurements}}}',
        )
