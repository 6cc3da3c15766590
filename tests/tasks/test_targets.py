"""Any column as the target, with two classes or more."""

import json

import highdicom as hd
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from dicom_builder import write_dicom_slide
from monai_apps.base.errors import UserError
from monai_apps.bundle.trained import read_trained
from monai_apps.bundle.values import class_names
from monai_apps.evaluation.metrics import overall, read_metrics
from monai_apps.tasks.catalog import BRAF, task_named
from monai_apps.tracking.client import connect
from monai_apps.training.cohort import TrainingCohort

CLASSES = ["GNAQ", "GNA11", "none found"]
COLUMNS = [f"probability_{name}" for name in CLASSES]


def test_three_planted_classes_are_found_and_judged_one_against_the_rest(three_classes, drivers):
    rows = pd.read_csv(three_classes / "eval/predictions.csv").query("split == 'test'")
    truth = pd.read_csv(drivers).query("split == 'test'")["Driver gene"].replace("gna11", "GNA11").to_numpy()
    metrics = read_metrics(three_classes / "eval/metrics.csv")
    aucs = (
        metrics.query("split == 'test' and level == 'patient' and variant == '' and site == ''").set_index("class").auc
    )
    expected = [roc_auc_score(truth == name, rows[column]) for name, column in zip(CLASSES, COLUMNS, strict=True)]
    assert aucs[[*CLASSES, ""]].tolist() == pytest.approx([*expected, np.mean(expected)])
    assert aucs[""] >= 0.9
    called = rows[rows.call != "indeterminate"]
    assert (called.call == truth[rows.call != "indeterminate"]).sum() >= 6
    assert called.probability.tolist() == [row[f"probability_{row['call']}"] for row in called.to_dict("records")]
    assert rows[COLUMNS].sum(axis=1).to_numpy() == pytest.approx(1, abs=1e-5)
    assert set(overall(metrics).variant) >= {"independent", "fold0", "fold1_independent"}
    run = connect().get_run(read_trained(three_classes).mlflow_run).data
    assert (run.tags["model"], run.params["classes"]) == ("Driver_gene", "GNAQ, GNA11, none found")
    assert run.metrics["test_patient_auc_none_found"] == pytest.approx(expected[2])


def test_its_name_and_classes_stand_in_every_result_beside_a_model_of_two(
    melapath, three_classes, braf, pixels, tmp_path
):
    write_dicom_slide(tmp_path / "a", pixels, 0.5)
    (tmp_path / "m.csv").write_text("slide,patient,driver gene,braf\na,A,gnaq,mutant\n")
    for model in (three_classes, braf):
        assert melapath("predict", tmp_path / "m.csv", "--model", model, "--out", tmp_path / "out").status == 0
    rows, patients = (pd.read_csv(tmp_path / "out" / name) for name in ("predictions.csv", "patients.csv"))
    assert (rows.model.tolist(), rows.call.tolist()) == (["Driver_gene", "braf"], ["GNAQ", "mutant"])
    pd.testing.assert_frame_equal(patients[["call", "probability", *COLUMNS]], rows[["call", "probability", *COLUMNS]])
    folder, tiles = tmp_path / "out/a", pd.read_csv(tmp_path / "out/a/Driver_gene_tiles.csv")
    assert tiles.probability.equals(tiles.probability_GNAQ)
    assert all(
        text in (folder / "report.html").read_text() for text in ("Predicted: Driver gene GNAQ", "of none found")
    )
    measured = json.loads((folder / "Driver_gene.geojson").read_text())["features"][0]["properties"]["measurements"]
    assert list(measured.values()) == tiles[COLUMNS].iloc[0].tolist()
    (group,) = hd.sr.srread(folder / "Driver_gene_sr.dcm").content.get_planar_roi_measurement_groups()
    assert [one.value for one in group.get_measurements()][:3] == rows[COLUMNS].iloc[0].tolist()
    assert [one.value.meaning for one in group.get_qualitative_evaluations()] == ["ok", "GNAQ"]
    said = melapath(
        "evaluate", tmp_path / "out/predictions.csv", "--manifest", tmp_path / "m.csv", "--out", tmp_path / "e"
    )
    assert (said.status, "no mean AUC" in said.out, (tmp_path / "e/Driver_gene_roc.png").is_file()) == (0, True, True)


