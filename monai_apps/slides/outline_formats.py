"""Parsers for ImageScope XML, ASAP XML and QuPath GeoJSON. Rulers, points and lines are passed over."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import numpy as np
import shapely
from defusedxml import DefusedXmlException, ElementTree

from monai_apps.errors import SlideError

MAX_FILE_MB = 100
MAX_VERTICES = 1_000_000
MAX_COORDINATE = 1e8
MAX_NESTING = 32
EXPORT_AGAIN = "export it again from ImageScope, ASAP or QuPath"
# Cells and tiles are often classed "Tumor" too, but nobody drew them as the tumour's border.
QUPATH_NOT_DRAWN = re.compile(r"(path)?(cell|detection|tile|tmacore|root)(object)?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Outline:
    shape: shapely.Geometry
    layer: str
    """What the user can call the layer even if it has no name."""
    names: tuple[str, ...]
    """Its own names and its layer's."""
    negative: bool = False


def read_outlines(path: Path, qupath_origin: tuple[int, int] = (0, 0)) -> list[Outline]:
    """The areas of a file in its order, in level-0 pixels. QuPath's coordinates start at `qupath_origin`."""
    try:
        if path.stat().st_size > MAX_FILE_MB * 1e6:
            raise SlideError(f"{path.name} is over {MAX_FILE_MB} MB; export the annotations without detections")
        if path.suffix.lower() in (".json", ".geojson"):
            outlines = list(GeoJson(qupath_origin).outlines(json.loads(path.read_bytes())))
        else:
            root = ElementTree.fromstring(path.read_bytes())
            if root.tag not in XML_FORMATS:
                raise ValueError(f"its root element is <{root.tag}>")
            outlines = list(XML_FORMATS[root.tag]().outlines(root))
    except DefusedXmlException as error:
        raise SlideError(f"{path.name} declares XML entities, which are not expanded; {EXPORT_AGAIN}") from error
    except (ParseError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"no {error}" if isinstance(error, KeyError) else error
        raise SlideError(f"{path.name} cannot be read as outlines ({cause}); {EXPORT_AGAIN}") from error
    except OSError as error:
        raise SlideError(f"{path}: {error.strerror}; check the path, which is relative to the manifest") from error
    return [outline for outline in outlines if outline.shape.area > 0]


def named(*candidates: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for name in candidates if isinstance(name, str) and name.strip()))


class Format:
    vertices = 0

    def points(self, pairs: Sequence[Sequence[Any]]) -> np.ndarray:
        self.vertices += len(pairs)
        if self.vertices > MAX_VERTICES:
            raise ValueError(f"over {MAX_VERTICES:,} vertices: simplify the outlines")
        # ASAP and ImageScope write numbers with the decimal sign of the computer that they run on.
        points = np.array([[float(str(value).replace(",", ".")) for value in pair[:2]] for pair in pairs])
        if not (np.abs(points) < MAX_COORDINATE).all():
            raise ValueError("a coordinate is not a position on a slide")
        return points

    @staticmethod
    def area(points: np.ndarray) -> shapely.Geometry:
        """What a ring encloses. Both lobes of a figure of eight count, as does what a hand went round twice."""
        if len(points) < 3:
            return shapely.Polygon()
        return shapely.make_valid(shapely.Polygon(points), method="structure", keep_collapsed=False)


