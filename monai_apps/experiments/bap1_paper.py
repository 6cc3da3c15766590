"""Tables 3 to 6 and Figures 4 to 7 of the BAP1 paper, on the test patients."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
from PIL import Image

from monai_apps.cohort.manifest import SlideEntry
from monai_apps.evaluation.metrics import FIGURES, describe_gaps, measure
from monai_apps.evaluation.scores import Scores
from monai_apps.experiments.overview import MemberResults, auc_cell
from monai_apps.output.files import write_csv
from monai_apps.reports.plots import draw_roc, new_figure, save_figure
from monai_apps.reports.slide.heatmap import COLOUR_MAP
from monai_apps.tiling.grid import boxes_of

STAGES = {"independent": "independent", "region correlation": ""}
BASELINE = "densenet"
MAIN = "256um"
MAPPED_SLIDES = 6


def variant(fold: str, stage: str) -> str:
    return "_".join(filter(None, ["" if fold == "ensemble" else fold, STAGES[stage]]))


def folds_of(member: MemberResults) -> list[str]:
    return sorted({name for name in member.metrics.variant if name.startswith("fold") and "_" not in name})


def write_bap1_report(out: Path, members: Sequence[MemberResults], entries: Sequence[SlideEntry]) -> list[Path]:
    members = [member for member in members if member.row("test", "slide")]
    sizes = [member for member in members if member.name != BASELINE]
    baseline = [member for member in members if member.name == BASELINE]
    if not sizes:
        return []
    main = next((member for member in sizes if member.name == MAIN), sizes[0])
    tables = {
        "table3": [by_fold(member, stage) for member in sizes for stage in STAGES],
        "table4": [*(by_fold(member, "independent") for member in baseline), by_fold(main, "region correlation")],
        "table5": [
            {"stage": stage} | {member.name: tile_auc(member, "ensemble", stage) for member in sizes}
            for stage in STAGES
        ],
        "table6": [slide_level(main, fold, stage) for stage in STAGES for fold in [*folds_of(main), "ensemble"]],
    }
    for name, records in tables.items():
        write_csv(out / f"{name}.csv", pd.DataFrame(records).assign(note=main.note))
    plot_tile_rocs(out / "figure4.png", main)
    plot_maps(out / "figure5.png", main, None)
    # This one shows tissue and names slides, so it is not among the files returned for MLflow.
    plot_maps(out / "figure5_with_slides.png", main, {entry.slide_id: entry for entry in entries})
    plot_slide_rocs(out / "figures6_7.png", main)
    return [*(out / f"{name}.csv" for name in tables), *(out / f"figure{n}.png" for n in ("4", "5", "s6_7"))]


def tile_auc(member: MemberResults, fold: str, stage: str) -> str:
    return auc_cell(member.row("test", "tile", variant(fold, stage)))


def by_fold(member: MemberResults, stage: str) -> dict[str, object]:
    rows = [member.row("test", "tile", variant(fold, stage)) for fold in folds_of(member)]
    aucs = [row.auc for row in rows if row and pd.notna(row.auc)]
    return {
        "member": member.name,
        "stage": stage,
        **{fold: tile_auc(member, fold, stage) for fold in folds_of(member)},
        "mean": round(statistics.mean(aucs), 3) if aucs else None,
        "sd": round(statistics.stdev(aucs), 3) if len(aucs) > 1 else None,
        "slides": describe_gaps(member.row("test", "slide")),
    }


def slide_level(member: MemberResults, fold: str, stage: str) -> dict[str, object]:
    """Every row is called alike. Only the ensemble's second stage has a calibration, so none uses it."""
    record: dict[str, object] = {"member": member.name, "stage": stage, "fold": fold}
    for scores in map(Scores.uncalibrated, member.scores):
        tested = scores.slides[scores.slides.split == "test"]
        if scores.variant == variant(fold, stage) and len(tested):
            row = SimpleNamespace(**dict.fromkeys(FIGURES) | measure(scores, "slide", tested)[""])
            figures = pd.Series(vars(row))[["accuracy", "sensitivity", "specificity", "precision", "f1"]]
            record |= figures.astype(float).round(3).to_dict() | {"auc": auc_cell(row), "n": row.n}
    return record | {"slides": describe_gaps(member.row("test", "slide")), "rule": "mean of the tiles, from 0.5"}


def plot_tile_rocs(path: Path, member: MemberResults) -> None:
    figure, (panels,) = new_figure(1, 2, (5.5, 5.6))
    for axes, stage in zip(panels, STAGES, strict=True):
        axes.set_title(stage.capitalize())
        for fold in [*folds_of(member), "ensemble"]:
            if row := member.row("test", "tile", variant(fold, stage)):
                draw_roc(axes, member.units("test", "tile", variant(fold, stage)), row, fold, band=fold == "ensemble")
    save_figure(figure, path, f"{member.title}: test tiles", member.note)


def plot_slide_rocs(path: Path, member: MemberResults) -> None:
    figure, (panels,) = new_figure(1, 2)
    for axes, (stage, name) in zip(panels, STAGES.items(), strict=True):
        axes.set_title(stage.capitalize())
        if row := member.row("test", "slide", name):
            draw_roc(axes, member.units("test", "slide", name), row, "ensemble")
    save_figure(figure, path, f"{member.title}: test slides", member.note)


def plot_maps(path: Path, member: MemberResults, entries: dict[str, SlideEntry] | None) -> None:
    """The two stages side by side on test slides drawn by lot; with `cases`, beside the slides themselves."""
    slides, task = member.scores[0].slides, member.scores[0].task
    tested = slides[slides.split == "test"]
    answered = tested[tested.status == "ok"]
    chosen = answered.sample(min(MAPPED_SLIDES, len(answered)), random_state=0)
    figure, grid = new_figure(max(len(chosen), 1), 3 if entries else 2, (3.6, 2.8))
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[])
    for number, (panels, slide) in enumerate(zip(grid, chosen.itertuples(), strict=False), 1):
        tiles = pd.read_csv(member.folder / "eval" / slide.slide_id / f"{task.name}_tiles.csv")
        boxes = boxes_of(tiles)
        (left, top), (right, bottom) = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)
        name = slide.slide_id if entries else f"test slide {number}"
        panels[0].set_ylabel(f"{name}\ntruth: {task.classes[int(slide.label)]}", parse_math=False)
        if entries:
            overview = entries[slide.slide_id].survey().overview
            box = np.divide([left, top, right, bottom], [overview.step_x, overview.step_y] * 2)
            panels[0].imshow(Image.fromarray(overview.pixels).crop(tuple(box)))
        for axes, stage, column in zip(panels[-2:], STAGES, ["probability_independent", "probability"], strict=True):
            laid = np.full((np.ptp(tiles.row) + 1, np.ptp(tiles.col) + 1), np.nan)
            laid[tiles.row - tiles.row.min(), tiles.col - tiles.col.min()] = tiles[column]
            image = axes.imshow(laid, COLOUR_MAP, vmin=0, vmax=1)
            axes.set_title(stage.capitalize() if number == 1 else "")
        if number == 1:
            figure.colorbar(image, ax=grid[0], label=f"probability of {task.classes[1]}")
    title = f"{member.title}: {len(chosen)} of {len(tested)} test slides ({len(tested) - len(answered)} had no answer)"
    save_figure(figure, path, title, member.note)
