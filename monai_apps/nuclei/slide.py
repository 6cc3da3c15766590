"""A slide's nuclei, tile by tile in helper processes. Only sums are kept, so memory does not grow with the slide."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from monai_apps.base.parallel import map_ahead
from monai_apps.nuclei.objects import PAPER, Finder, Objects, Segmenter, Window
from monai_apps.nuclei.segment import MPP
from monai_apps.nuclei.shapes import FEATURES, Shapes
from monai_apps.output.ownership import replacing
from monai_apps.slides.formats.decoders import CorruptPixels
from monai_apps.slides.isolation import isolated
from monai_apps.slides.slide import Slide
from monai_apps.tiling.grid import Tiling, at, boxes_of
from monai_apps.tiling.reader import TileReader

TILING = Tiling(299 * MPP, 299)
SAMPLED_TILES = 48
PER_TILE = {"objects_per_tile": "objects", "object_area_per_tile_um2": "area_um2"}
ALL_FEATURES = [*FEATURES, *PER_TILE]
LYMPHOCYTE_SHARE = "lymphocyte_like_share"
OBJECT_COLUMNS = ["region", "col", "row", "x", "y", *FEATURES]
Sums = dict[str, dict[str, dict[str, float]]]
"""By kind of object, then by region: the counts of `tile_sums`, and each feature's sum."""


@dataclass(frozen=True)
class Tile:
    cell: tuple[int, int]
    region: str
    corner: np.ndarray
    box: np.ndarray
    """These two are its window's."""


def tile_sums(objects: Objects, features: dict[str, np.ndarray], box: np.ndarray) -> dict[str, float]:
    """`objects` and the features' sums leave out the lymphocyte-like nuclei."""
    like, (left, top, right, bottom) = objects.lymphocyte_like(features), box
    others = features if like is None else {name: values[~like] for name, values in features.items()}
    counts = {"tiles": 1, "objects": len(others["area_um2"])}
    counts |= {} if like is None else {"lymphocytes": int(like.sum()), "brown": objects.brown}
    pigment = {"pigment_um2": np.count_nonzero(objects.pigment[top:bottom, left:right]) * MPP**2}
    return counts | pigment | {name: float(values.sum()) for name, values in others.items()}


def count_of(sums: dict[str, float]) -> int:
    return int(sums["objects"] + sums.get("lymphocytes", 0))


def means(sums: dict[str, float]) -> dict[str, float]:
    """The paper's 18 features, the pigment, and the share of lymphocyte-like nuclei."""
    per_object = {name: sums[name] / sums["objects"] if sums["objects"] else np.nan for name in FEATURES}
    per_tile = PER_TILE | {"pigment_per_tile_um2": "pigment_um2"}
    share = {LYMPHOCYTE_SHARE: sums.get("lymphocytes", np.nan) / (count_of(sums) or np.nan)}
    return per_object | {name: sums[total] / sums["tiles"] for name, total in per_tile.items()} | share


def measure_tile(
    tile: Tile, finder: Finder, scale: float, qupath_origin: tuple[int, int]
) -> dict[str, tuple[dict, str, str]]:
    """For each kind of object: its sums, its rows of CSV, and its features for GeoJSON."""
    objects, results = finder(), {}
    for kind, labels in objects.labels.items():
        shapes = Shapes(labels)
        like = objects.lymphocyte_like(features := shapes.features(MPP))
        table = np.column_stack([((shapes.centres + tile.corner) * scale).round(1), *features.values()]).round(4)
        start = f"{tile.region},{tile.cell[0]},{tile.cell[1]},"
        ends = ["\n"] * len(table) if like is None else [f",{int(own)}\n" for own in like]
        rows = "".join(start + ",".join(map(str, row)) + end for row, end in zip(table.tolist(), ends, strict=True))
        outlines = []
        for number, ring in enumerate(shapes.outlines() if kind == "nuclei" else []):
            coordinates = [((ring + tile.corner) * scale - qupath_origin).round(1).tolist()]
            name = "Lymphocyte-like" if like is not None and like[number] else "Nucleus"
            properties = {"objectType": "detection", "classification": {"name": f"{name}: {tile.region}"}}
            geometry = {"type": "Polygon", "coordinates": coordinates}
            outlines.append(json.dumps({"type": "Feature", "geometry": geometry, "properties": properties}))
        results[kind] = tile_sums(objects, features, tile.box), rows, ",\n".join(outlines)
    return results


