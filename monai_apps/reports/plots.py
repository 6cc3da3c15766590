"""ROC curves, reliability plots, learning curves and box plots."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.special import betaincinv

from monai_apps.cohort.companions import PNG_MARK
from monai_apps.evaluation.metrics import describe_auc, describe_gaps
from monai_apps.evaluation.scores import LEVELS, Scores
from monai_apps.output.ownership import replacing
from monai_apps.stats.auc import roc_curve
from monai_apps.stats.bootstrap import roc_band


def new_figure(rows: int, columns: int, size: tuple[float, float] = (4.4, 4.6)) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(max(size[0] * columns, 6), size[1] * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def save_figure(figure: Figure, path: Path, title: str, note: str = "") -> None:
    figure.suptitle(f"{title}\n{note}" if note else title, parse_math=False)
    with replacing(path) as partial:
        figure.savefig(partial, dpi=110, metadata=PNG_MARK)


def draw_boxes(axes: Axes, groups: Mapping[str, Any]) -> None:
    """Pairs of groups, the second of each in yellow."""
    boxes = axes.boxplot(list(groups.values()), tick_labels=list(groups), patch_artist=True, medianprops={"color": "k"})
    for number, box in enumerate(boxes["boxes"]):
        box.set_facecolor(("#7c9cc8", "#f2d855")[number % 2])
    axes.tick_params(labelsize=8)


def draw_roc(axes: Axes, rows: pd.DataFrame, metrics: Any, name: str, band: bool = True) -> None:
    """`rows` has patient, label and probability; `metrics` is their row of the metrics table."""
    label = f"{name}: AUC {describe_auc(metrics)}\nn = {metrics.n}; slides: {describe_gaps(metrics)}"
    labels, probabilities = rows.label.to_numpy(int), rows.probability.to_numpy(float)
    false, true = np.empty((2, 0)) if pd.isna(metrics.auc) else np.array(roc_curve(labels, probabilities)[:2])
    (line,) = axes.plot(false, true, label=label)
    if band and pd.notna(metrics.auc_low):
        rates = np.linspace(0, 1, 101)
        low, high = roc_band(labels, probabilities, rows.patient.to_numpy(), rates)
        axes.fill_between(rates, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.plot([0, 1], [0, 1], color="0.8", linewidth=0.8, linestyle=":")
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.legend(loc="lower right", fontsize=7.5, title="AUC (95% interval)", title_fontsize=8)


def plot_roc(path: Path, scores: Scores, metrics: pd.DataFrame) -> None:
    """With more than two classes, a row of panels for each."""
    own = metrics[(metrics.model == scores.model) & (metrics.variant == scores.variant) & (metrics.site == "")]
    levels, task = [level for level in LEVELS if level in set(own.level)], scores.task
    figure, grid = new_figure(len(task.columns()), len(levels))
    for number, panels in enumerate(grid, task.is_binary):
        name = "" if task.is_binary else task.classes[number]
        for axes, level in zip(panels, levels, strict=True):
            axes.set_title(f"{level.capitalize()}s" + (name and f": {name} against the rest"))
            for row in own[(own.level == level) & (own["class"] == name)].itertuples():
                rows = scores.rows(level, scores.slides[scores.slides.split == row.split])
                draw_roc(axes, scores.against_rest(rows)[number], row, row.split or "all")
    save_figure(figure, path, f"{scores.model}: ROC, with 95% bands from resampling patients", scores.note)


def plot_reliability(path: Path, scores: Scores) -> None:
    task = scores.task
    level = "tile" if task.outlined else "patient"
    figure, grid = new_figure(len(task.columns()), 1, (6, 5.4))
    for number, (axes,) in enumerate(grid, task.is_binary):
        for split, slides in scores.slides.groupby("split"):
            if len(rows := scores.against_rest(scores.rows(level, slides))[number]):
                gaps = f"{(slides.status != 'ok').sum()} slides had no answer"
                draw_reliability(axes, rows.sort_values("probability"), str(split or "all"), gaps, level == "patient")
        axes.plot([0, 1], [0, 1], color="0.8", linewidth=0.8, linestyle=":")
        axes.set(xlabel="Stated probability", ylabel=f"Share of {level}s that are {task.classes[number]}")
    save_figure(figure, path, f"{scores.model}: reliability", scores.note)


def draw_reliability(axes: Axes, rows: pd.DataFrame, name: str, gaps: str, independent: bool) -> None:
    """Groups of equal size, each with Jeffreys' 95% interval if the rows are independent."""
    groups = rows.groupby(np.arange(len(rows)) * min(10, max(2, len(rows) // 10)) // len(rows))
    stated, positive, count = groups.probability.mean(), groups.label.sum(), groups.size()
    brier = np.square(rows.probability - rows.label).mean()
    (line,) = axes.plot(
        stated, positive / count, "o-", label=f"{name}: Brier score {brier:.3f}, n = {len(rows)}; {gaps}"
    )
    if independent:
        low, high = (betaincinv(positive + 0.5, count - positive + 0.5, edge) for edge in (0.025, 0.975))
        axes.vlines(stated, low, high, color=line.get_color(), alpha=0.4)
    axes.legend(loc="upper left", fontsize=8)


def draw_curves(panels: Sequence[Axes], curves: pd.DataFrame, name: str) -> None:
    loss, area = panels
    key = "val_f1" if "val_f1" in curves else "val_auc"
    (line,) = area.plot(curves.epoch, curves[key], marker=".", label=textwrap.fill(name, 30))
    loss.plot(curves.epoch, curves.train_loss, color=line.get_color(), marker=".")
    loss.plot(curves.epoch, curves.val_loss, color=line.get_color(), marker=".", linestyle="--")
    loss.set(xlabel="Epoch", ylabel="Loss (solid: training, dashed: validation)")
    area.set(xlabel="Epoch", ylabel=f"Validation {key[4:].upper()}")
    for axes in panels:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if name:
        area.legend(fontsize=8)


def plot_learning_curves(path: Path, curves: pd.DataFrame, model: str, note: str) -> None:
    stages = curves.groupby("stage", sort=False)
    figure, grid = new_figure(len(stages), 2, (5, 3.8))
    for panels, (stage, of_stage) in zip(grid, stages, strict=True):
        panels[0].set_title(f"{stage} stage" if len(stages) > 1 else "")
        for fold, own in of_stage.groupby("fold", dropna=False):
            draw_curves(panels, own, "" if pd.isna(fold) else f"fold {int(fold)}")
    save_figure(figure, path, f"{model}: learning curves", note)
