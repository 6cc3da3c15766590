"""What every format of outlines is read into, and the base class of the parsers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import shapely

MAX_VERTICES = 1_000_000
MAX_COORDINATE = 1e8
MAX_NESTING = 32
"""How deeply a parser follows groups within groups."""
DRAWN_ON_KEY = "drawn in melapath view on"
"""The key in a GeoJSON file's metadata under which the viewer writes the date of a drawing."""
UNGROUPED = "ungrouped"
"""The layer of an ASAP outline that is in no group."""
UNCLASSIFIED = "unclassified"
"""The layer of a QuPath outline that has no class."""


class Kind(Enum):
    """What sort of figure an outline is."""

    AREA = auto()
    LINE = auto()
    CORNERS = auto()
    """Points that may be a line, or a polygon whose first corner is not repeated. `strokes` decides which."""
    MARK = auto()
    """A ruler, an arrow or points."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Outline:
    """One drawn figure, with the names that its file gives it. Two outlines are equal only if they are one object."""

    shape: shapely.Geometry
    layer: str
    """The layer's name for `--tumor-label`. One with no name of its own gets a stand-in, such as `UNGROUPED`."""
    classes: tuple[str, ...] = ()
    """The names that it shares with other outlines: those of its class, group or layer, from the innermost out."""
    labels: tuple[str, ...] = ()
    """The names of this outline alone, such as the text that stands beside it."""
    kind: Kind = Kind.AREA
    negative: bool = False
    """Whether it was drawn with the negative pen, which cuts holes."""

    @property
    def names(self) -> tuple[str, ...]:
        """All its `classes` and `labels`."""
        return distinct_names(*self.classes, *self.labels)


@dataclass(frozen=True, kw_only=True)
class Drawing:
    """All that one file of outlines holds."""

    program: str
    outlines: list[Outline]
    mpp: float | None = None
    """The scale that the file states for its coordinates."""
    detections: int = 0
    """How many objects were passed over because a program found them, and no person drew them."""
    remark: str = ""

    @property
    def areas(self) -> list[Outline]:
        return [outline for outline in self.outlines if outline.kind is Kind.AREA]


class Figure(NamedTuple):
    """The geometry of an outline, without its names."""

    shape: shapely.Geometry
    kind: Kind


class OutlineParser:
    """The base class of the parsers. An instance reads one file, and counts that file's vertices against the limit.

    A subclass names its `program` and yields `outlines`. On the way it may set `mpp`, `detections` and `remark`.
    """

    program: str

    def __init__(self) -> None:
        self.vertices = 0
        self.detections = 0
        self.mpp: float | None = None
        self.remark = ""

    def read(self, document: Any) -> Drawing:
        """Return the drawing in a parsed JSON document or XML tree."""
        outlines = [outline for outline in self.outlines(document) if not outline.shape.is_empty]
        return Drawing(
            program=self.program, outlines=outlines, mpp=self.mpp, detections=self.detections, remark=self.remark
        )

    def outlines(self, document: Any) -> Iterator[Outline]:
        """Yield every outline in the document."""
        raise NotImplementedError

    def points(self, pairs: Sequence[Sequence[object]]) -> np.ndarray:
        """Return an array with a row (x, y) for each pair. Raise `ValueError` if they are too many, or too far out."""
        self.vertices += len(pairs)
        if self.vertices > MAX_VERTICES:
            raise ValueError(f"over {MAX_VERTICES:,} vertices: simplify the outlines")
        points = np.array([[parse_decimal(pair[0]), parse_decimal(pair[1])] for pair in pairs]).reshape(-1, 2)
        if not (np.abs(points) < MAX_COORDINATE).all():
            raise ValueError("a coordinate is not a position on a slide")
        return points


def distinct_names(*candidates: object) -> tuple[str, ...]:
    """Return the candidates that are text and not blank, stripped, each once and in their order."""
    names = [name.strip() for name in candidates if isinstance(name, str)]
    return tuple(dict.fromkeys(name for name in names if name))


def parse_decimal(value: object) -> float:
    """Return a number that has a point or a comma. ASAP and ImageScope write the decimal sign of their computer."""
    return float(str(value).replace(",", "."))


def enclosed_area(points: np.ndarray) -> shapely.Geometry:
    """Return the area inside a ring of points.

    Both lobes of a figure of eight count, and so does an area that the ring encloses twice.
    """
    if len(points) < 3:
        return shapely.Polygon()
    return shapely.make_valid(shapely.Polygon(points), method="structure", keep_collapsed=False)


def figure_through(points: np.ndarray, kind: Kind) -> Figure:
    """Return the area or the line through the points. A line of fewer than two points is a mark."""
    if kind is Kind.AREA:
        return Figure(enclosed_area(points), kind)
    if len(points) < 2:
        return Figure(shapely.MultiPoint(points.tolist()), Kind.MARK)
    return Figure(shapely.LineString(points), kind)
