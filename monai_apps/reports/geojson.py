"""Scored tiles, and TumorNet's outline, for QuPath."""

import json
from pathlib import Path
from typing import Any

import shapely
from shapely.geometry import mapping

from monai_apps.cohort.labels import CLASSES
from monai_apps.files import write_text
from monai_apps.reports.heatmap import colours
from monai_apps.reports.prediction import Prediction
from monai_apps.slides.grid import boxes_of


def write_geojson(path: Path, prediction: Prediction, qupath_origin: tuple[int, int]) -> None:
    features = []
    metadata = {"metadata": {"note": prediction.note}} if prediction.note else {}
    if (tiles := prediction.tiles) is not None and len(tiles):
        boxes = boxes_of(tiles) - qupath_origin * 2
        probabilities = tiles.probability.to_numpy()
        found = probabilities >= prediction.threshold
        if prediction.model == "tumornet" and found.any():
            tumor = shapely.coverage_union_all(shapely.box(*boxes[found].T))
            properties = {"objectType": "annotation", "classification": {"name": "Tumor", "color": [200, 0, 0]}}
            features.append(feature(mapping(shapely.make_valid(tumor).simplify(0)), properties | metadata))
        measurement = f"probability of {CLASSES[prediction.model][1]}"
        for box, probability, colour in zip(
            boxes.astype(int).tolist(), probabilities.tolist(), colours(probabilities).tolist(), strict=True
        ):
            left, top, right, bottom = box
            ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
            properties = {"objectType": "tile", "color": colour, "measurements": {measurement: probability}}
            features.append(feature({"type": "Polygon", "coordinates": [ring]}, properties | metadata))
    write_text(path, json.dumps({"type": "FeatureCollection", **metadata, "features": features}))


def feature(geometry: dict[str, Any], properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "Feature", "geometry": geometry, "properties": properties}
