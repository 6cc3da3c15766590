"""The sweep's own logic. benchmarks/experiments.sh runs every shipped experiment."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pandas as pd
import pytest
from PIL import Image

from monai_apps.bundle.config import shipped_folder
from monai_apps.bundle.trained import read_trained
from monai_apps.evaluation.metrics import read_metrics
from monai_apps.experiments import cohort_size
from monai_apps.experiments.plan import read_plan
from monai_apps.stats.power_law import fit_power_law
from monai_apps.tracking.client import connect

TINY = ["--overlay", "quick", "--set", "tile_px=32", "--set", "tile_um=64", "--set", "max_steps=2"]
TINY += ["--set", "backbone=test_resnet", "--set", "pretrained=false"]
NOTE_THE_CALL = """
import json, os, pathlib, sys

variables = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW")}
pathlib.Path(sys.argv[0] + ".json").write_text(json.dumps([sys.argv[1:], os.getcwd(), variables]))
"""


def parent_of(out):
    return connect().get_run((out / ".mlflow_run").read_text())


@pytest.mark.parametrize(
    "file", sorted((shipped_folder("mlflow") / "experiments").glob("*.yaml")), ids=lambda file: file.stem
)
def test_every_shipped_experiment_names_real_members(file):
    plan = read_plan(file.stem, ["quick"], {"epochs": 1})
    pretrained_sources = {None, *(member.name for member in plan.tumornets)}
    assert all(member.tumornet in pretrained_sources and member.settings["epochs"] == 1 for member in plan.members)


def test_a_sweep_of_tumornets_ends_with_its_table(melapath, tiny, tmp_path):
    (tmp_path / "mine.yaml").write_text("title: Mine\nmodel: tumornet\nmembers:\n  only: {settings: {seed: 1}}\n")
    done = melapath(
        "experiment", tmp_path / "mine.yaml", "--manifest", tiny["manifest"], "--out", tmp_path / "out", *TINY
    )
    assert (done.status, pd.read_csv(tmp_path / "out/table.csv").status.tolist()) == (0, ["finished"])


def test_a_sweep_survives_a_failed_member_and_skips_finished_ones(melapath, edited, tmp_path, monkeypatch):
    fitted_points = []

    def fit_and_record(sizes, aucs):
        fitted_points.append((sizes, aucs))
        return fit_power_law(sizes, aucs)

    monkeypatch.setattr(cohort_size, "fit_power_law", fit_and_record)
    plan, out = tmp_path / "mine.yaml", tmp_path / "out"
    plan.write_text(
        "title: Mine\nmodel: braf\nreport: cohort_size\nmembers:\n  broken: {settings: {backbone: resnet1}}\n"
        + "".join(f"  share-{share}: {{settings: {{train_share: {share}}}}}\n" for share in (0.3, 0.6, 1))
    )
    own = edited(lambda table: table.drop(index=[*range(6, 12), 14, 15, *range(18, 24)]))
    external = edited(lambda table: table[22:], "external.csv")
    command = ["experiment", plan, "--manifest", own, "--external", external, "--out", out, *TINY]
    assert melapath(*command).status == 1
    table = pd.read_csv(out / "table.csv").set_index("member")
    assert table.status.tolist() == ["finished"] * 3 + ["failed"]
    assert table.train_slides[:3].tolist() == [2, 4, 6]
    assert table.external_patients[:3].tolist() == [2] * 3
    assert "resnet1" in (out / "failures.csv").read_text()
    # The law is fitted to the three members that finished, at their own sizes.
    assert pd.read_csv(out / "power_law.csv").target_auc.tolist() == [0.8, 0.9]
    tested = read_metrics(out / "metrics.csv").query("split == 'test' and level == 'patient' and site == ''")
    ((sizes, aucs),) = fitted_points
    assert sizes.tolist() == [2, 4, 6]
    assert aucs == pytest.approx(tested.query("variant == ''").auc.tolist())
    parent, weights = parent_of(out), (out / "share-1/models/model.pt").stat().st_mtime_ns
    assert {"table.csv", "roc.png", "cohort_size.png"} <= {f.path for f in connect().list_artifacts(parent.info.run_id)}
    member = connect().get_run(read_trained(out / "share-1").mlflow_run)
    assert member.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert "external_patient_auc" in member.data.metrics

    plan.write_text(plan.read_text().replace("resnet1}", "test_resnet}"))
    assert melapath(*command).status == 0
    assert (out / "share-1/models/model.pt").stat().st_mtime_ns == weights
    assert (parent_of(out).info.run_id, parent_of(out).info.status) == (parent.info.run_id, "FINISHED")


def member_with(train_slides, auc):
    row = SimpleNamespace(auc=auc, auc_low=auc - 0.1, auc_high=auc + 0.1, no_call=0, failed=0)
    return SimpleNamespace(settings={"train_slides": train_slides}, note="", row=lambda *_: row)


@pytest.mark.parametrize(
    ("sizes", "exponent", "slides", "bases"),
    [
        # 0.5 n^0.1 reaches 0.8 at 1.6^10 = 109.95 slides, and 0.9 at 1.8^10 = 357.05.
        ((20, 60, 200), 0.1, [110, 358], ["within the measured range", "extrapolation, not a measurement"]),
        ((20, 60, 200), -0.1, [], ["no answer: the AUC does not rise with the cohort, or hardly"] * 2),
        ((20, 200), 0.1, [], ["no answer: a fit takes 3 different sizes"] * 2),
    ],
)
def test_the_power_law_gives_the_cohort_that_an_auc_takes_and_says_on_what_basis(
    tmp_path, sizes, exponent, slides, bases
):
    cohort_size.write_cohort_size_report(tmp_path, [member_with(size, 0.5 * size**exponent) for size in sizes], [])
    table = pd.read_csv(tmp_path / "power_law.csv")
    assert table.training_slides.dropna().tolist() == slides
    assert table.basis.tolist() == bases


def test_mlflow_run_ends_with_the_bap1_papers_tables(melapath, edited, tmp_path, monkeypatch):
    """The real `mlflow run` starts a stand-in that notes its call. That call is then made in this process."""
    manifest = edited(lambda table: table.drop(index=[*range(4, 16), *range(20, 24)]))
    (tmp_path / "small.yaml").write_text("title: Small\nmodel: bap1\nreport: bap1\nmembers: {256um: {}}\n")
    options = " ".join([*TINY, "--set", "folds=2"])
    parameters = [f"-Pexperiment={tmp_path / 'small.yaml'}", f"-Pmanifest={manifest}", f"-Poptions={options}"]
    command = ["mlflow", "run", shipped_folder("mlflow"), "--env-manager", "local", *parameters]
    (tmp_path / "melapath").write_text(f"#!{sys.executable}\n{NOTE_THE_CALL}")
    (tmp_path / "melapath").chmod(0o755)
    environment = {"MLFLOW_DISABLE_TELEMETRY": "true", "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | environment)

    words, folder, variables = json.loads((tmp_path / "melapath.json").read_text())
    monkeypatch.chdir(folder)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert melapath(*words).status == 0
    (out,) = (file.parent for file in tmp_path.rglob("table6.csv"))
    assert parent_of(out).info.run_id == variables["MLFLOW_RUN_ID"]
    table = pd.read_csv(out / "table6.csv")
    assert table.fold.tolist() == ["fold0", "fold1", "ensemble"] * 2
    assert table.n.tolist() == [4] * 6
    uploaded = {file.path for file in connect().list_artifacts(parent_of(out).info.run_id)}
    assert {"table3.csv", "table4.csv", "table5.csv", "table6.csv", "figure5.png"} <= uploaded
    assert "figure5_with_slides.png" not in uploaded
    assert Image.open(out / "figure5_with_slides.png").width > Image.open(out / "figure5.png").width
