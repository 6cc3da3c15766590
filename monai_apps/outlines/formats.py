"""Parsers for QuPath's GeoJSON and the XML of ImageScope, HALO and ASAP."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import shapely

MAX_VERTICES = 1_000_000
MAX_COORDINATE = 1e8
MAX_NESTING = 32
DRAWN_ON = "drawn in melapath view on"
UNGROUPED, UNCLASSIFIED = NO_LAYER = ("ungrouped", "unclassified")
# Cells and tiles are often classed "Tumor" too, but nobody drew them as the tumour's border.
QUPATH_NOT_DRAWN = re.compile(r"(path)?(cell|detection|tile|tmacore|root)(object)?", re.IGNORECASE)


class Kind(Enum):
    AREA = auto()
    LINE = auto()
    CORNERS = auto()
    """A line, or a polygon whose first corner is not repeated."""
    MARK = auto()
    """A ruler, an arrow or points."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Outline:
    shape: shapely.Geometry
    layer: str
    """What the user can call the layer even if it has no name."""
    classes: tuple[str, ...] = ()
    """The names of its layer, group or class; the nearest first."""
    labels: tuple[str, ...] = ()
    """Its own names."""
    kind: Kind = Kind.AREA
    negative: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return named(*self.classes, *self.labels)


@dataclass(frozen=True, kw_only=True)
class Drawing:
    program: str
    outlines: list[Outline]
    mpp: float | None = None
    detections: int = 0
    remark: str = ""

    @property
    def areas(self) -> list[Outline]:
        return [outline for outline in self.outlines if outline.kind is Kind.AREA]


def named(*candidates: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for name in candidates if isinstance(name, str) and name.strip()))


def number(text: object) -> float:
    """ASAP and ImageScope write the decimal sign of the computer that they run on."""
    return float(str(text).replace(",", "."))


def enclosed(points: np.ndarray) -> shapely.Geometry:
    """Both lobes of a figure of eight count, as does what a hand went round twice."""
    if len(points) < 3:
        return shapely.Polygon()
    return shapely.make_valid(shapely.Polygon(points), method="structure", keep_collapsed=False)


def shaped(points: np.ndarray, kind: Kind) -> dict[str, Any]:
    if kind is Kind.AREA:
        return {"shape": enclosed(points), "kind": kind}
    if len(points) < 2:
        return {"shape": shapely.MultiPoint(points.tolist()), "kind": Kind.MARK}
    return {"shape": shapely.LineString(points), "kind": kind}


class Format:
    program: str
    vertices = detections = 0
    mpp: float | None = None
    remark = ""

    def read(self, document: Any) -> Drawing:
        outlines = [outline for outline in self.outlines(document) if not outline.shape.is_empty]
        return Drawing(
            program=self.program, outlines=outlines, mpp=self.mpp, detections=self.detections, remark=self.remark
        )

    def outlines(self, document: Any) -> Iterator[Outline]:
        raise NotImplementedError

    def points(self, pairs: Sequence[Sequence[Any]]) -> np.ndarray:
        self.vertices += len(pairs)
        if self.vertices > MAX_VERTICES:
            raise ValueError(f"over {MAX_VERTICES:,} vertices: simplify the outlines")
        points = np.array([[number(pair[0]), number(pair[1])] for pair in pairs]).reshape(-1, 2)
        if not (np.abs(points) < MAX_COORDINATE).all():
            raise ValueError("a coordinate is not a position on a slide")
        return points


class ImageScope(Format):
    program, vertex = "ImageScope", "Vertex"
    freehand, rectangle, ellipse = "0", "1", "2"
    ANALYSIS = "3"

    def outlines(self, root: Element) -> Iterator[Outline]:
        stated = number(root.get("MicronsPerPixel") or 0)
        self.mpp = stated if 0 < stated < MAX_COORDINATE else None
        for place, layer in enumerate(root.findall("Annotation"), 1):
            analysed = layer.get("Type") == self.ANALYSIS
            classes = named(layer.get("Name"), *self.attributes(layer) * (not analysed))
            for region in layer.findall("Regions/Region"):
                if analysed and region.get("InputRegionId", "0") != "0":
                    continue  # An analysis copies the regions that it ran on.
                yield Outline(
                    **self.shape(region),
                    layer=f"layer {layer.get('Id', place)}",
                    classes=classes,
                    labels=named(region.get("Text"), *self.attributes(region) * (not analysed)),
                    negative=region.get("NegativeROA", "").lower() in ("1", "true"),
                )

    @staticmethod
    def attributes(element: Element) -> list[str]:
        """People put a name in an attribute's value or, less often, over its title. A figure is no name."""
        texts = [one.get("Value") or one.get("Name", "") for one in element.findall("Attributes/Attribute")]
        return [text for text in texts if text != "Description" and not re.fullmatch(r"[-+\d.,eE%\s]+", text)]

    def shape(self, region: Element) -> dict[str, Any]:
        points = self.points([(vertex.attrib["X"], vertex.attrib["Y"]) for vertex in region.iter(self.vertex)])
        kind = region.get("Type", self.freehand)
        if kind == self.freehand:
            return shaped(points, Kind.LINE if region.get("HasEndcaps") == "1" else Kind.CORNERS)
        if kind == self.ellipse and len(points) in (2, 4):
            low, high = points.min(axis=0), points.max(axis=0)
            angles = np.linspace(0, 2 * np.pi, 360, endpoint=False)
            points = (low + high) / 2 + (high - low) / 2 * np.column_stack([np.cos(angles), np.sin(angles)])
        elif kind == self.rectangle and len(points) == 2:
            (left, top), (right, bottom) = points
            points = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
        return shaped(points, Kind.AREA if kind in (self.rectangle, self.ellipse) else Kind.MARK)


