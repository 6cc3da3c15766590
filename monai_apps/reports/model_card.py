"""A trained bundle's docs/README.md. It counts patients and names none."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from monai_apps.cohort.labels import CLASSES
from monai_apps.files import write_text
from monai_apps.stats.metrics import describe_auc, describe_gaps


def write_model_card(
    path: Path, trained: Mapping[str, Any], settings: Mapping[str, Any], splits: pd.DataFrame, metrics: pd.DataFrame
) -> None:
    templates = Environment(
        loader=PackageLoader("monai_apps.reports"), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {
        "auc": describe_auc,
        "gaps": describe_gaps,
        "share": lambda value: "" if pd.isna(value) else f"{value:.2f}",
    }
    own = splits[splits.slide_id != ""]
    used = own[own.left_out == ""].groupby("split").agg(patients=("patient", "nunique"), slides=("slide_id", "size"))
    card = templates.get_template("model_card.md").render(
        trained=trained,
        classes=CLASSES[trained["model"]],
        settings={key: value for key, value in settings.items() if value is not None},
        splits=used.itertuples(),
        left_out=own.left_out[own.left_out != ""].value_counts().items(),
        metrics=list(metrics[(metrics.site == "") & ~metrics.variant.str.startswith("fold")].itertuples()),
    )
    write_text(path, card + "\n")