def test_the_other_commands_take_three_classes_or_say_that_they_do_not(
    melapath, three_classes, drivers, case, tmp_path
):
    out = ["--out", tmp_path / "out"]
    assert melapath("explain", case.slide, "--model", three_classes, *out, "--tiles", 1, "--steps", 2).status == 0
    assert melapath("compare", three_classes, read_trained(three_classes).mlflow_run, *out).status == 0
    assert pd.read_csv(tmp_path / "out/paired_tests.csv").p.tolist()[0] == 1
    assert (
        "two classes"
        in melapath("fuse", "--model", three_classes, "--manifest", drivers, "--columns", "site", *out).err
    )


def test_melapath_train_on_a_column_of_ones_own(melapath, tiny, tumornet, edited, tmp_path):
    """With the finding first in the alphabet, and values as a spreadsheet leaves them."""
    manifest = edited(
        lambda table: table.assign(
            NRAS=table.braf.map({"mutant": "0.0", "wildtype": "1"}),
            age=range(24),
            split=["train"] * 8 + ["val"] * 8 + ["test"] * 8,
        )
    )
    keys = {key: value for key, value in tiny.items() if key != "manifest"} | {"max_steps": 1, "target": "NRAS"}
    words = ["train", "braf", "--manifest", manifest, "--out", tmp_path / "runs#1", "--overlay", "quick"]
    words += [word for key, value in keys.items() for word in ("--set", f"{key}={value}")]
    assert "holds 1 (12), 0.0 (12); give its classes" in melapath(*words).err
    assert "row 3: NRAS '0.0' is not understood" in melapath(*words, "--set", "classes=1,2").err
    assert melapath(*words, "--set", "classes=1,0").status == 0
    fuse = ["fuse", "--model", tmp_path / "runs#1", "--manifest", manifest, "--out", tmp_path / "fused", "--columns"]
    assert "no clinical column 'nras'" in melapath(*fuse, "nras").err
    assert (said := melapath(*fuse, "age")).status == 0, said.err
    for name in ("runs#1", "fused"):
        rows = pd.read_csv(tmp_path / name / "eval/predictions.csv", dtype={"call": str})
        assert rows.call.tolist() == np.where(rows.probability >= rows.threshold, "0", "1").tolist()
        assert set(read_metrics(tmp_path / name / "eval/metrics.csv").model) == {"NRAS"}
    melapath("package", "--model", tmp_path / "fused", "--model", tumornet, "--out", tmp_path / "p", "--no-image")
    assert (tmp_path / "p/models/NRAS/models/model.pt").is_file()


def test_a_built_in_column_takes_other_classes_and_a_rare_class_reaches_every_split(edited):
    alleles = ["V600K"] * 3 + ["V600E"] * 9 + ["unclear"] * 12
    manifest = edited(lambda table: table.drop(columns=["split", "bap1"]).assign(braf=alleles))
    cohort = TrainingCohort("BRAF", str(manifest), ["unclear", "V600E", "V600K"])
    assert {case.split for case in cohort.entries if case.labels["braf"] == "V600K"} == {"train", "val", "test"}
    assert task_named("BRAF", ["Wildtype", "mutant"]) == BRAF


@pytest.mark.parametrize("given", ["no,yes", "[no, yes]", "['no','yes']", [False, True], ["no ", "yes"]])
def test_classes_as_they_are_typed(given):
    target = task_named("relapse", class_names(given))
    assert [target.parse(cell) for cell in ("No", "TRUE", "yes", "NA", "")] == ["no", "yes", "yes", None, None]


@pytest.mark.parametrize(
    ("name", "classes"),
    [("a", "x"), ("a", "x,X"), ("a", "x,indeterminate"), ("a", "x,$1"), ("a", "x,"), ("report", "x,y"), ("..", "x,y")],
)
def test_a_name_that_would_be_taken_for_something_else_is_refused(name, classes):
    with pytest.raises(UserError):
        task_named(name, classes.split(","))
