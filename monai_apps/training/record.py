"""A finished bundle's model card, and its record in MLflow. Nothing that names a patient or shows a slide is sent."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.inference.sharing import shareable_files
from monai_apps.inference.stored import caution_of, read_summary, read_trained
from monai_apps.reports.evaluation import Evaluation
from monai_apps.reports.model_card import write_model_card
from monai_apps.stats.metrics import as_written
from monai_apps.stats.pairing import PAIRED_SCORES
from monai_apps.tracking.runs import RESULTS_ARTIFACT, Run


def record_bundle(root: Path, run: Run, settings: Mapping[str, Any], splits: pd.DataFrame, figures: Evaluation) -> None:
    trained = read_trained(root)
    write_model_card(
        root / "docs/README.md", trained, settings, splits, figures, caution_of(trained, read_summary(root))
    )
    run.log(metrics=figures.flat())
    for file in (*figures.files, root / "eval" / PAIRED_SCORES):
        if file.name == "metrics.csv" and trained.fusion and "site" in trained.fusion.categories:
            unsited = as_written(figures.metrics[figures.metrics.site == ""]).to_csv(
                index=False
            )  # Sites are its categories.
            run.send(partial(run.client.log_text, run.id, unsited, f"{RESULTS_ARTIFACT}/{file.name}"))
        else:
            run.upload(file, RESULTS_ARTIFACT)
    for name, content in shareable_files(root):
        run.send(partial(run.put_in_bundle, name, content))
