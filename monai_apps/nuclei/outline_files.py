"""Reading nuclei that a person or another program has outlined. A ring is an array of (x, y) in level-0 pixels."""

import gzip
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Any

import ijson
import numpy as np
import shapely
from scipy.spatial import KDTree
from skimage.draw import polygon

from monai_apps.base.errors import SlideError, one_line, remarks
from monai_apps.outlines.files import only_member, read_outlines
from monai_apps.outlines.formats import MAX_COORDINATE, Kind, enclosed_area
from monai_apps.slides.slide import Slide

MAX_NUCLEUS_WIDTH_UM = 60
DUPLICATE_UM = 1.5
"""Two outlines are of the same nucleus if no side of their boxes is this far apart."""
MAX_OBJECTS = 5_000_000
XML_SUFFIXES = {".xml", ".annotations"}
BOM_AND_WHITESPACE = b"\xef\xbb\xbf \t\r\n"
HOW_TO_EXPORT = "in QuPath, use File > Export objects as GeoJSON"
# A damaged file, or JSON that is not shaped as GeoJSON is, raises one of these.
UNREADABLE = (
    ijson.JSONError,
    zipfile.BadZipFile,
    zlib.error,
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
)

Rings = list[np.ndarray]
"""A polygon's outer ring, and then its holes. It is empty for an object that outlines no nucleus, such as a point."""


@dataclass(frozen=True)
class NucleusOutlines:
    """The contents of a file of outlined nuclei."""

    nuclei: list[np.ndarray]
    """The outer ring of each nucleus."""
    regions: list[shapely.Geometry]
    """The outlines that are too wide for a nucleus."""
    remark: str


def read_nucleus_outlines(path: Path, slide: Slide) -> NucleusOutlines:
    """Read a GeoJSON or XML file, and sort its outlines by their size into nuclei and regions."""
    nuclei: list[np.ndarray] = []
    regions: list[shapely.Geometry] = []
    other_count = 0
    for rings in read_polygons(path, slide):
        if not rings or len(rings[0]) < 3:
            other_count += 1
        elif np.ptp(rings[0], axis=0).max() * slide.mpp <= MAX_NUCLEUS_WIDTH_UM:
            nuclei.append(rings[0])
        else:
            holes = shapely.union_all([enclosed_area(ring) for ring in rings[1:]])
            regions.append(enclosed_area(rings[0]) - holes)
        if len(nuclei) + len(regions) + other_count > MAX_OBJECTS:
            raise SlideError(f"{path.name} holds over {MAX_OBJECTS:,} objects", "export those of the tumour alone")
    if not nuclei:
        cause = f"{path.name} outlines nothing of a nucleus' size, up to {MAX_NUCLEUS_WIDTH_UM} µm"
        raise SlideError(cause, HOW_TO_EXPORT)

    duplicates = find_duplicates(nuclei, slide.mpp)
    passed_over = []
    if other_count:
        passed_over.append(f"{other_count} objects in {path.name} outline no nucleus")
    if duplicates:
        passed_over.append(f"{len(duplicates)} objects in {path.name} repeat another, and are passed over")
    distinct = [ring for index, ring in enumerate(nuclei) if index not in duplicates]
    return NucleusOutlines(nuclei=distinct, regions=regions, remark=remarks(*passed_over))


def find_duplicates(nuclei: Sequence[np.ndarray], mpp: float) -> set[int]:
    """Return the indices of the rings whose box is nearly that of an earlier ring."""
    boxes_um = np.array([[*ring.min(axis=0), *ring.max(axis=0)] for ring in nuclei]) * mpp
    # Only the nearest few are sought, since a search for all pairs would choke on a heap of copies.
    distances, neighbours = KDTree(boxes_um).query(boxes_um, k=4, p=np.inf, distance_upper_bound=DUPLICATE_UM)
    is_earlier = neighbours < np.arange(len(boxes_um))[:, None]
    is_duplicate = (np.isfinite(distances) & is_earlier).any(axis=1)
    return set(np.flatnonzero(is_duplicate).tolist())


