"""A finished bundle's model card, and its record in MLflow. Nothing that names a patient or shows a slide is sent."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.inference.sharing import shareable_files
from monai_apps.inference.stored import SUMMARY, caution_of, read_trained
from monai_apps.reports.evaluation import Evaluation
from monai_apps.reports.model_card import write_model_card, write_summary
from monai_apps.reports.results import read_rows, write_tables
from monai_apps.stats.pairing import PAIRED_SCORES
from monai_apps.tracking.runs import RESULTS_ARTIFACT, Run


def record_bundle(root: Path, run: Run, settings: Mapping[str, Any], splits: pd.DataFrame, figures: Evaluation) -> None:
    trained = read_trained(root)
    write_summary(root / SUMMARY, settings, splits, figures)
    caution = caution_of(root, trained)
    write_model_card(root / "docs/README.md", vars(trained), settings, splits, figures, caution)
    # Only now is it known how the model did on these patients.
    rows = read_rows(root / "eval/predictions.csv")
    write_tables(root / "eval", [row | {"caution": caution if row["call"] else ""} for row in rows])
    run.log(metrics=figures.flat())
    for file in (*figures.files, root / "eval" / PAIRED_SCORES):
        if file.name == "metrics.csv" and trained.fusion and "site" in trained.fusion.categories:
            unsited = figures.metrics[figures.metrics.site == ""].to_csv(index=False)  # Sites are its categories.
            run.send(partial(run.client.log_text, run.id, unsited, f"{RESULTS_ARTIFACT}/{file.name}"))
        else:
            run.upload(file, RESULTS_ARTIFACT)
    for name, content in shareable_files(root):
        run.send(partial(run.put_in_bundle, name, content))