def window_of(slide: Slide, box: np.ndarray, pixels: np.ndarray, margin: int) -> Window:
    """The tile's own `pixels` serve if it needs no margin, or if that does not decode."""
    with suppress(CorruptPixels):
        if margin:
            return Window.around(slide, box, margin)
    return Window.of(pixels, tuple(box[:2] * slide.mpp / MPP))


def region_of(cover: np.ndarray | None, cells: np.ndarray) -> list[str]:
    """A tile with some tumour is `border`: as `other`, its nuclei would pass the tumour's traits to normal tissue."""
    if cover is None:
        return ["tissue"] * len(cells)
    return np.select([at(cover, cells) > 0.5, at(cover, cells) > 0], ["tumor", "border"], "other").tolist()


def measure_slide(
    reader: TileReader, cells: np.ndarray, cover: np.ndarray | None, segmenter: Segmenter, folder: Path
) -> tuple[Sums, np.ndarray]:
    """Write a table for each kind of object, and nuclei.geojson. Also returns the cells that were measured."""
    measured, slide, kinds = [cells[:0]], reader.slide, segmenter.kinds

    def tiles() -> Iterator[tuple[np.ndarray, np.ndarray, str]]:
        for own, pixels in reader.tissue_tiles(cells):
            measured.append(own)
            yield from zip(own, pixels, region_of(cover, own), strict=True)

    def measure(found: tuple[np.ndarray, np.ndarray, str]) -> tuple[str, dict]:
        cell, pixels, region = found
        window = window_of(slide, reader.grid.boxes(cell[None])[0], pixels, segmenter.margin)
        tile = Tile(tuple(cell.tolist()), region, window.corner, window.box)
        return region, isolated(measure_tile, tile, segmenter.finder(window), MPP / slide.mpp, slide.bounds_origin)

    sums: dict[str, dict[str, Counter[str]]] = {kind: defaultdict(Counter) for kind in kinds}
    with segmenter.on_threads(), ExitStack() as stack:
        *tables, geojson = (
            stack.enter_context(stack.enter_context(replacing(folder / name)).open("w", encoding="utf-8"))
            for name in (*(f"{kind}.csv" for kind in kinds), "nuclei.geojson")
        )
        for table in tables:
            table.write(",".join(OBJECT_COLUMNS + ["lymphocyte_like"] * (segmenter.name != PAPER)) + "\n")
        about = json.dumps({"segmenter": segmenter.name})
        geojson.write(f'{{"type": "FeatureCollection", "metadata": {about}, "features": [')
        separator = "\n"
        for region, results in map_ahead(measure, tiles()):
            for table, (kind, (own, rows, outlines)) in zip(tables, results.items(), strict=True):
                sums[kind][region].update(own)
                table.write(rows)
                if outlines:
                    geojson.write(separator + outlines)
                    separator = ",\n"
        geojson.write("]}\n")
    return {kind: {region: dict(own) for region, own in sums[kind].items()} for kind in kinds}, np.vstack(measured)


def nuclear_sums(finder: Finder, box: np.ndarray) -> dict[str, float]:
    objects = finder()
    return tile_sums(objects, Shapes(objects.labels["nuclei"]).features(MPP), box)


def sampled_features(slide: Slide, tiles: pd.DataFrame, segmenter: Segmenter) -> dict[str, float]:
    """The features of the nuclei around the centres of an even sample of a model's tiles."""
    TileReader(slide, TILING)  # Refuses a scan that is too coarse.
    boxes = boxes_of(tiles)[np.linspace(0, len(tiles) - 1, min(SAMPLED_TILES, len(tiles))).astype(int)]
    side = TILING.tile_um / slide.mpp
    corners = ((boxes[:, :2] + boxes[:, 2:] - side) / 2).clip(0, np.subtract(slide.size, side).clip(min=0))

    def measure(corner: np.ndarray) -> dict[str, float]:
        window = Window.around(slide, np.r_[corner, corner + side], segmenter.margin)
        return isolated(nuclear_sums, segmenter.finder(window), window.box)

    with segmenter.on_threads():
        return means(pd.DataFrame(map_ahead(measure, corners)).sum().to_dict())
