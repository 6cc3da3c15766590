"""The nuclei in a part of a slide, from the file that `melapath nuclei` wrote. It may hold millions."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from monai_apps.base.digests import stamp

FIRST_POINT = re.compile(rb'"coordinates": \[\[\[([-\d.]+), ([-\d.]+)')
# A line is a nucleus, and those of one tile follow one another.
LINES = 200
LONGEST_UM = 60


@lru_cache(maxsize=8)
def chunks_of(path: Path, version: object) -> np.ndarray:
    """For each run of lines: where it starts and ends in the file, and the box round one point of each nucleus."""
    chunks, start = [], 0
    with path.open("rb") as file:
        while text := b"".join(islice(file, LINES)):
            if len(points := np.array(FIRST_POINT.findall(text), float)):
                chunks.append([start, start + len(text), *points.min(0), *points.max(0)])
            start += len(text)
    return np.array(chunks).reshape(-1, 6)


def rings_near(path: Path, box: np.ndarray) -> Iterator[np.ndarray]:
    chunks = chunks_of(path, stamp(path))
    near = (chunks[:, 2:4] <= box[2:]).all(1) & (chunks[:, 4:] >= box[:2]).all(1)
    with path.open("rb") as file:
        for start, stop in chunks[near, :2].astype(int).tolist():
            file.seek(start)
            for line in file.read(stop - start).splitlines():
                if (
                    (point := FIRST_POINT.search(line))
                    and box[0] <= float(point[1]) <= box[2]
                    and box[1] <= float(point[2]) <= box[3]
                ):
                    yield np.array(json.JSONDecoder().raw_decode(line.decode())[0]["geometry"]["coordinates"][0])


def nuclei_in(path: Path, box: np.ndarray, qupath_origin: tuple[int, int], mpp: float) -> list[list[float]]:
    """Each outline as x, y, x, y and so on, in level-0 pixels."""
    wider = box - qupath_origin * 2 + np.array([-1, -1, 1, 1]) * LONGEST_UM / mpp
    return [(ring + qupath_origin).ravel().tolist() for ring in rings_near(path, wider)]
