"""A slide's nuclei, tile by tile in helper processes. Only sums are kept, so memory does not grow with the slide."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from monai_apps.nuclei.segment import KINDS, MPP, Segmentation
from monai_apps.nuclei.shapes import FEATURES, Shapes
from monai_apps.ownership import replacing
from monai_apps.parallel import map_ahead
from monai_apps.slides.grid import Tiling, at, boxes_of
from monai_apps.slides.isolation import isolated
from monai_apps.slides.slide import Slide
from monai_apps.slides.tiles import TileReader

TILING = Tiling(299 * MPP, 299)
TILES_PER_CALL = 8
SAMPLED_TILES = 48
PER_TILE = {"objects_per_tile": "objects", "object_area_per_tile_um2": "area_um2"}
ALL_FEATURES = [*FEATURES, *PER_TILE]
OBJECT_COLUMNS = ["region", "col", "row", "x", "y", *FEATURES]
Sums = dict[str, dict[str, dict[str, float]]]
"""By kind of object, then by region: tiles, objects, pigment_um2, and each feature's sum."""


@dataclass(frozen=True)
class Tile:
    pixels: np.ndarray
    cell: tuple[int, int]
    box: np.ndarray
    region: str


def tile_sums(segmentation: Segmentation, features: dict[str, np.ndarray]) -> dict[str, float]:
    counts = {"tiles": 1, "objects": len(features["area_um2"])}
    pigment = {"pigment_um2": np.count_nonzero(segmentation.pigment) * MPP**2}
    return counts | pigment | {name: float(values.sum()) for name, values in features.items()}


def means(sums: dict[str, float]) -> dict[str, float]:
    """The paper's 18 features, and the pigment."""
    per_object = {name: sums[name] / sums["objects"] if sums["objects"] else np.nan for name in FEATURES}
    per_tile = PER_TILE | {"pigment_per_tile_um2": "pigment_um2"}
    return per_object | {name: sums[total] / sums["tiles"] for name, total in per_tile.items()}


def measure_tile(tile: Tile, otsu_factor: float, qupath_origin: tuple[int, int]) -> dict[str, tuple[dict, str, str]]:
    """For each kind of object: its sums, its rows of CSV, and its features for GeoJSON."""
    segmentation, scale = Segmentation(tile.pixels, otsu_factor), (tile.box[2] - tile.box[0]) / TILING.tile_px
    properties = {"objectType": "detection", "classification": {"name": f"Nucleus: {tile.region}"}}
    results = {}
    for kind in KINDS:
        shapes = Shapes(segmentation.objects(kind))
        features = shapes.features(MPP)
        table = np.column_stack([(shapes.centres * scale + tile.box[:2]).round(1), *features.values()]).round(4)
        start = f"{tile.region},{tile.cell[0]},{tile.cell[1]},"
        rows = "".join(start + ",".join(map(str, row)) + "\n" for row in table.tolist())
        outlines = []
        for ring in shapes.outlines() if kind == "nuclei" else []:
            coordinates = [(ring * scale + tile.box[:2] - qupath_origin).round(1).tolist()]
            geometry = {"type": "Polygon", "coordinates": coordinates}
            outlines.append(json.dumps({"type": "Feature", "geometry": geometry, "properties": properties}))
        results[kind] = tile_sums(segmentation, features), rows, ",\n".join(outlines)
    return results


def measure_tiles(tiles: list[Tile], otsu_factor: float, qupath_origin: tuple[int, int]) -> list[tuple[str, dict]]:
    return [(tile.region, measure_tile(tile, otsu_factor, qupath_origin)) for tile in tiles]


def region_of(cover: np.ndarray | None, cells: np.ndarray) -> list[str]:
    """A tile with some tumour is `border`: as `other`, its nuclei would pass the tumour's traits to normal tissue."""
    if cover is None:
        return ["tissue"] * len(cells)
    return np.select([at(cover, cells) > 0.5, at(cover, cells) > 0], ["tumor", "border"], "other").tolist()


def measure_slide(
    reader: TileReader, cells: np.ndarray, cover: np.ndarray | None, otsu_factor: float, folder: Path
) -> tuple[Sums, np.ndarray]:
    """Write nuclei.csv, cells.csv and nuclei.geojson. Also returns the cells that were measured."""
    measured = [cells[:0]]

    def groups() -> Iterator[list[Tile]]:
        for own, pixels in reader.tissue_tiles(cells):
            measured.append(own)
            parts = zip(pixels, map(tuple, own.tolist()), reader.grid.boxes(own), region_of(cover, own), strict=True)
            tiles = [Tile(*part) for part in parts]
            yield from (tiles[start : start + TILES_PER_CALL] for start in range(0, len(tiles), TILES_PER_CALL))

    def measure(tiles: list[Tile]) -> list[tuple[str, dict]]:
        return isolated(measure_tiles, tiles, otsu_factor, reader.slide.bounds_origin)

    sums: dict[str, dict[str, Counter[str]]] = {kind: defaultdict(Counter) for kind in KINDS}
    with ExitStack() as stack:
        *tables, geojson = (
            stack.enter_context(stack.enter_context(replacing(folder / name)).open("w", encoding="utf-8"))
            for name in (*(f"{kind}.csv" for kind in KINDS), "nuclei.geojson")
        )
        for table in tables:
            table.write(",".join(OBJECT_COLUMNS) + "\n")
        geojson.write('{"type": "FeatureCollection", "features": [')
        separator = "\n"
        for region, results in (one for group in map_ahead(measure, groups()) for one in group):
            for table, (kind, (own, rows, outlines)) in zip(tables, results.items(), strict=True):
                sums[kind][region].update(own)
                table.write(rows)
                if outlines:
                    geojson.write(separator + outlines)
                    separator = ",\n"
        geojson.write("]}\n")
    return {kind: {region: dict(own) for region, own in sums[kind].items()} for kind in KINDS}, np.vstack(measured)


def nuclear_sums(pixels: np.ndarray) -> dict[str, float]:
    segmentation = Segmentation(pixels)
    return tile_sums(segmentation, Shapes(segmentation.objects("nuclei")).features(MPP))


def sampled_features(slide: Slide, tiles: pd.DataFrame) -> dict[str, float]:
    """The features of the nuclei around the centres of an even sample of a model's tiles."""
    TileReader(slide, TILING)  # Refuses a scan that is too coarse.
    boxes = boxes_of(tiles)[np.linspace(0, len(tiles) - 1, min(SAMPLED_TILES, len(tiles))).astype(int)]
    side = TILING.tile_um / slide.mpp
    corners = ((boxes[:, :2] + boxes[:, 2:] - side) / 2).clip(0, np.subtract(slide.size, side).clip(min=0))

    def measure(corner: np.ndarray) -> dict[str, float]:
        return isolated(nuclear_sums, slide.read(np.r_[corner, corner + side][None], (TILING.tile_px,) * 2)[0])

    return means(pd.DataFrame(map_ahead(measure, corners)).sum().to_dict())