class ImageScope(Format):
    FREEHAND, RECTANGLE, ELLIPSE = "0", "1", "2"

    def outlines(self, root: Element) -> Iterator[Outline]:
        for number, layer in enumerate(root.findall("Annotation"), 1):
            layer_names = named(layer.get("Name"), *self.attributes(layer))
            for region in layer.findall("Regions/Region"):
                kind = region.get("Type", self.FREEHAND)
                if kind not in (self.FREEHAND, self.RECTANGLE, self.ELLIPSE):
                    continue
                points = self.points([(vertex.attrib["X"], vertex.attrib["Y"]) for vertex in region.iter("Vertex")])
                yield Outline(
                    shape=self.shape(kind, points),
                    layer=f"layer {layer.get('Id', number)}",
                    names=named(*layer_names, region.get("Text"), *self.attributes(region)),
                    negative=region.get("NegativeROA") == "1",
                )

    @staticmethod
    def attributes(element: Element) -> list[str | None]:
        """People put a name in an attribute's value or, less often, over its default title."""
        found = element.findall("Attributes/Attribute")
        return [
            one.get("Value") or one.get("Name") for one in found if one.get("Value") or one.get("Name") != "Description"
        ]

    def shape(self, kind: str, points: np.ndarray) -> shapely.Geometry:
        if kind == self.ELLIPSE and len(points) in (2, 4):
            low, high = points.min(axis=0), points.max(axis=0)
            angles = np.linspace(0, 2 * np.pi, 360, endpoint=False)
            points = (low + high) / 2 + (high - low) / 2 * np.column_stack([np.cos(angles), np.sin(angles)])
        elif kind == self.RECTANGLE and len(points) == 2:
            (left, top), (right, bottom) = points
            points = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
        return self.area(points)


class Asap(Format):
    DEFAULT_NAME = re.compile(r"Annotation \d+|_\d+")

    def outlines(self, root: Element) -> Iterator[Outline]:
        parents = {group.get("Name", ""): group.get("PartOfGroup", "None") for group in root.iter("Group")}
        for annotation in root.iter("Annotation"):
            if annotation.get("Type", "").lower() not in ("polygon", "spline", "rectangle"):
                continue
            groups: list[str] = []
            group = annotation.get("PartOfGroup", "None")
            while group != "None" and group not in groups and len(groups) < MAX_NESTING:
                groups.append(group)
                group = parents.get(group, "None")
            corners = sorted(annotation.iter("Coordinate"), key=lambda corner: int(corner.get("Order", 0)))
            name = annotation.get("Name", "")
            yield Outline(
                shape=self.area(self.points([(corner.attrib["X"], corner.attrib["Y"]) for corner in corners])),
                layer=groups[0] if groups else "ungrouped",
                names=named(*groups, None if self.DEFAULT_NAME.fullmatch(name) else name),
            )


class GeoJson(Format):
    def __init__(self, origin: tuple[int, int]) -> None:
        self.origin = origin

    def outlines(self, document: Any) -> Iterator[Outline]:
        for feature in document if isinstance(document, list) else document.get("features", [document]):
            properties = feature.get("properties") or {}
            kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
            geometry = feature["geometry"] if feature["type"] == "Feature" else feature
            if geometry is None or QUPATH_NOT_DRAWN.fullmatch(str(kind)):
                continue
            classification = properties.get("classification") or {}
            if isinstance(classification, str):
                classification = {"name": classification}
            # "Tumor: Positive" is QuPath's spelling of a class derived from "Tumor".
            classes = named(classification.get("name") or ": ".join(classification.get("names", [])))
            yield Outline(
                shape=shapely.union_all(list(self.areas(geometry, 0))),
                layer=classes[0] if classes else "unclassified",
                names=named(*classes, properties.get("name")),
            )

    def areas(self, geometry: dict[str, Any], depth: int) -> Iterator[shapely.Geometry]:
        if depth > MAX_NESTING:
            raise ValueError(f"geometries are nested more than {MAX_NESTING} deep")
        if geometry["type"] == "GeometryCollection":
            for part in geometry["geometries"]:
                yield from self.areas(part, depth + 1)
        elif geometry["type"] in ("Polygon", "MultiPolygon"):
            for rings in [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]:
                outer, *holes = (self.area(self.points(ring) + self.origin) for ring in rings)
                yield outer.difference(shapely.union_all(holes))


XML_FORMATS: dict[str, type[ImageScope | Asap]] = {"Annotations": ImageScope, "ASAP_Annotations": Asap}
