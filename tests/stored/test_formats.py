"""A bundle that a release wrote loads, and scores the same, in every later one."""

from pathlib import Path

import pandas as pd
import pytest

from monai_apps.cohort.manifest import read_manifest
from monai_apps.inference.batch import predict
from monai_apps.inference.bundle import load_model

RELEASED_FORMATS = [1]


@pytest.mark.parametrize("version", RELEASED_FORMATS)
def test_stored_bundles_score_as_they_did(version, tmp_path):
    folder = Path(__file__).with_name(f"format{version}")
    models = [load_model(folder / name, "cpu") for name in ("bap1/models/tumornet", "bap1", "braf")]
    predict(read_manifest(folder / "manifest.csv"), models, tmp_path)
    for file in (tmp_path / "predictions.csv", *(tmp_path / f"slide/{model.name}_tiles.csv" for model in models)):
        expected = pd.read_csv(folder / file.name).drop(columns=["reason", "guarantee", "note"], errors="ignore")
        pd.testing.assert_frame_equal(pd.read_csv(file)[expected.columns], expected, atol=2e-3)
    assert pd.read_csv(tmp_path / "predictions.csv").status.tolist() == ["ok"] * 3
