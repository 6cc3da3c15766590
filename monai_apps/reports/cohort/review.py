"""The reviewer's tables as files, with the decision and survival curves."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from monai_apps.base.errors import remarks
from monai_apps.evaluation.review import BY_CALL, BY_FIRM_CALL, BY_LABEL, Patients, Questions, review_tables
from monai_apps.evaluation.scores import Scores
from monai_apps.output.files import write_csv
from monai_apps.output.ownership import discard_matching
from monai_apps.reports.plots import new_figure, save_figure
from monai_apps.stats.survival import kaplan_meier

TABLES = ("confusion", "thresholds", "decision_curve", "subgroups", "survival")
TITLES = {BY_CALL: "By call, close cases included", BY_FIRM_CALL: "By call, firm calls only", BY_LABEL: "By true label"}


def review_files(models: Iterable[str]) -> list[str]:
    plots = [f"{model}_{plot}.png" for model in models for plot in ("decision_curve", "survival")]
    return [*(f"{name}.csv" for name in TABLES), *plots]


def write_review(out: Path, all_scores: Sequence[Scores], questions: Questions) -> dict[str, pd.DataFrame]:
    everyone = list(Patients.of(all_scores))
    tables = review_tables(everyone, questions)
    discard_matching(out, review_files("*"))
    for name, table in tables.items():
        write_csv(out / f"{name}.csv", table if name == "survival" else table.round(6))
    for model in dict.fromkeys(own.scores.model for own in everyone):
        splits = [own for own in everyone if own.scores.model == model]
        plot_decisions(out / f"{model}_decision_curve.png", splits)
        if questions.outcomes is not None:
            plot_survival(out / f"{model}_survival.png", splits, questions, tables["survival"])
    return tables


def plot_decisions(path: Path, splits: Sequence[Patients]) -> None:
    scores = splits[0].scores
    figure, grid = new_figure(len(scores.task.columns()), len(splits), (5, 4.4))
    for own, panels in zip(splits, grid.T, strict=True):
        for axes, (name, curve) in zip(panels, own.decisions().groupby("class", sort=False), strict=True):
            axes.plot(curve.threshold, curve.net_benefit, label="Act on the model's probability")
            axes.plot(curve.threshold, curve.net_benefit_of_all, color="0.4", linestyle="--", label="Act on everyone")
            axes.axhline(0, color="0.7", label="Act on nobody")
            top = max(curve.net_benefit_of_all.max(), 0.05)
            axes.set(xlabel="Probability from which one would act", ylabel="Net benefit", ylim=(-0.2 * top, 1.1 * top))
            axes.set_title(f"{name}, {own.split or 'all'}")
            axes.legend(fontsize=8)
    save_figure(figure, path, f"{scores.model}: decision curve", scores.note)


def plot_survival(path: Path, splits: Sequence[Patients], questions: Questions, table: pd.DataFrame) -> None:
    assert questions.outcomes is not None
    groupings = [own.groupings(questions.outcomes) for own in splits]
    columns, scores = [name for name in TITLES if any(name in own for own in groupings)], splits[0].scores
    figure, grid = new_figure(len(splits), len(columns), (4.8, 4.8))
    for own, groups, panels in zip(splits, groupings, grid, strict=True):
        for name, axes in zip(columns, panels, strict=True):
            if name not in groups or groups[name].empty:
                axes.set_axis_off()
                continue
            rows = table[(table.model == scores.model) & (table.split == own.split) & (table.groups == name)]
            axes.set_title(
                f"{TITLES[name]} ({own.split or 'all'})\n{describe_test(next(rows.itertuples()))}", fontsize=9
            )
            draw_survival(axes, groups[name], own.classes, questions)
    save_figure(figure, path, f"{scores.model}: Kaplan-Meier curves, with 95% bands", scores.note)


def draw_survival(axes: Axes, rows: pd.DataFrame, classes: np.ndarray, questions: Questions) -> None:
    ticks = [tick for tick in MaxNLocator(5).tick_values(0, rows.time.max()) if 0 <= tick <= rows.time.max()]
    axes.annotate("At risk", (0, 0), (-8, -34), "axes fraction", "offset points", ha="right", va="top", fontsize=8)
    for place, (group, own) in enumerate(rows.groupby("group")):
        curve, colour = kaplan_meier(own), f"C{group}"
        name = f"{classes[group]}: {len(own)} patients, {own.event.sum()} events"
        axes.step(curve.time, curve.share, where="post", color=colour, label=name)
        axes.fill_between(curve.time, curve.low, curve.high, step="post", color=colour, alpha=0.15, linewidth=0)
        censored = own.time[own.event == 0]
        axes.plot(
            censored, curve.share.to_numpy()[np.searchsorted(curve.time, censored, "right") - 1], "|", color=colour
        )
        for tick in ticks:
            count, below = str((own.time >= tick).sum()), (0, -34 - 11 * place)
            style: dict[str, Any] = {"ha": "center", "va": "top", "fontsize": 8, "color": colour}
            axes.annotate(count, (tick, 0), below, ("data", "axes fraction"), "offset points", **style)
    axes.set(xticks=ticks, ylim=(0, 1.03))
    axes.set_xlabel(questions.time, parse_math=False)
    axes.set_ylabel(f"Share without {questions.event}", parse_math=False)
    axes.legend(fontsize=8)


def with_interval(row: Any, name: str) -> str:
    """An interval of no width would pass for certainty, and is left out."""
    value, low, high = (getattr(row, name + end) for end in ("", "_low", "_high"))
    if pd.isna(value):
        return ""
    return f"{value:.2f}" + ("" if not high - low > 1e-9 else f" ({low:.2f} to {high:.2f})")


def describe_test(row: Any) -> str:
    ratio = with_interval(row, "hazard_ratio")
    test = "" if pd.isna(row.logrank_p) else f"log-rank p = {row.logrank_p:.2g}"
    return remarks(test, ratio and f"hazard ratio {ratio}") or row.note


def survival_lines(tables: dict[str, pd.DataFrame], apart: Collection[str] = ()) -> list[str]:
    """Of the patients who are new to the model."""
    table = tables.get("survival", pd.DataFrame(columns=["model", "split", "groups"]))
    rows = table[(table.groups == BY_CALL) & ~table.split.isin(apart)].drop_duplicates(["model", "split"])
    return [
        f"{row.model}, {row.split or 'all'}, survival by call ({row.patients} patients, {row.events} events): "
        + remarks(describe_test(row), (own := with_interval(row, "concordance")) and f"concordance {own}")
        for row in rows.itertuples()
    ]