class Halo(ImageScope):
    program, vertex = "HALO", "V"
    freehand, rectangle, ellipse = "Polygon", "Rectangle", "Ellipse"


class Asap(Format):
    program = "ASAP"
    DEFAULT_NAME = re.compile(r"Annotation \d+|_\d+")

    def outlines(self, root: Element) -> Iterator[Outline]:
        parents = {group.get("Name", ""): group.get("PartOfGroup", "None") for group in root.iter("Group")}
        for annotation in root.iter("Annotation"):
            groups: list[str] = []
            group = annotation.get("PartOfGroup", "None")
            while group != "None" and group not in groups and len(groups) < MAX_NESTING:
                groups.append(group)
                group = parents.get(group, "None")
            corners = sorted(annotation.iter("Coordinate"), key=lambda corner: int(corner.get("Order", 0)))
            points = self.points([(corner.attrib["X"], corner.attrib["Y"]) for corner in corners])
            is_area = annotation.get("Type", "").lower() in ("polygon", "spline", "rectangle")
            name = annotation.get("Name", "")
            yield Outline(
                **shaped(points, Kind.AREA if is_area else Kind.MARK),
                layer=groups[0] if groups else UNGROUPED,
                classes=named(*groups),
                labels=named(None if self.DEFAULT_NAME.fullmatch(name) else name),
            )


class GeoJson(Format):
    program = "QuPath"

    def outlines(self, document: Any) -> Iterator[Outline]:
        if isinstance(document, dict) and isinstance(notes := document.get("metadata"), dict) and DRAWN_ON in notes:
            self.remark = f"a person drew the tumour in the viewer on {str(notes[DRAWN_ON])[:10]}"
        for feature in document if isinstance(document, list) else document.get("features", [document]):
            properties = feature.get("properties") or {}
            kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
            geometry = feature["geometry"] if feature["type"] == "Feature" else feature
            if geometry is None or QUPATH_NOT_DRAWN.fullmatch(str(kind)):
                self.detections += geometry is not None and "tile" not in str(kind).lower()
                continue
            classification = properties.get("classification") or {}
            if isinstance(classification, str):
                classification = {"name": classification}
            # "Tumor: Positive" is QuPath's spelling of a class derived from "Tumor".
            classes = named(classification.get("name") or ": ".join(classification.get("names", [])))
            about: dict[str, Any] = {
                "layer": (*classes, UNCLASSIFIED)[0],
                "classes": classes,
                "labels": named(properties.get("name")),
            }
            parts = list(self.parts(geometry, 0))
            yield Outline(shape=shapely.union_all([p["shape"] for p in parts if p["kind"] is Kind.AREA]), **about)
            yield from (Outline(**part, **about) for part in parts if part["kind"] is not Kind.AREA)

    def parts(self, geometry: dict[str, Any], depth: int) -> Iterator[dict[str, Any]]:
        if depth > MAX_NESTING:
            raise ValueError(f"geometries are nested more than {MAX_NESTING} deep")
        if (kind := geometry["type"]) == "GeometryCollection":
            for part in geometry["geometries"]:
                yield from self.parts(part, depth + 1)
            return
        pieces = geometry["coordinates"] if kind.startswith("Multi") else [geometry["coordinates"]]
        if kind.endswith("Point"):
            yield {"shape": shapely.MultiPoint(self.points(pieces).tolist()), "kind": Kind.MARK}
        elif kind.endswith("LineString"):
            yield from (shaped(self.points(line), Kind.LINE) for line in pieces)
        elif kind.endswith("Polygon"):
            for rings in pieces:
                outer, *holes = (enclosed(self.points(ring)) for ring in rings)
                yield {"shape": outer.difference(shapely.union_all(holes)), "kind": Kind.AREA}
        else:
            raise ValueError(f"'{kind}' is no geometry")
