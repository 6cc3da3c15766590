"""The rows of `metrics.csv`. What cannot be computed stays empty, and the note says why."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.base.errors import remarks
from monai_apps.evaluation.scores import LEVELS, Scores
from monai_apps.output.files import unescape
from monai_apps.results.tile_scores import as_matrix
from monai_apps.stats.auc import auc, delong_interval
from monai_apps.stats.bootstrap import cluster_interval
from monai_apps.stats.calibration import MIN_PATIENTS_PER_CLASS
from monai_apps.stats.call_figures import LINE, calibration_line, share_intervals
from monai_apps.tasks.task import TUMOR

FIGURES = ["auc", "auc_low", "auc_high", "accuracy", "sensitivity", "specificity", "precision", "f1", "dice", "brier"]
SHARES = ["sensitivity", "specificity", "precision", "npv"]
INTERVALS = [f"{name}_{end}" for name in (*SHARES, *LINE) for end in ("low", "high")]
FIGURES += ["npv", *LINE, *INTERVALS]
CALLS = ["indeterminate", "wrong_calls"]
GAPS = ["no_call", "failed", "missing"]
COLUMNS = ["model", "variant", "level", "split", "site", "class", "n", *FIGURES, "patients", *CALLS, *GAPS, "note"]
TOO_FEW = f"too few patients for an interval (it takes {MIN_PATIENTS_PER_CLASS} in each class)"
NO_WIDTH = "an interval of no width understates the uncertainty"


def metrics_table(all_scores: Sequence[Scores], levels: Sequence[str] = LEVELS) -> pd.DataFrame:
    records = []
    for scores in all_scores:
        for split, site, slides in groups(scores):
            for level in levels:
                if level != "tile" or len(scores.tiles):
                    where = {"model": scores.model, "variant": scores.variant, "level": level, "split": split}
                    for name, figures in measure(scores, level, slides, whole=not site).items():
                        records.append(where | {"site": site, "class": name} | figures)
    return pd.DataFrame(records, columns=COLUMNS).astype(dict.fromkeys(FIGURES, float) | dict.fromkeys(CALLS, "Int64"))


def read_metrics(path: Path) -> pd.DataFrame:
    text = dict.fromkeys(["model", "variant", "split", "site", "class", "note"], str)
    table = pd.read_csv(path, dtype=text, keep_default_na=False, na_values=dict.fromkeys([*FIGURES, *CALLS], ""))
    texts = {name: table[name].map(unescape) if name in table else "" for name in ("site", "class")}
    return table.assign(**texts).astype(dict.fromkeys(CALLS, "Int64"))


def as_written(metrics: pd.DataFrame) -> pd.DataFrame:
    """Models of two classes need no `class` column."""
    return metrics if any(metrics["class"]) else metrics.drop(columns="class")


def overall(metrics: pd.DataFrame) -> pd.DataFrame:
    """The rows over all sites and classes."""
    return metrics[(metrics.site == "") & (metrics["class"] == "")]


def groups(scores: Scores) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Each split that was predicted, whole and then site by site."""
    for split, slides in scores.slides.groupby("split"):
        if (slides.status != "missing").any():
            yield str(split), "", slides
            yield from ((str(split), str(site), own) for site, own in slides.groupby("site") if site)


def measure(scores: Scores, level: str, slides: pd.DataFrame, whole: bool = False) -> dict[str, dict[str, Any]]:
    """The figures by `class`: under an empty name the model's, and with more than two classes each one's."""
    rows, task = scores.rows(level, slides), scores.task
    labels, probabilities = rows.label.to_numpy(int), as_matrix(task, rows)
    lead, close = scores.calls(level, rows)
    shared = {"n": len(rows), "patients": rows.patient.nunique()}
    shared |= {gap: int((slides.status == gap).sum()) for gap in GAPS}

    def calls(among: np.ndarray) -> dict[str, int]:
        counts = {"indeterminate": close & among, "wrong_calls": ~close & among & (lead != labels)}
        return {} if task.outlined or level == "tile" else {name: int(own.sum()) for name, own in counts.items()}

    by_class: dict[str, dict[str, Any]] = {}
    for number, own in scores.against_rest(rows).items():
        name = task.classes[number]
        figures, notes = discrimination(own, level, task.classes if task.is_binary else (f"not {name}", name))
        at_threshold = call_metrics(own.label.to_numpy(), lead == number)
        if level != "tile":
            at_threshold |= share_intervals(own.label.to_numpy() == 1, lead == number, own.patient.to_numpy())
        if level == "patient" and whole and not task.outlined and not scores.variant:
            figures |= calibration_line(own.label.to_numpy(), own.probability.to_numpy(float))
        if len(rows) and at_threshold["precision"] is None:
            notes.append(f"nothing was called {name}, so no precision")
        if len(rows):
            figures["brier"] = float(np.square(own.probability - own.label).mean())
        by_class[name] = (
            shared | figures | at_threshold | calls(labels == number) | {"note": remarks(*notes, scores.note)}
        )
    if not task.is_binary:
        mean = mean_of(by_class, rows, probabilities) | {"accuracy": (lead == labels).mean() if len(rows) else None}
        return {"": shared | mean | calls(labels >= 0) | {"note": remarks(mean["note"], scores.note)}} | by_class
    (only,) = by_class.values()
    if task.outlined and len(rows):
        tiles = scores.rows("tile", slides)
        only["dice"] = dice(tiles, scores.calls("tile", tiles)[0], level)
    return {"": only | calls(labels >= 0)}


