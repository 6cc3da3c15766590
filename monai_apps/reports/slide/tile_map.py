"""What lies behind one model's answer on the slide, and how a page's map is given it."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import shapely

from monai_apps.base.errors import SlideError
from monai_apps.reports.picture import data_uri
from monai_apps.reports.slide.heatmap import legend_of
from monai_apps.results.prediction import Prediction, Row, shown_in
from monai_apps.results.tables import SlideFolder
from monai_apps.slides.slide import Slide
from monai_apps.tasks.task import task_of
from monai_apps.tiling.grid import boxes_of
from monai_apps.tiling.quality import BLURRED, INK, UNREADABLE
from monai_apps.tiling.selection import TISSUE

TELLING_TILES = 4
# The scan's own pixels, for tiles of up to 256 µm from any scanner.
MAX_TELLING_PX = 1280
WHY_LEFT_OUT = {INK: "pen", BLURRED: "out of focus", UNREADABLE: "damaged in the file"}


@dataclass(frozen=True)
class TileMap:
    tiles: pd.DataFrame
    left_out: pd.DataFrame | None = None
    tumor: shapely.Geometry | None = None

    @classmethod
    def of(cls, prediction: Prediction) -> "TileMap":
        return cls(prediction.tiles, prediction.left_out, prediction.region)

    @classmethod
    def read(cls, files: SlideFolder, qupath_origin: tuple[int, int]) -> "TileMap":
        tiles, left_out = (pd.read_csv(file) if file.is_file() else None for file in (files.tiles, files.left_out))
        tumor = None
        if files.tumor.is_file():
            drawn = shapely.geometry.shape(json.loads(files.tumor.read_bytes())["features"][0]["geometry"])
            tumor = shapely.transform(drawn, lambda points: points + qupath_origin)
        return cls(pd.DataFrame() if tiles is None else tiles, left_out, tumor)


def tumor_in(rows: list[Row], evidence: dict[str, TileMap]) -> tuple[shapely.Geometry, str]:
    """What the biomarkers were scored in, else what TumorNet found; and where it came from."""
    for row in sorted(rows, key=lambda row: task_of(row).outlined):
        own, finds = evidence[row["model"]], task_of(row).outlined
        source = "outlined" if row["tumor_from"] == "outlines" else "found by TumorNet"
        if own.tumor is not None:
            return own.tumor, source
        if len(own.tiles) and row["tumor_from"] != TISSUE:
            tiles = own.tiles[own.tiles.probability >= row["threshold"]] if finds else own.tiles
            return shapely.union_all(shapely.box(*boxes_of(tiles).T)), source
    return shapely.Polygon(), ""


def rings_of(shape: shapely.Geometry) -> list[list[list[float]]]:
    """As Leaflet takes them: y before x."""
    rings = shapely.get_rings(shapely.get_parts(shape.simplify(0.5)))
    return [shapely.get_coordinates(ring)[:, ::-1].round(1).tolist() for ring in rings]


def packed(tiles: pd.DataFrame) -> dict[str, Any]:
    """Each distinct span once, and for each tile the numbers of its two."""
    (xs, cols), (ys, rows) = (
        np.unique(tiles[span].to_numpy(int), axis=0, return_inverse=True) for span in (["x", "width"], ["y", "height"])
    )
    return {"xs": xs.tolist(), "ys": ys.tolist(), "cols": cols.tolist(), "rows": rows.tolist()}


def map_of(row: Row, evidence: TileMap) -> dict[str, Any]:
    """One model's tiles and their layers, with the class that is shown first. Values are in hundredths."""
    task, shown, tiles, left_out = task_of(row), shown_in(row), evidence.tiles, evidence.left_out
    findings = dict(enumerate(task.columns(), task.is_binary))
    columns = [(shown, findings.pop(shown)), *findings.items(), *[(shown, "attention")] * ("attention" in tiles)]
    refused = row["status"] != "ok"
    layers = [
        {
            "id": f"{row['model']}/{column}",
            "name": f"{task.title}{' (no call)' * refused}: {legend_of(task.classes[number], column)}",
            "values": (100 * tiles[column]).round().astype(int).tolist(),
            "top": round(100 * tiles[column].quantile(0.99)) if column == "attention" else 100,
            "attention": column == "attention",
        }
        for number, column in (columns if len(tiles) else [])
    ]
    about = {"title": task.title, "refused": refused, "layers": layers, "tiles": packed(tiles) if layers else None}
    if left_out is None or left_out.empty:
        return about | {"leftOut": None}
    return about | {"leftOut": packed(left_out) | {"why": left_out.reason.map(WHY_LEFT_OUT).tolist()}}


def telling_groups(row: Row, tiles: pd.DataFrame) -> list[tuple[str, pd.Index]]:
    """Headings, and the tiles under each. A tile stands only on the side that its score is on."""
    task, shown = task_of(row), shown_in(row)
    finding, other = task.phrase(shown), task.phrase(0) if task.is_binary else "another class"
    side = tiles.probability - (row["threshold"] if task.outlined else 0.5)
    lean, plain = ((side * weight).sort_values(kind="stable") for weight in (tiles.get("attention", 1), 1))
    high, low = lean.index[lean >= 0][::-1], lean.index[lean < 0]
    groups = [(f"Most like {finding}", high), (f"Most like {other}", low)]
    if low.empty:
        rest = plain.index.difference(high[:TELLING_TILES], sort=False)
        groups[1] = (f"No tile leans to {other}. These score lowest", rest)
    elif high.empty:
        rest = plain.index[::-1].difference(low[:TELLING_TILES], sort=False)
        groups[0] = (f"No tile leans to {finding}. These score highest", rest)
    return [(name, own[:TELLING_TILES]) for name, own in groups]


def telling_tiles(row: Row, tiles: pd.DataFrame, slide: Slide) -> list[dict[str, Any]]:
    groups = []
    for name, chosen in telling_groups(row, tiles):
        shown = []
        for box, score in zip(boxes_of(tiles.loc[chosen]), tiles.probability[chosen], strict=True):
            size = np.minimum(box[2:] - box[:2], MAX_TELLING_PX).astype(int).tolist()
            with suppress(SlideError):
                image = data_uri(slide.read(box[None], tuple(size))[0], "jpeg")
                shown.append({"image": image, "score": score, "box": " ".join(f"{edge:.0f}" for edge in box)})
        groups += [{"name": name, "tiles": shown}] * bool(shown)
    return groups
