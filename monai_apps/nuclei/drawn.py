"""Nuclei that a person or another program has outlined."""

import gzip
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ijson
import numpy as np
import shapely
from scipy.spatial import KDTree
from skimage.draw import polygon

from monai_apps.base.errors import SlideError, remarks
from monai_apps.nuclei.objects import Finder, Segmenter, Window, screened
from monai_apps.nuclei.segment import MPP
from monai_apps.outlines.files import only_member, read_outlines
from monai_apps.outlines.formats import MAX_COORDINATE, Kind, enclosed
from monai_apps.slides.slide import Slide
from monai_apps.tiling.survey import Survey

IMPORTED = "imported"
WIDEST_UM = 60
SAME_UM = 1.5
MAX_NUCLEI = 5_000_000
MIN_SHARE_ON_TISSUE = 0.5
EXPORT = "in QuPath, use File > Export objects as GeoJSON"


@dataclass(frozen=True)
class Drawn:
    """In level-0 pixels. A nucleus is a ring of (x, y), and `regions` are the outlines that are too wide for one."""

    nuclei: list[np.ndarray]
    regions: list[shapely.Geometry]
    remark: str


@dataclass
class WithoutNaN:
    """Older versions of QuPath wrote a bare NaN, which is no JSON."""

    file: Any

    def read(self, size: int) -> bytes:
        text = self.file.read(size)
        while text.endswith((b"N", b"Na")) and (more := self.file.read(1)):
            text += more
        return bytes(text.replace(b"NaN", b"null"))