def mean_of(by_class: dict[str, dict[str, Any]], rows: pd.DataFrame, probabilities: np.ndarray) -> dict[str, Any]:
    """A mean that lacked a class would pass for that of all."""
    figures = pd.DataFrame(by_class.values()).reindex(columns=FIGURES).astype(float).mean(skipna=False).to_dict()
    figures |= dict.fromkeys([*LINE, *INTERVALS], np.nan)
    if np.isnan(figures["auc"]):
        return figures | {"note": "a class has no patient with an answer, so no mean AUC"}
    if np.isnan(figures["auc_low"]):
        return figures | {"note": TOO_FEW}
    low, high = cluster_interval(rows.label.to_numpy(int), probabilities, rows.patient.to_numpy())
    return figures | {"auc_low": low, "auc_high": high, "note": NO_WIDTH * (high - low < 1e-9)}


def patients_per_class(rows: pd.DataFrame) -> list[int]:
    return [rows.patient[rows.label == label].nunique() for label in (0, 1)]


def discrimination(rows: pd.DataFrame, level: str, classes: Sequence[str]) -> tuple[dict[str, float], list[str]]:
    patients = patients_per_class(rows)
    if not any(patients):
        return {}, ["no slide got an answer"]
    if not all(patients):
        return {}, [f"only one class ({classes[patients[1] > 0]}), so no AUC"]
    labels, probabilities = rows.label.to_numpy(int), rows.probability.to_numpy(float)
    area = auc(labels, probabilities)
    if min(patients) < MIN_PATIENTS_PER_CLASS:
        return {"auc": area}, [TOO_FEW]
    if level == "patient" and rows.patient.is_unique:
        low, high = delong_interval(labels, probabilities)
    else:
        low, high = cluster_interval(labels, probabilities, rows.patient.to_numpy())
    notes = [NO_WIDTH] if high - low < 1e-9 else []
    return {"auc": area, "auc_low": low, "auc_high": high}, notes


def call_metrics(labels: np.ndarray, called: np.ndarray) -> dict[str, float | None]:
    true_negative, false_positive, false_negative, true_positive = np.bincount(
        2 * labels + called, minlength=4
    ).tolist()
    fractions = {
        "accuracy": (true_positive + true_negative, len(labels)),
        "sensitivity": (true_positive, true_positive + false_negative),
        "specificity": (true_negative, true_negative + false_positive),
        "precision": (true_positive, true_positive + false_positive),
        "npv": (true_negative, true_negative + false_negative),
        "f1": (2 * true_positive, 2 * true_positive + false_positive + false_negative),
    }
    return {name: part / whole if whole else None for name, (part, whole) in fractions.items()}


def dice(tiles: pd.DataFrame, found: np.ndarray, level: str) -> float:
    """Found against outlined area within the tissue tiles: pooled for tiles, else the mean over slides or patients."""
    areas = pd.DataFrame({"both": 2 * found * tiles.cover, "sum": found + tiles.cover})
    units = {"tile": np.zeros(len(tiles)), "slide": tiles.slide_id, "patient": tiles.patient}[level]
    totals = areas.groupby(units).sum()
    return float((totals["both"] / totals["sum"]).mean())


def describe_auc(row: Any) -> str:
    """A row of the table in words."""
    if pd.isna(row.auc):
        return "undefined"
    return f"{row.auc:.3f}" + ("" if pd.isna(row.auc_low) else f" ({row.auc_low:.3f} to {row.auc_high:.3f})")


def describe_count(row: Any) -> str:
    """TumorNet's slides and patients stand in `n` twice, once for their tumour and once for the rest."""
    if row.model == TUMOR.name and row.level != "tile":
        return f"{row.n} region{'s' * (row.n != 1)}, tumour or other, by {row.level}"
    return f"{row.n} {row.level}{'s' * (row.n != 1)}"


def describe_gaps(row: Any) -> str:
    return f"{row.no_call} no call, {row.failed} failed" + (f", {row.missing} not predicted" if row.missing else "")
