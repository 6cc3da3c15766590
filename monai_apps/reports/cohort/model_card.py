"""A trained bundle's docs: the model card, and the few facts that each slide's report repeats. No patient is named."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.evaluation.metrics import describe_auc, describe_gaps
from monai_apps.output.files import write_text
from monai_apps.reports.cohort.evaluation import Evaluation
from monai_apps.reports.templating import render
from monai_apps.tasks.task import Task
from monai_apps.tiling.selection import TISSUE

INHERITED = ("head", "max_steps", "region", "features", "fused_with")
"""The settings that a summary keeps for the card of a fused or calibrated bundle."""


def split_sizes(splits: pd.DataFrame) -> list[dict[str, Any]]:
    used = splits[(splits.slide_id != "") & (splits.left_out == "")]
    sizes = used.groupby("split", as_index=False).agg(patients=("patient", "nunique"), slides=("slide_id", "size"))
    return sizes.to_dict("records")


def write_model_card(
    path: Path,
    trained: Any,
    settings: Mapping[str, Any],
    splits: pd.DataFrame,
    figures: Evaluation,
    caution: str,
) -> None:
    metrics, own = figures.metrics, splits[splits.slide_id != ""]
    shown = metrics[(metrics.site == "") & ~metrics.variant.str.startswith(("fold", "repeat"))]
    card = render(
        "model_card.md",
        trained=trained,
        caution=caution,
        on_tissue=settings.get("region") == TISSUE,
        task=trained.task,
        settings={key: value for key, value in settings.items() if value is not None},
        splits=split_sizes(splits),
        left_out=own.left_out[own.left_out != ""].value_counts().items(),
        metrics=list(shown.rename(columns={"class": "name"}).itertuples()),
        warnings=figures.warnings,
        auc=describe_auc,
        gaps=describe_gaps,
        share=lambda value: "" if pd.isna(value) else f"{value:.2f}",
    )
    write_text(path, card)


def results_of(task: Task, figures: Evaluation) -> list[dict[str, Any]]:
    level = "tile" if task.outlined else "patient"
    return [
        {
            "split": row.split,
            "level": level,
            "patients": row.patients,
            "auc": describe_auc(row),
            "auc_low": None if pd.isna(row.auc_low) else round(row.auc_low, 3),
            "gaps": describe_gaps(row),
        }
        for row in figures.headline[figures.headline.level == level].itertuples()
    ]


def write_summary(
    path: Path, task: Task, settings: Mapping[str, Any], splits: pd.DataFrame, figures: Evaluation
) -> None:
    results = results_of(task, figures)
    cut_short = [f"training was cut short at {settings['max_steps']} steps"] if settings.get("max_steps") else []
    summary = {"backbone": Path(settings["backbone"]).name, "splits": split_sizes(splits), "results": results}
    inherited = {key: settings.get(key) for key in INHERITED}
    write_text(path, json.dumps(summary | inherited | {"warnings": figures.warnings + cut_short}, indent=2) + "\n")
