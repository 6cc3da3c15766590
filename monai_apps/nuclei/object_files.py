"""A slide's files of objects: a CSV table for each kind, and nuclei.geojson for QuPath and the viewer.

Helper processes turn each tile's objects into text, and `ObjectFiles` appends it.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np

from monai_apps.nuclei.segmenter import Segmenter
from monai_apps.nuclei.shapes import FEATURES, Shapes
from monai_apps.output.ownership import replacing

GEOJSON_FILE = "nuclei.geojson"
OBJECT_COLUMNS = ["region", "col", "row", "x", "y", *FEATURES]


@dataclass(frozen=True, kw_only=True)
class TilePlace:
    """Where a tile and its window lie on the slide."""

    cell: tuple[int, int]
    region: str
    window_corner: np.ndarray
    window_box: np.ndarray
    level0_per_pixel: float
    qupath_origin: tuple[int, int]
    """The level-0 position that QuPath counts as (0, 0)."""

    def to_level0(self, points: np.ndarray) -> np.ndarray:
        """Return the level-0 positions of points in the window."""
        return (points + self.window_corner) * self.level0_per_pixel


def csv_rows(
    place: TilePlace, shapes: Shapes, features: dict[str, np.ndarray], lymphocyte_like: np.ndarray | None
) -> str:
    """Return a line for each of a tile's objects."""
    col, row = place.cell
    centres = place.to_level0(shapes.centres).round(1)
    table = np.column_stack([centres, *features.values()]).round(4)
    lines = []
    for index, values in enumerate(table.tolist()):
        fields = [place.region, col, row, *values]
        if lymphocyte_like is not None:
            fields.append(int(lymphocyte_like[index]))
        lines.append(",".join(map(str, fields)) + "\n")
    return "".join(lines)


def geojson_features(place: TilePlace, shapes: Shapes, lymphocyte_like: np.ndarray | None) -> str:
    """Return a QuPath detection for each of a tile's nuclei. Each is one line, which the viewer's search relies on."""
    lines = []
    for index, ring in enumerate(shapes.outlines()):
        points = (place.to_level0(ring) - place.qupath_origin).round(1)
        name = "Lymphocyte-like" if lymphocyte_like is not None and lymphocyte_like[index] else "Nucleus"
        feature = {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [points.tolist()]},
            "properties": {"objectType": "detection", "classification": {"name": f"{name}: {place.region}"}},
        }
        lines.append(json.dumps(feature))
    return ",\n".join(lines)


@dataclass
class ObjectFiles:
    """The open files of one slide."""

    tables: dict[str, TextIO]
    geojson: TextIO
    has_features: bool = False

    def append(self, kind: str, rows: str, features: str) -> None:
        """Write what `csv_rows` and `geojson_features` gave for one tile."""
        self.tables[kind].write(rows)
        if features:
            self.geojson.write(",\n" if self.has_features else "\n")
            self.geojson.write(features)
            self.has_features = True


@contextmanager
def open_object_files(folder: Path, segmenter: Segmenter) -> Iterator[ObjectFiles]:
    """Start a slide's files. They get their names only when the block ends without an error."""
    columns = [*OBJECT_COLUMNS, "lymphocyte_like"] if segmenter.marks_lymphocytes else OBJECT_COLUMNS
    metadata = json.dumps({"segmenter": segmenter.name})
    with ExitStack() as stack:

        def start_file(name: str, first_text: str) -> TextIO:
            partial = stack.enter_context(replacing(folder / name))
            file = stack.enter_context(partial.open("w", encoding="utf-8"))
            file.write(first_text)
            return file

        tables = {kind: start_file(f"{kind}.csv", ",".join(columns) + "\n") for kind in segmenter.kinds}
        geojson = start_file(GEOJSON_FILE, f'{{"type": "FeatureCollection", "metadata": {metadata}, "features": [')
        yield ObjectFiles(tables, geojson)
        geojson.write("]}\n")
