import os
import shutil

import pandas as pd
import pytest

from monai_apps.bundle.trained import read_trained
from monai_apps.cohort.manifest import read_manifest
from monai_apps.stats.auc import paired_delong
from monai_apps.tracking.client import connect
from monai_apps.tracking.registry import model_folder


@pytest.fixture
def weak(braf, tmp_path_factory):
    """The results of a rival on the same patients: other scores, worse in validation, and perfect in test."""
    folder = tmp_path_factory.mktemp("weak")
    results = shutil.copytree(braf / "eval", folder / "eval")
    for name in ("predictions.csv", "paired_scores.csv"):
        scores = pd.read_csv(results / name, dtype={"patients": str})
        scores.assign(probability=(2 * scores.probability - 1).abs()).to_csv(results / name, index=False)
    metrics = pd.read_csv(results / "metrics.csv")
    metrics.assign(auc=(metrics.split == "test").astype(float)).to_csv(results / "metrics.csv", index=False)
    return folder


def test_compare_ranks_on_validation_and_pairs_patients(melapath, weak, braf, cohort, tmp_path):
    result = melapath("compare", weak, read_trained(braf).mlflow_run, "--out", tmp_path)
    assert result.status == 0
    assert pd.read_csv(tmp_path / "ranking.csv").run.tolist() == ["braf", str(weak)]
    tested = [pd.read_csv(one / "eval/predictions.csv").query("split == 'test'") for one in (braf, weak)]
    labels = (pd.read_csv(cohort).query("split == 'test'").braf == "mutant").to_numpy(int)
    expected = paired_delong(labels, *(table.probability.to_numpy() for table in tested))
    (row,) = pd.read_csv(tmp_path / "paired_tests.csv").query("split == 'test'").itertuples()
    assert expected.difference != 0
    assert (row.patients, row.auc_difference) == pytest.approx((8, expected.difference))
    assert row.p == pytest.approx(expected.p or float("nan"), nan_ok=True)


def test_separate_trainings_on_one_cohort_are_paired(melapath, untaught, frozen, tmp_path):
    result = melapath("compare", untaught, frozen, "--out", tmp_path)
    assert result.status == 0 and "not validated on the same patients" not in result.out
    assert pd.read_csv(tmp_path / "paired_tests.csv").query("split == 'test'").patients.tolist() == [2]


def test_compare_says_when_the_patients_differ(melapath, untaught, braf, bap1, tmp_path):
    result = melapath("compare", braf, untaught, "--out", tmp_path)
    assert "not validated on the same patients" in result.out
    assert pd.read_csv(tmp_path / "paired_tests.csv").p.isna().all()
    assert "predict different things" in melapath("compare", braf, bap1, "--out", tmp_path).err


def test_an_alias_works_where_a_folder_does(melapath, braf, cohort, tmp_path):
    case = read_manifest(cohort)[-1]
    assert "models:/braf@champion is version" in melapath("publish", braf, "--alias", "champion").out
    assert melapath("predict", case.slide, "--model", "models:/braf@champion", "--out", tmp_path).status == 0
    expected = pd.read_csv(braf / "eval/predictions.csv").probability.iloc[-1]
    assert pd.read_csv(tmp_path / "predictions.csv").probability.item() == expected
    assert not (model_folder("models:/braf@champion") / "eval").exists()
    result = melapath("predict", case.slide, "--model", "models:/braf@nobody", "--out", tmp_path)
    assert (result.status, "not in the registry" in result.err) == (2, True)


def test_ui_links_to_the_runs_and_listens_on_this_machine_only(melapath, untaught, monkeypatch):
    started = []
    monkeypatch.setattr(os, "execve", lambda _, words, environment: started.extend(words))
    experiment = connect().get_run(read_trained(untaught).mlflow_run).info.experiment_id
    assert f"http://127.0.0.1:5123/#/experiments/{experiment}/runs" in melapath("ui", "--port", 5123).err
    assert "--host 127.0.0.1 --port 5123" in " ".join(started)
