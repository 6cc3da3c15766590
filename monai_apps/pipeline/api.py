"""`monai_apps.load`, for notebooks and scripts."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path

import pandas as pd

from monai_apps.base.errors import UserError
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.inputs import gather_entries
from monai_apps.pipeline.batch import predict
from monai_apps.tracking.registry import model_folder

Name = str | PathLike[str]


class Model:
    """Trained bundles that stay loaded. A mistake raises `monai_apps.UserError`; a slide's fault is in its row."""

    def __init__(self, bundles: Sequence[Name], device: str | None = None) -> None:
        self.models = [load_model(model_folder(str(bundle)), device) for bundle in bundles]

    def __repr__(self) -> str:
        return "; ".join(f"{model.name} {model.version} ({', '.join(model.task.classes)})" for model in self.models)

    def predict(
        self,
        slides: Name | Iterable[Name],
        out: Name | None = None,
        mpp: float | None = None,
        tumor_label: str | None = None,
    ) -> pd.DataFrame:
        """Slide files, folders or manifests, to the rows of predictions.csv. With `out`, all results are written."""
        if isinstance(slides, pd.DataFrame):
            raise UserError("slides are given by their paths; save the table as a manifest, and give that file")
        paths = [Path(path) for path in ([slides] if isinstance(slides, str | PathLike) else slides)]
        if not paths:
            raise UserError("no slides are given; name slide files, a folder of them or a manifest")
        folder = None if out is None else Path(out)
        return predict(gather_entries(paths, mpp=mpp, tumor_label=tumor_label, skip=folder), self.models, folder)