def rasterise(rings: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return a label image of rings that are in its own pixels. Where two overlap, the smaller lies on top."""
    labels = np.zeros(shape[:2], np.int32)
    largest_first = sorted(rings, key=lambda ring: -np.ptp(ring, axis=0).prod())
    for number, ring in enumerate(largest_first, 1):
        labels[polygon(ring[:, 1] - 0.5, ring[:, 0] - 0.5, labels.shape)] = number
    return labels


def read_polygons(path: Path, slide: Slide) -> Iterator[Rings]:
    """Yield each object of a file, in either format."""
    if any(suffix.lower() in XML_SUFFIXES for suffix in path.suffixes[-2:]):
        yield from read_xml_polygons(path, slide)
        return
    qupath_origin = np.array(slide.bounds_origin, np.float32)
    try:
        for feature in stream_features(path):
            for rings in nucleus_polygons(feature):
                yield [ring + qupath_origin for ring in rings]
    except FileNotFoundError as error:
        raise SlideError("no such file", "check the path, which is relative to the manifest", path) from error
    except UNREADABLE as error:
        raise SlideError(f"{path.name} cannot be read as nuclei ({one_line(error, 80)})", HOW_TO_EXPORT) from error


def read_xml_polygons(path: Path, slide: Slide) -> Iterator[Rings]:
    for outline in read_outlines(path, slide, join=False).outlines:
        longest_part = max(shapely.get_parts(outline.shape), key=lambda part: part.length)
        if outline.kind is Kind.MARK or outline.negative:
            yield []
        else:
            yield [shapely.get_coordinates(longest_part)]


def nucleus_polygons(feature: dict[str, Any]) -> list[Rings]:
    """Return the polygons of one GeoJSON feature. Of a cell, only the nucleus counts."""
    properties = feature.get("properties") or {}
    object_type = str(properties.get("objectType") or properties.get("object_type") or feature.get("id")).lower()
    geometry = feature.get("nucleusGeometry")
    if not geometry and "cell" not in object_type:
        geometry = feature.get("geometry", feature)
    if "tile" in object_type or not geometry or not geometry.get("type", "").endswith("Polygon"):
        return [[]]

    parts = [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
    polygons = []
    for part in parts:
        rings = [np.array(ring, np.float32)[:, :2] for ring in part]
        if not all((np.abs(ring) < MAX_COORDINATE).all() for ring in rings):
            raise ValueError("a coordinate is not a position on a slide")
        polygons.append(rings)
    return polygons


def stream_features(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a GeoJSON file's features one at a time, since a slide's detections take gigabytes."""
    with open_unpacked(path) as file:
        head = file.read(1024)
        json_start = head.lstrip(BOM_AND_WHITESPACE)
        file.seek(len(head) - len(json_start))
        prefix = "item" if json_start.startswith(b"[") else "features.item"
        yield from ijson.items(NanAsNull(file), prefix, use_float=True)


@contextmanager
def open_unpacked(path: Path) -> Iterator[IO[bytes] | BufferedIOBase]:
    """Open a plain file, a gzip file, or the one file in a zip archive."""
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive, archive.open(only_member(archive, path)) as member:
            yield member
    elif suffix == ".gz":
        with gzip.open(path, "rb") as unpacked:
            yield unpacked
    else:
        with path.open("rb") as file:
            yield file


@dataclass
class NanAsNull:
    """A file that reads `NaN` as `null`. Older versions of QuPath wrote a bare NaN, which is not JSON."""

    file: IO[bytes] | BufferedIOBase

    def read(self, size: int) -> bytes:
        text = self.file.read(size)
        while text.endswith((b"N", b"Na")):  # The read may have ended within a NaN.
            next_byte = self.file.read(1)
            if not next_byte:
                break
            text += next_byte
        return text.replace(b"NaN", b"null")
