"""Scored tiles, and the tumour's outline, for QuPath."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from monai_apps.output.files import write_text
from monai_apps.reports.slide.heatmap import colours
from monai_apps.results.prediction import Prediction
from monai_apps.tiling.grid import boxes_of

AS_TUMOR = {"objectType": "annotation", "classification": {"name": "Tumor", "color": [200, 0, 0]}}
TUMOR = json.dumps(AS_TUMOR, separators=(",", ":"))[1:-1]


def tumor_document(shape: shapely.Geometry, qupath_origin: tuple[int, int]) -> dict[str, Any]:
    geometry = shapely.transform(shape, lambda points: points - qupath_origin).__geo_interface__
    return {
        "type": "FeatureCollection",
        "features": [{"type": "Feature", "geometry": geometry, "properties": AS_TUMOR}],
    }


def write_geojson(path: Path, prediction: Prediction, qupath_origin: tuple[int, int]) -> None:
    """Written as text: a dictionary for each tile would hold Python's lock while the next slide is scored."""
    note = f',"metadata":{json.dumps({"note": prediction.note})}' if prediction.note else ""
    features = ",".join(
        f'{{"type":"Feature","geometry":{geometry},"properties":{{{properties}{note}}}}}'
        for geometry, properties in objects(prediction, qupath_origin)
    )
    write_text(path, f'{{"type":"FeatureCollection"{note},"features":[{features}]}}')


def objects(prediction: Prediction, qupath_origin: tuple[int, int]) -> Iterator[tuple[str, str]]:
    """Each object's geometry, and its properties."""
    if (tiles := prediction.tiles).empty:
        return
    boxes, probabilities = boxes_of(tiles) - qupath_origin * 2, tiles.probability.to_numpy()
    task, found = prediction.task, prediction.in_tumor
    if task.outlined and found.any():
        tumor = shapely.coverage_union_all(shapely.box(*boxes[found].T))
        yield shapely.to_geojson(shapely.make_valid(tumor).simplify(0)), TUMOR
    names = [json.dumps(f"probability of {name}") for name in task.classes[task.is_binary :]]
    values = tiles[task.columns()].to_numpy().tolist()
    columns = np.hstack([boxes.astype(int), colours(probabilities)]).T.tolist()
    for left, top, right, bottom, red, green, blue, own in zip(*columns, values, strict=True):
        measurements = ",".join(f"{name}:{value}" for name, value in zip(names, own, strict=True))
        ring = f"[{left},{top}],[{right},{top}],[{right},{bottom}],[{left},{bottom}],[{left},{top}]"
        yield (
            f'{{"type":"Polygon","coordinates":[[{ring}]]}}',
            f'"objectType":"tile","color":[{red},{green},{blue}],"measurements":{{{measurements}}}',
        )
