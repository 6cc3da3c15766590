"""The folder that `melapath tiles` writes: which tiles training would see, slide by slide."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from monai_apps.base.errors import NoCall, SlideError, remarks
from monai_apps.base.progress import say, track
from monai_apps.cohort.manifest import SlideEntry, inputs_of
from monai_apps.output.files import write_csv
from monai_apps.output.ownership import claim, discard_matching, in_folders
from monai_apps.reports.picture import SlidePicture, save_png
from monai_apps.results.slide_table import SlideTable
from monai_apps.tasks.task import TUMORNET_COVER
from monai_apps.tiling.grid import Grid, Tiling, boxes_of
from monai_apps.tiling.quality import BLURRED
from monai_apps.tiling.reader import TileReader, list_tiles
from monai_apps.tiling.survey import Survey

TILE_COLUMNS = ["col", "row", "x", "y", "width", "height", "tumor_fraction", "blurred"]
SLIDE_COLUMNS = ["slide_id", "status", "reason", "mpp", "tiles", "tumor_tiles", "reader", "file_mpp", "tile_um"]
SLIDE_FILES = ("tiles.csv", "overview.png", "tiles/[0-9]*_[0-9]*.png")
TILE_EDGE, TUMOR_FILL, OUTLINE = (0, 60, 130, 160), (255, 215, 0, 90), (0, 160, 110, 255)
LEFT_OUT_EDGE = (230, 90, 0, 255)


def check_cohort(entries: Sequence[SlideEntry], tiling: Tiling, out: Path, save: bool) -> pd.DataFrame:
    """Returns the rows of the slides that were read."""
    slide_ids = [entry.slide_id for entry in entries]
    with claim(out, ["slides.csv", *in_folders(slide_ids, SLIDE_FILES)], inputs_of(entries)):
        listed = SlideTable(out / "slides.csv", SLIDE_COLUMNS)
        entries = listed.without_archived(entries)
        listed.withdraw(listed.rows.slide_id.isin([entry.slide_id for entry in entries]))
        rows = [
            check_slide(entry, tiling, out / entry.slide_id, save) for entry in track(entries, len(entries), "Tiling")
        ]
        table = pd.DataFrame(rows, columns=SLIDE_COLUMNS).assign(tile_um=tiling.tile_um)
        listed.write(table)
    return table


def check_slide(entry: SlideEntry, tiling: Tiling, folder: Path, save: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"slide_id": entry.slide_id, "status": "ok", "tiles": 0}
    tiles, survey, flawed = pd.DataFrame(columns=TILE_COLUMNS), None, np.empty((0, 4))
    discard_matching(folder, SLIDE_FILES)  # Tiles of another size must not mix with these.

    def save_tiles(cells: np.ndarray, pixels: np.ndarray) -> None:
        for (col, line), tile in zip(cells, pixels, strict=True):
            save_png(folder / "tiles" / f"{col}_{line}.png", Image.fromarray(tile))

    try:
        opened = entry.survey()
        row |= {"mpp": opened.slide.mpp, "file_mpp": opened.slide.file_mpp, "reader": opened.slide.decoder}
        Grid.over(opened.slide, tiling)  # Refuses a scan that is too coarse.
        reader = TileReader.of(survey := opened.with_overview(), tiling, keep_blurred=True)
        tiles = list_tiles(survey, reader, save_tiles if save else None)
        tiles["blurred"] = pd.MultiIndex.from_frame(tiles[["col", "row"]]).isin(reader.flawed[BLURRED])
        flawed = reader.grid.boxes(np.reshape([cell for own in reader.flawed.values() for cell in own], (-1, 2)))
        reason = remarks(reader.remark, survey.focus_problem(tiling), survey.remark)
        tumor_tiles = int((tiles.tumor_fraction >= TUMORNET_COVER).sum()) if entry.annotation else None
        row |= {"reason": reason, "tiles": len(tiles), "tumor_tiles": tumor_tiles}
    except (SlideError, NoCall) as error:
        row |= {"status": error.status, "reason": str(error)}
        say(f"{entry.slide_id}: {error.status}: {error}")
        discard_matching(folder, SLIDE_FILES)
    if survey:
        write_csv(folder / "tiles.csv", tiles)
        write_overview(folder / "overview.png", survey, tiles, flawed, row)
    return row


def write_overview(path: Path, survey: Survey, tiles: pd.DataFrame, flawed: np.ndarray, row: dict[str, Any]) -> None:
    picture = SlidePicture(survey)
    fills = [TUMOR_FILL if fraction >= TUMORNET_COVER else None for fraction in tiles.tumor_fraction]
    picture.boxes(boxes_of(tiles), fills, TILE_EDGE)
    summary = f"{len(tiles)} tissue tiles (blue)" if row["status"] == "ok" else f"{row['status']}: {row['reason']}"
    if row["status"] == "ok" and survey.tumor is not None:
        picture.outline(survey.tumor, OUTLINE)
        summary += f", of which {row['tumor_tiles']} (yellow) are at least half inside the outline (green)"
    if len(flawed):
        picture.boxes(flawed, [(*LEFT_OUT_EDGE[:3], 50)] * len(flawed), LEFT_OUT_EDGE)
        summary += f". No model scores the {len(flawed)} inked, blurred or unreadable tiles (orange)"
    passed_over = picture.passed_over(survey.outlined if row["status"] == "ok" else None)
    picture.save(path, [row["slide_id"], summary, passed_over])
