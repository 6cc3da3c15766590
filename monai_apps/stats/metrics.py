"""The rows of `metrics.csv`. What cannot be computed stays empty, and the note says why."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.cohort.labels import CLASSES
from monai_apps.errors import remarks
from monai_apps.files import unescape
from monai_apps.stats.auc import auc, delong_interval
from monai_apps.stats.bootstrap import cluster_interval
from monai_apps.stats.calibration import MIN_PATIENTS_PER_CLASS
from monai_apps.stats.scores import LEVELS, Scores

FIGURES = ["auc", "auc_low", "auc_high", "accuracy", "sensitivity", "specificity", "precision", "f1", "dice", "brier"]
CALLS = ["indeterminate", "wrong_calls"]
GAPS = ["no_call", "failed", "missing"]
COLUMNS = ["model", "variant", "level", "split", "site", "n", *FIGURES, "patients", *CALLS, *GAPS, "note"]


def metrics_table(all_scores: Sequence[Scores], levels: Sequence[str] = LEVELS) -> pd.DataFrame:
    records = []
    for scores in all_scores:
        for split, site, slides in groups(scores):
            for level in levels:
                if level != "tile" or len(scores.tiles):
                    identity = {"model": scores.model, "variant": scores.variant, "level": level}
                    records.append(identity | {"split": split, "site": site} | measure(scores, level, slides))
    return pd.DataFrame(records, columns=COLUMNS).astype(dict.fromkeys(FIGURES, float) | dict.fromkeys(CALLS, "Int64"))


def read_metrics(path: Path) -> pd.DataFrame:
    text = dict.fromkeys(["variant", "split", "site", "note"], str)
    table = pd.read_csv(path, dtype=text, keep_default_na=False, na_values=dict.fromkeys([*FIGURES, *CALLS], ""))
    return table.assign(site=table.site.map(unescape)).astype(dict.fromkeys(CALLS, "Int64"))


def groups(scores: Scores) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Each split that was predicted, whole and then site by site."""
    for split, slides in scores.slides.groupby("split"):
        if (slides.status != "missing").any():
            yield str(split), "", slides
            yield from ((str(split), str(site), own) for site, own in slides.groupby("site") if site)


def measure(scores: Scores, level: str, slides: pd.DataFrame) -> dict[str, Any]:
    rows = scores.rows(level, slides)
    labels, probabilities = rows.label.to_numpy(int), rows.probability.to_numpy(float)
    figures, notes = discrimination(rows, level, CLASSES[scores.model])
    at_threshold = call_metrics(labels, probabilities >= scores.threshold_at(level))
    if len(rows) and at_threshold["precision"] is None:
        notes.append(f"nothing was called {CLASSES[scores.model][1]}, so no precision")
    if scores.model == "tumornet" and len(rows):
        figures["dice"] = dice(scores.rows("tile", slides), level, scores.threshold)
    if len(rows):
        figures["brier"] = float(np.square(probabilities - labels).mean())
    if scores.model != "tumornet" and level != "tile":
        low, high = scores.band or (1, 0)
        close = (low <= probabilities) & (probabilities <= high)
        figures["indeterminate"] = int(close.sum())
        figures["wrong_calls"] = int((~close & ((probabilities >= scores.threshold) != labels)).sum())
    return {
        "n": len(rows),
        **figures,
        **at_threshold,
        "patients": rows.patient.nunique(),
        **{gap: int((slides.status == gap).sum()) for gap in GAPS},
        "note": remarks(*notes, scores.note),
    }


def patients_per_class(rows: pd.DataFrame) -> list[int]:
    return [rows.patient[rows.label == label].nunique() for label in (0, 1)]


def discrimination(rows: pd.DataFrame, level: str, classes: tuple[str, str]) -> tuple[dict[str, float], list[str]]:
    patients = patients_per_class(rows)
    if not any(patients):
        return {}, ["no slide got an answer"]
    if not all(patients):
        return {}, [f"only one class ({classes[patients[1] > 0]}), so no AUC"]
    labels, probabilities = rows.label.to_numpy(int), rows.probability.to_numpy(float)
    area = auc(labels, probabilities)
    if min(patients) < MIN_PATIENTS_PER_CLASS:
        return {"auc": area}, [f"too few patients for an interval (it takes {MIN_PATIENTS_PER_CLASS} in each class)"]
    if level == "patient" and rows.patient.is_unique:
        low, high = delong_interval(labels, probabilities)
    else:
        low, high = cluster_interval(labels, probabilities, rows.patient.to_numpy())
    notes = ["an interval of no width understates the uncertainty"] if high - low < 1e-9 else []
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
        "f1": (2 * true_positive, 2 * true_positive + false_positive + false_negative),
    }
    return {name: part / whole if whole else None for name, (part, whole) in fractions.items()}


def dice(tiles: pd.DataFrame, level: str, threshold: float) -> float:
    """Found against outlined area within the tissue tiles: pooled for tiles, else the mean over slides or patients."""
    found = tiles.probability >= threshold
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
    if row.model == "tumornet" and row.level != "tile":
        return f"{row.n} region{'s' * (row.n != 1)}, tumour or other, by {row.level}"
    return f"{row.n} {row.level}{'s' * (row.n != 1)}"


def describe_gaps(row: Any) -> str:
    return f"{row.no_call} no call, {row.failed} failed" + (f", {row.missing} not predicted" if row.missing else "")
