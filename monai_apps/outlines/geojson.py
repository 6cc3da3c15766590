"""The parser for GeoJSON, as QuPath and melapath's viewer write it."""

import re
from collections.abc import Iterator
from typing import Any

import shapely

from monai_apps.outlines.formats import (
    DRAWN_ON_KEY,
    MAX_NESTING,
    UNCLASSIFIED,
    Figure,
    Kind,
    Outline,
    OutlineParser,
    distinct_names,
    enclosed_area,
    figure_through,
)

# Cells and tiles are often classed "Tumor" too, but nobody drew them as the tumour's border.
NOT_DRAWN = re.compile(r"(path)?(cell|detection|tile|tmacore|root)(object)?", re.IGNORECASE)
DATE_LENGTH = len("YYYY-MM-DD")
JsonObject = dict[str, Any]


class GeoJson(OutlineParser):
    """Reads a collection of features, a list of them, a single feature or a bare geometry."""

    program = "QuPath"

    def outlines(self, document: JsonObject | list[JsonObject]) -> Iterator[Outline]:
        if isinstance(document, list):
            features = document
        else:
            self.remark = viewer_remark(document)
            features = document.get("features", [document])
        for feature in features:
            yield from self.outlines_in_feature(feature)

    def outlines_in_feature(self, feature: JsonObject) -> Iterator[Outline]:
        """Yield one outline for all the feature's areas together, and then one for each of its lines and marks."""
        properties = feature.get("properties") or {}
        # Each version of QuPath keeps the object's type in another place.
        object_type = str(properties.get("objectType") or properties.get("object_type") or feature.get("id"))
        geometry = feature["geometry"] if feature["type"] == "Feature" else feature
        if geometry is None:
            return
        if NOT_DRAWN.fullmatch(object_type):
            if "tile" not in object_type.lower():
                self.detections += 1
            return

        classes = class_names(properties)
        layer = classes[0] if classes else UNCLASSIFIED
        labels = distinct_names(properties.get("name"))
        figures = list(self.figures(geometry, depth=0))
        area = shapely.union_all([figure.shape for figure in figures if figure.kind is Kind.AREA])
        yield Outline(shape=area, layer=layer, classes=classes, labels=labels)
        for figure in figures:
            if figure.kind is not Kind.AREA:
                yield Outline(shape=figure.shape, kind=figure.kind, layer=layer, classes=classes, labels=labels)

    def figures(self, geometry: JsonObject, depth: int) -> Iterator[Figure]:
        """Yield each polygon, line and set of points in a geometry that lies within `depth` collections."""
        if depth > MAX_NESTING:
            raise ValueError(f"geometries are nested more than {MAX_NESTING} deep")
        geometry_type = geometry["type"]
        if geometry_type == "GeometryCollection":
            for member in geometry["geometries"]:
                yield from self.figures(member, depth + 1)
            return

        pieces = geometry["coordinates"] if geometry_type.startswith("Multi") else [geometry["coordinates"]]
        if geometry_type.endswith("Point"):
            yield Figure(shapely.MultiPoint(self.points(pieces).tolist()), Kind.MARK)
        elif geometry_type.endswith("LineString"):
            for line in pieces:
                yield figure_through(self.points(line), Kind.LINE)
        elif geometry_type.endswith("Polygon"):
            for rings in pieces:
                outer, *holes = [enclosed_area(self.points(ring)) for ring in rings]
                yield Figure(outer.difference(shapely.union_all(holes)), Kind.AREA)
        else:
            raise ValueError(f"'{geometry_type}' is no geometry")


def viewer_remark(document: JsonObject) -> str:
    """Return a remark if the file was drawn in melapath's viewer, and an empty text if it was not."""
    metadata = document.get("metadata")
    if not isinstance(metadata, dict) or DRAWN_ON_KEY not in metadata:
        return ""
    date = str(metadata[DRAWN_ON_KEY])[:DATE_LENGTH]
    return f"a person drew the tumour in the viewer on {date}"


def class_names(properties: JsonObject) -> tuple[str, ...]:
    """Return the name of a feature's class, or nothing if it has no class."""
    classification = properties.get("classification") or {}
    if isinstance(classification, str):
        return distinct_names(classification)
    # "Tumor: Positive" is QuPath's spelling of a class derived from "Tumor".
    return distinct_names(classification.get("name") or ": ".join(classification.get("names", [])))
