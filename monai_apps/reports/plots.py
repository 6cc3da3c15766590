"""Saving a figure, and the plots that belong to no task: learning curves and box plots."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from monai_apps.cohort.companions import PNG_MARK
from monai_apps.output.figures import new_figure
from monai_apps.output.ownership import replacing

BOX_COLOURS = ("#7c9cc8", "#f2d855")


def save_figure(figure: Figure, path: Path, title: str, note: str = "") -> None:
    """Save a figure under its title, with melapath's mark in it, so that it is never taken for a slide."""
    figure.suptitle(f"{title}\n{note}" if note else title, parse_math=False)
    with replacing(path) as partial:
        figure.savefig(partial, dpi=110, metadata=PNG_MARK)


def draw_boxes(axes: Axes, groups: Mapping[str, Any]) -> None:
    """Draw a box for each group of values. The groups come in pairs, and the second of each is yellow."""
    plot = axes.boxplot(list(groups.values()), tick_labels=list(groups), patch_artist=True, medianprops={"color": "k"})
    for number, box in enumerate(plot["boxes"]):
        box.set_facecolor(BOX_COLOURS[number % 2])
    axes.tick_params(labelsize=8)


def draw_curves(panels: Sequence[Axes], curves: pd.DataFrame, name: str) -> None:
    """Draw one run's losses on the first panel, and the figure that chose its epoch on the second."""
    loss_axes, figure_axes = panels
    column = next(column for column in curves if column.startswith("val_") and column != "val_loss")
    (line,) = figure_axes.plot(curves.epoch, curves[column], marker=".", label=textwrap.fill(name, 30))
    loss_axes.plot(curves.epoch, curves.train_loss, color=line.get_color(), marker=".")
    loss_axes.plot(curves.epoch, curves.val_loss, color=line.get_color(), marker=".", linestyle="--")
    loss_axes.set(xlabel="Epoch", ylabel="Loss (solid: training, dashed: validation)")
    figure_axes.set(xlabel="Epoch", ylabel=f"Validation {column.removeprefix('val_').upper()}")
    for axes in panels:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if name:
        figure_axes.legend(fontsize=8)


def plot_learning_curves(path: Path, curves: pd.DataFrame, model: str, note: str) -> None:
    """Draw a row of panels for each stage of a training, with a curve for each fold."""
    stages = curves.groupby("stage", sort=False)
    figure, grid = new_figure(len(stages), 2, (5, 3.8))
    for panels, (stage, stage_curves) in zip(grid, stages, strict=True):
        if len(stages) > 1:
            panels[0].set_title(f"{stage} stage")
        for fold, fold_curves in stage_curves.groupby("fold", dropna=False):
            draw_curves(panels, fold_curves, "" if pd.isna(fold) else f"fold {int(fold)}")
    save_figure(figure, path, f"{model}: learning curves", note)
