"""Parsers for the XML of Aperio ImageScope, and of HALO, which has the same structure."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from monai_apps.outlines.formats import (
    MAX_COORDINATE,
    Figure,
    Kind,
    Outline,
    OutlineParser,
    distinct_names,
    figure_through,
    parse_decimal,
)

ANALYSIS_LAYER = "3"
"""The type of a layer that one of ImageScope's algorithms wrote."""
ELLIPSE_VERTICES = 360
MEASUREMENT = re.compile(r"[-+\d.,eE%\s]+")


class ImageScope(OutlineParser):
    """Reads ImageScope's XML, in which each <Annotation> is a layer of regions."""

    program = "ImageScope"
    vertex_tag = "Vertex"
    freehand_type = "0"
    rectangle_type = "1"
    ellipse_type = "2"

    def outlines(self, root: Element) -> Iterator[Outline]:
        stated_mpp = parse_decimal(root.get("MicronsPerPixel") or 0)
        self.mpp = stated_mpp if 0 < stated_mpp < MAX_COORDINATE else None
        for position, layer in enumerate(root.findall("Annotation"), 1):
            yield from self.outlines_in_layer(layer, position)

    def outlines_in_layer(self, layer: Element, position: int) -> Iterator[Outline]:
        # The attributes of an analysis are its results, and not names.
        is_analysis = layer.get("Type") == ANALYSIS_LAYER
        layer_attributes = [] if is_analysis else names_in_attributes(layer)
        classes = distinct_names(layer.get("Name"), *layer_attributes)
        for region in layer.findall("Regions/Region"):
            if is_analysis and region.get("InputRegionId", "0") != "0":
                continue  # An analysis copies the regions that it ran on.
            figure = self.figure(region)
            region_attributes = [] if is_analysis else names_in_attributes(region)
            yield Outline(
                shape=figure.shape,
                kind=figure.kind,
                layer=f"layer {layer.get('Id', position)}",
                classes=classes,
                labels=distinct_names(region.get("Text"), *region_attributes),
                negative=region.get("NegativeROA", "").lower() in ("1", "true"),
            )

    def figure(self, region: Element) -> Figure:
        """Return the geometry of a <Region>."""
        points = self.points([(vertex.attrib["X"], vertex.attrib["Y"]) for vertex in region.iter(self.vertex_tag)])
        region_type = region.get("Type", self.freehand_type)
        if region_type == self.freehand_type:
            kind = Kind.LINE if region.get("HasEndcaps") == "1" else Kind.CORNERS
            return figure_through(points, kind)
        if region_type == self.ellipse_type:
            if len(points) in (2, 4):
                points = ellipse_in_box(points)
            return figure_through(points, Kind.AREA)
        if region_type == self.rectangle_type:
            if len(points) == 2:
                (left, top), (right, bottom) = points
                points = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
            return figure_through(points, Kind.AREA)
        return figure_through(points, Kind.MARK)


class Halo(ImageScope):
    """Reads HALO's .annotations files."""

    program = "HALO"
    vertex_tag = "V"
    freehand_type = "Polygon"
    rectangle_type = "Rectangle"
    ellipse_type = "Ellipse"


def names_in_attributes(element: Element) -> list[str]:
    """Return the names among the attributes of a layer or a region.

    People put a name in an attribute's value or, less often, over its title. A measurement is no name, and nor is the
    default title.
    """
    attributes = element.findall("Attributes/Attribute")
    texts = [attribute.get("Value") or attribute.get("Name", "") for attribute in attributes]
    return [text for text in texts if text != "Description" and not MEASUREMENT.fullmatch(text)]


def ellipse_in_box(corners: np.ndarray) -> np.ndarray:
    """Return the vertices of the ellipse that fills the box with these corners."""
    low = corners.min(axis=0)
    high = corners.max(axis=0)
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTICES, endpoint=False)
    return (low + high) / 2 + (high - low) / 2 * np.column_stack([np.cos(angles), np.sin(angles)])
