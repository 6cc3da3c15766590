"""A finished bundle's model card, and its record in MLflow. Nothing that names a patient or shows a slide is sent."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.inference.stored import SHAREABLE_FOLDERS, SUMMARY, read_trained
from monai_apps.reports.evaluation import Evaluation
from monai_apps.reports.model_card import write_model_card, write_summary
from monai_apps.stats.pairing import PAIRED_SCORES
from monai_apps.tracking.runs import BUNDLE_ARTIFACT, RESULTS_ARTIFACT, Run


def record_bundle(root: Path, run: Run, settings: Mapping[str, Any], splits: pd.DataFrame, figures: Evaluation) -> None:
    write_model_card(root / "docs/README.md", vars(read_trained(root)), settings, splits, figures)
    write_summary(root / SUMMARY, settings, splits, figures)
    run.log(metrics=figures.flat())
    for file in (*figures.files, root / "eval" / PAIRED_SCORES):
        run.upload(file, RESULTS_ARTIFACT)
    for name in SHAREABLE_FOLDERS:
        run.upload(root / name, BUNDLE_ARTIFACT)
