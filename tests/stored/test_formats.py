"""A bundle that a release wrote loads, and scores the same, in every later one: as it is, and upgraded."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from monai.bundle import run

from builders import snapshot
from monai_apps.bundle.loading import load_model
from monai_apps.bundle.trained import FORMAT_VERSION, TUMORNET_FOLDER, read_trained
from monai_apps.cohort.manifest import read_manifest
from monai_apps.pipeline.batch import predict

RELEASED_FORMATS = [1]
BUNDLES = {"tumornet": "bap1/models/tumornet", "bap1": "bap1", "braf": "braf"}


def assert_as_stored(folder, out):
    for file in (out / "predictions.csv", *(out / f"slide/{name}_tiles.csv" for name in BUNDLES)):
        expected = pd.read_csv(folder / file.name).drop(columns=["reason", "guarantee", "note"], errors="ignore")
        pd.testing.assert_frame_equal(pd.read_csv(file)[expected.columns], expected, atol=2e-3)
    assert pd.read_csv(out / "predictions.csv").status.tolist() == ["ok"] * 3


@pytest.mark.parametrize("version", RELEASED_FORMATS)
def test_stored_bundles_score_as_they_did(version, tmp_path):
    folder = Path(__file__).with_name(f"format{version}")
    predict(
        read_manifest(folder / "manifest.csv"), [load_model(folder / one, "cpu") for one in BUNDLES.values()], tmp_path
    )
    assert_as_stored(folder, tmp_path)


@pytest.mark.parametrize("version", RELEASED_FORMATS)
def test_an_upgraded_bundles_own_config_gives_the_same_rows(melapath, version, tmp_path):
    folder = Path(__file__).with_name(f"format{version}")
    before, manifest = snapshot(folder), folder / "manifest.csv"
    for name, source in BUNDLES.items():
        assert melapath("upgrade", folder / source, "--out", tmp_path / name).status == 0
        run(
            "inference",
            config_file=str(tmp_path / name / "configs/inference.yaml"),
            manifest=manifest,
            output_dir=tmp_path / "new",
        )
        melapath("predict", manifest, "--model", folder / source, "--out", tmp_path / "old")
    assert_as_stored(folder, tmp_path / "new")
    assert (tmp_path / "new/predictions.csv").read_text() == (tmp_path / "old/predictions.csv").read_text()
    assert "older model" in pd.read_csv(tmp_path / "new/predictions.csv").caution[1]
    assert read_trained(tmp_path / "bap1" / TUMORNET_FOLDER).format_version == FORMAT_VERSION
    assert (snapshot(folder), "scanner b" in (tmp_path / "braf/configs/metadata.json").read_text()) == (before, False)


def test_an_upgrade_replaces_no_bundle(melapath, tmp_path):
    old = shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "old")
    before = snapshot(old)
    for out in ("bap1", "braf"):
        assert melapath("upgrade", old / "bap1", "--out", old / out).status == 2
    assert snapshot(old) == before


def test_an_older_tumornet_serves_a_new_training(fit, tiny):
    older = Path(__file__).with_name("format1") / BUNDLES["tumornet"]
    inside = read_trained(fit("braf", **tiny, tumornet=older, independent=True, max_steps=1) / TUMORNET_FOLDER)
    assert (inside.format_version, inside.version) == (FORMAT_VERSION, read_trained(older).version)
