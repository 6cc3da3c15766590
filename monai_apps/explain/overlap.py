"""`melapath overlap`: are tile probabilities higher where the antibody stains?"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import shapely
from scipy.stats import false_discovery_control

from monai_apps.base.errors import NoCall, SlideError, UserError, remarks
from monai_apps.base.progress import say, track
from monai_apps.bundle.trained import bundle_parts
from monai_apps.cohort.manifest import SlideEntry, inputs_of
from monai_apps.explain.registration import open_named, register, require_on_slide
from monai_apps.outlines.regions import read_stained
from monai_apps.output.files import write_csv
from monai_apps.output.ownership import claim, discard, discard_matching, in_folders
from monai_apps.pipeline.model import SlideModel
from monai_apps.reports.plots import draw_boxes, new_figure, save_figure
from monai_apps.reports.slide.heatmap import write_heatmap
from monai_apps.results.slide_table import SlideTable
from monai_apps.slides.slide import Slide
from monai_apps.stats.rank_sum import rank_sum
from monai_apps.tiling.grid import boxes_of, cover_of_boxes

COLUMNS = [
    *("slide_id", "model", "status", "reason", "call", "tiles_inside", "tiles_outside", "mean_inside", "mean_outside"),
    *("median_inside", "median_outside", "effect", "p", "p_adjusted", "alignment", "note", "caution"),
]
SLIDE_FILES = ("checkerboard.png", "overlap_tiles.csv", "overlap.png")
BOX_PLOTS = ("boxplots.png", "boxplots_[0-9]*.png")
PANELS_ACROSS, PANELS_PER_FIGURE = 6, 36


def stained_area(entry: SlideEntry, he: Slide, label: str | None, checkerboard: Path) -> tuple[shapely.Geometry, str]:
    if entry.ihc_annotation is None:
        raise NoCall("no ihc_annotation")
    # A plain picture states no scale. If the row's is wrong for it, the alignment fails.
    drawn_on = open_named(entry.ihc_slide, None, entry.mpp or entry.fallback_mpp) if entry.ihc_slide else he
    stained = read_stained(entry.ihc_annotation, label, drawn_on)
    require_on_slide(stained.shape, drawn_on, entry.ihc_annotation)
    if entry.ihc_slide is None:
        return stained.shape, remarks("drawn on the H&E slide", stained.remark)
    registration = register(he, drawn_on)
    registration.save_checkerboard(checkerboard)
    return registration.carry(stained.shape), remarks(registration.describe(), stained.remark)


def sides_of(tiles: pd.DataFrame) -> dict[str, pd.Series]:
    inside = tiles.stained_fraction >= 0.5
    return {"outside": tiles.probability[~inside], "inside": tiles.probability[inside]}


def compare_slide(entry: SlideEntry, model: SlideModel, label: str | None, folder: Path) -> dict[str, Any]:
    row: dict[str, Any] = {"slide_id": entry.slide_id, "model": model.name, "status": "ok", "note": model.note}
    files = [folder / name for name in SLIDE_FILES]
    discard(files)
    try:
        survey = entry.survey()
        stained, row["alignment"] = stained_area(entry, survey.slide, label, files[0])
        tiles = (prediction := model.predict(entry, survey, model.score(survey))).tiles
        row |= {key: prediction.row()[key] for key in ("call", "reason", "caution")}
        cover = cover_of_boxes(stained, boxes_of(tiles))
        tiles = tiles.loc[:, :"probability"].assign(stained_fraction=cover)
        write_csv(files[1], tiles)
        write_heatmap(files[2], prediction, survey, outline=stained)
        sides = sides_of(tiles)
        for side, own in sides.items():
            row |= {f"tiles_{side}": len(own), f"mean_{side}": own.mean(), f"median_{side}": own.median()}
        if empty := [side for side, own in sides.items() if own.empty]:
            raise NoCall(f"no scored tile lies {' or '.join(empty)} the stained area, so there is nothing to compare")
        test = rank_sum(sides["inside"].to_numpy(), sides["outside"].to_numpy())
        return row | {"effect": test.effect, "p": test.p}
    except (SlideError, NoCall) as error:
        say(f"{entry.slide_id}: {error.status}: {error}")
        return row | {"status": error.status, "reason": str(error)}


def plot_sides(out: Path, table: pd.DataFrame, note: str) -> None:
    compared = table.dropna(subset="p").fillna({"call": ""}).to_dict("records")
    rows = [row for row in compared if (out / row["slide_id"] / SLIDE_FILES[1]).is_file()]
    for start in range(0, len(rows), PANELS_PER_FIGURE):
        own = rows[start : start + PANELS_PER_FIGURE]
        figure, grid = new_figure(-(-len(own) // PANELS_ACROSS), min(len(own), PANELS_ACROSS), (2.6, 3.4))
        for axes, row in zip(grid.flat, own, strict=False):
            sides = sides_of(pd.read_csv(out / row["slide_id"] / SLIDE_FILES[1]))
            draw_boxes(axes, {f"{side}\n{len(values)} tiles": values for side, values in sides.items()})
            axes.set(ylim=(-0.02, 1.02), ylabel=f"probability, by {row['model']}")
            title = f"{row['slide_id'][:28]}\n{row['call'] or 'no call'}; effect {row['effect']:+.2f}"
            axes.set_title(title, fontsize=9, parse_math=False)
        for axes in grid.flat[len(own) :]:
            axes.remove()
        name = f"boxplots_{start // PANELS_PER_FIGURE + 1}.png" if start else "boxplots.png"
        save_figure(figure, out / name, f"By the stained area: {len(rows)} of {len(table)} slides", note)


def compare_cohort(entries: Sequence[SlideEntry], models: Sequence[SlideModel], label: str | None, out: Path) -> int:
    model, *others = [one for one in models if not one.task.outlined] or models
    if others or not model.task.is_binary:
        raise UserError(
            "an antibody stains one finding; give one --model of two classes, and a TumorNet if it holds none"
        )
    if not any(entry.ihc_annotation for entry in entries):
        raise UserError("no slide has an ihc_annotation; add that column to the manifest")
    slide_ids = [entry.slide_id for entry in entries]
    inputs = [*inputs_of(entries), *bundle_parts(one.root for one in models)]
    with claim(out, ["overlap.csv", *BOX_PLOTS, *in_folders(slide_ids, SLIDE_FILES)], inputs):
        listed = SlideTable(out / "overlap.csv", COLUMNS)
        entries = listed.without_archived(entries)
        listed.withdraw(listed.rows.slide_id.isin([entry.slide_id for entry in entries]))
        discard_matching(out, BOX_PLOTS)
        rows = [
            compare_slide(entry, model, label, out / entry.slide_id)
            for entry in track(entries, len(entries), "Overlap")
        ]
        table = listed.joined(pd.DataFrame(rows, columns=COLUMNS)).astype(dict.fromkeys(["p", "p_adjusted"], float))
        tested = table.p.notna()
        table.loc[tested, "p_adjusted"] = false_discovery_control(table.p[tested])
        write_csv(listed.path, table)
        plot_sides(out, table, model.note)
    say(f"{(table.effect > 0).sum()} of {tested.sum()} compared slides score higher inside: {listed.path}")
    say("The p values treat neighbouring tiles as independent, so read them as descriptions.")
    return int(sum(row["status"] != SlideError.status for row in rows) < len(slide_ids))