def features_in(path: Path) -> Iterator[Any]:
    """One at a time, since a slide's detections take gigabytes."""
    with ExitStack() as stack:
        file: Any
        if path.suffix.lower() == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(path))
            file = stack.enter_context(archive.open(only_member(archive, path)))
        else:
            file = stack.enter_context((gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb"))
        start = file.read(1024)
        file.seek(len(start) - len(start := start.lstrip(b"\xef\xbb\xbf \t\r\n")))
        yield from ijson.items(WithoutNaN(file), "item" if start.startswith(b"[") else "features.item", use_float=True)


def geojson_rings(path: Path) -> Iterator[list[np.ndarray]]:
    """Each outline and its holes. Empty for what outlines no nucleus, such as a point, or a cell with none."""
    for feature in features_in(path):
        properties = feature.get("properties") or {}
        kind = str(properties.get("objectType") or properties.get("object_type") or feature.get("id")).lower()
        geometry = feature.get("nucleusGeometry") or ({} if "cell" in kind else feature.get("geometry", feature))
        if "tile" in kind or not (geometry or {}).get("type", "").endswith("Polygon"):
            yield []
            continue
        parts = [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
        pieces = [[np.array(ring, np.float32)[:, :2] for ring in part] for part in parts]
        if not all((np.abs(ring) < MAX_COORDINATE).all() for piece in pieces for ring in piece):
            raise ValueError("a coordinate is not a position on a slide")
        yield from pieces


def rings_in(path: Path, slide: Slide) -> Iterator[list[np.ndarray]]:
    if {".xml", ".annotations"} & {suffix.lower() for suffix in path.suffixes[-2:]}:
        for outline in read_outlines(path, slide, join=False).outlines:
            shape = max(shapely.get_parts(outline.shape), key=lambda part: part.length)
            yield [] if outline.kind is Kind.MARK or outline.negative else [shapely.get_coordinates(shape)]
        return
    try:
        for rings in geojson_rings(path):
            yield [ring + np.array(slide.bounds_origin, np.float32) for ring in rings]
    except FileNotFoundError as error:
        raise SlideError(f"{path}: no such file; check the path, which is relative to the manifest") from error
    except (
        ijson.JSONError,
        zipfile.BadZipFile,
        zlib.error,
        OSError,
        EOFError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        cause = " ".join(str(error).split())[:80]
        raise SlideError(f"{path.name} cannot be read as nuclei ({cause}); {EXPORT}") from error


def read_drawn(path: Path, slide: Slide) -> Drawn:
    nuclei: list[np.ndarray] = []
    regions: list[shapely.Geometry] = []
    others = 0
    for rings in rings_in(path, slide):
        if not rings or len(rings[0]) < 3:
            others += 1
        elif np.ptp(rings[0], axis=0).max() * slide.mpp <= WIDEST_UM:
            nuclei.append(rings[0])
        else:
            regions.append(enclosed(rings[0]) - shapely.union_all([*map(enclosed, rings[1:])]))
        if len(nuclei) + len(regions) + others > MAX_NUCLEI:
            raise SlideError(f"{path.name} holds over {MAX_NUCLEI:,} objects; export those of the tumour alone")
    if not nuclei:
        raise SlideError(f"{path.name} outlines nothing of a nucleus' size, up to {WIDEST_UM} µm; {EXPORT}")
    # Alike in both corners of their boxes. A search for all pairs would choke on a heap of copies.
    boxes = np.array([[*ring.min(0), *ring.max(0)] for ring in nuclei]) * slide.mpp
    apart, nearest = KDTree(boxes).query(boxes, 4, p=np.inf, distance_upper_bound=SAME_UM)
    twins = set(np.flatnonzero((np.isfinite(apart) & (nearest < np.arange(len(boxes))[:, None])).any(1)).tolist())
    counts = {"outline no nucleus": others, "repeat another, and are passed over": len(twins)}
    remark = remarks(*(f"{count} objects in {path.name} {words}" for words, count in counts.items() if count))
    return Drawn([ring for number, ring in enumerate(nuclei) if number not in twins], regions, remark)


def rasterised(rings: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Where two overlap, the smaller lies on top."""
    labels = np.zeros(shape[:2], np.int32)
    for number, ring in enumerate(sorted(rings, key=lambda ring: -np.ptp(ring, axis=0).prod()), 1):
        labels[polygon(ring[:, 1] - 0.5, ring[:, 0] - 0.5, labels.shape)] = number
    return labels


class Detections(Segmenter):
    """One slide's, from the manifest's `nuclei` column."""

    name = identity = IMPORTED

    def __init__(self, path: Path, survey: Survey) -> None:
        drawn, overview = read_drawn(path, survey.slide), survey.overview
        self.rings, self.scale = drawn.nuclei, survey.slide.mpp / MPP
        self.centres = np.array([ring.mean(0) for ring in self.rings])
        self.index = shapely.STRtree(shapely.points(self.centres * self.scale))
        wide = f"{len(drawn.regions)} outlines in {path.name} are too wide for nuclei" * bool(drawn.regions)
        self.remark = remarks(drawn.remark, wide)
        cols, rows = (self.centres // (overview.step_x, overview.step_y)).astype(int).T
        on_slide = (cols >= 0) & (cols < overview.tissue.shape[1]) & (rows >= 0) & (rows < len(overview.tissue))
        if (share := overview.tissue[rows[on_slide], cols[on_slide]].sum() / len(cols)) < MIN_SHARE_ON_TISSUE:
            raise SlideError(
                f"only {share:.0%} of the nuclei in {path.name} lie on tissue; "
                "check that they were found on this scan, and are in its full-size pixels"
            )

    def covered(self, cells: np.ndarray, step: float) -> np.ndarray:
        """The cells that hold a detection. The program may have been run on part of the slide."""
        place = np.array([1, 2**32])
        return cells[np.isin(cells @ place, (self.centres // step).astype(int) @ place)]

    def finder(self, window: Window) -> Finder:
        near = self.index.query(shapely.box(*window.corner, *window.corner + window.pixels.shape[1::-1]))
        rings = [self.rings[number] * self.scale - window.corner for number in np.sort(near)]
        return partial(screened, window, partial(rasterised, rings, window.pixels.shape))
