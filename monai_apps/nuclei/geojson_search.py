"""Finding the nuclei in a part of a slide, in the nuclei.geojson that `melapath nuclei` wrote.

The file may hold millions. Each line is a nucleus, and those of one tile follow one another, so a run of lines covers
a small part of the slide. An index of these runs tells which few to parse. A nucleus' place is its first point.
"""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from monai_apps.base.digests import file_stamp

FIRST_POINT = re.compile(rb'"coordinates": \[\[\[([-\d.]+), ([-\d.]+)')
LINES_PER_CHUNK = 200
MARGIN_UM = 60
"""The width of the largest nucleus: one whose first point is this far outside a box may still reach into it."""


class ChunkIndex(NamedTuple):
    """A row for each run of lines."""

    spans: np.ndarray
    """The bytes at which the run starts and stops."""
    boxes: np.ndarray
    """The box round the first points of its nuclei."""


def nuclei_in(path: Path, box: np.ndarray, qupath_origin: tuple[int, int], mpp: float) -> list[list[float]]:
    """Return the outline of each nucleus in or near the box, as x, y, x, y and so on. Both are in level-0 pixels."""
    box_in_file = box - np.tile(qupath_origin, 2)
    with_margin = box_in_file + np.array([-1, -1, 1, 1]) * MARGIN_UM / mpp
    return [(ring + qupath_origin).ravel().tolist() for ring in rings_starting_in(path, with_margin)]


def rings_starting_in(path: Path, box: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the outlines whose first point lies in the box."""
    index = index_chunks(path, file_stamp(path))
    left, top, right, bottom = box
    overlaps = (index.boxes[:, :2] <= (right, bottom)).all(axis=1) & (index.boxes[:, 2:] >= (left, top)).all(axis=1)
    with path.open("rb") as file:
        for start, stop in index.spans[overlaps].tolist():
            file.seek(start)
            for line in file.read(stop - start).splitlines():
                point = FIRST_POINT.search(line)
                if point and left <= float(point[1]) <= right and top <= float(point[2]) <= bottom:
                    feature, _ = json.JSONDecoder().raw_decode(line.decode())  # A comma or a bracket follows it.
                    yield np.array(feature["geometry"]["coordinates"][0])


@lru_cache(maxsize=8)
def index_chunks(path: Path, version: object) -> ChunkIndex:
    """Read through the file, and return its index. `version` makes the cache miss once the file has changed."""
    spans = []
    boxes = []
    start = 0
    with path.open("rb") as file:
        while text := b"".join(islice(file, LINES_PER_CHUNK)):
            points = np.array(FIRST_POINT.findall(text), float)
            if len(points):
                spans.append([start, start + len(text)])
                boxes.append([*points.min(axis=0), *points.max(axis=0)])
            start += len(text)
    return ChunkIndex(spans=np.array(spans, int).reshape(-1, 2), boxes=np.array(boxes).reshape(-1, 4))
