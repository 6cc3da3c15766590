import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from builders import snapshot
from monai_apps.base.errors import NoCall, UserError
from monai_apps.bundle.loading import load_model
from monai_apps.bundle.trained import read_trained
from monai_apps.cohort.manifest import read_manifest
from monai_apps.output.files import write_text
from monai_apps.planning.fusion import usable_slides
from monai_apps.stats.fusion import DesignMatrix
from monai_apps.tracking.client import connect
from monai_apps.tracking.registry import model_folder

STORED = Path(__file__).parents[1] / "stored/format1"
LABELS, WEIGHTS = np.arange(12) % 2, np.ones(12)
TABLE = pd.DataFrame({"age": [f"{50 + 9 * (n % 2) + n},5" for n in range(12)], "sex": ["F", "f", "M"] * 4})


def test_a_fused_bundle_of_the_release_keeps_the_papers_nuclei():
    assert load_model(STORED / "braf").segmenter.name == "paper"


def test_the_stored_fusion_is_scikit_learns():
    design = DesignMatrix(TABLE)
    expected = LogisticRegression().fit(design.matrix, LABELS).predict_proba(design.matrix)[:, 1]
    assert [design.fit(LABELS, WEIGHTS).score(row) for row in TABLE.to_dict("records")] == pytest.approx(expected)
    assert (design.numbers["age"][0], design.categories) == (60.5, {"sex": ["f", "m"]})


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"age": "NA"}, "no value for age"),
        ({"age": "21900"}, "unlike anything"),
        ({"sex": "W"}, "none of the 2 values"),
    ],
)
def test_a_value_that_training_did_not_hold_gives_no_call(facts, reason):
    with pytest.raises(NoCall, match=reason):
        DesignMatrix(TABLE).fit(LABELS, WEIGHTS).score({"age": "60", "sex": "f"} | facts)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([">89", *"12345678901"], "and also '>89'"),
        (["1,200", *"12345678901"], "two ways"),
        (list("abcdefghijkl"), "12 different"),
    ],
)
def test_an_unclear_column_is_refused(cells, message):
    with pytest.raises(UserError, match=message):
        DesignMatrix(pd.DataFrame({"age": cells}))


def test_only_patients_that_the_network_held_out_are_used(braf, bap1, cohort):
    cases = read_manifest(cohort)
    assert [case.patient for case, _ in usable_slides(braf, cases, False)] == [case.patient for case in cases[12:]]
    folds = pd.read_csv(bap1 / "eval/splits.csv").fold[:16].tolist()
    assert [fold for _, fold in usable_slides(bap1, cases, False)] == [*folds, *[None] * 8]


def test_a_clinical_signal_lifts_a_blind_image_model(melapath, untaught, edited, tmp_path):
    def with_age(table):
        return table.assign(Age=np.where(table.braf == "mutant", 45, 70) + np.arange(24) % 5)

    fused = tmp_path / "fused"
    assert (
        melapath(
            "fuse", "--model", untaught, "--manifest", edited(with_age), "--columns", "age,site", "--out", fused
        ).status
        == 0
    )
    metrics = pd.read_csv(fused / "eval/metrics.csv", keep_default_na=False).query("level == 'patient' and site == ''")
    aucs = metrics[metrics.split == "test"].set_index("variant").auc.astype(float)
    assert (aucs[""], aucs["clinical"], len(aucs)) == (1, 1, 3)
    assert len(pd.read_csv(fused / "eval/paired_tests.csv").query("split == 'test'")) == 3

    new = edited(lambda table: with_age(table)[-3:].assign(Age=[None, 72, 48]), "new.csv")
    assert melapath("predict", new, "--model", fused, "--out", tmp_path / "out").status == 0
    rows = pd.read_csv(tmp_path / "out/predictions.csv")
    assert (rows.status[0], *rows.call[1:]) == ("no_call", "wildtype", "mutant")
    assert rows.probability[2] == pd.read_csv(fused / "eval/predictions.csv").probability.iloc[-1]
    again = melapath("fuse", "--model", untaught, "--manifest", edited(with_age), "--columns", "age", "--out", fused)
    assert (again.status, "would be overwritten" in again.err) == (2, True)


def test_a_bad_column_is_found_before_any_slide_is_scored(melapath, untaught, edited, tmp_path, monkeypatch):
    monkeypatch.setattr("monai_apps.study.fuse.score_slide", None)
    for ages, message in (
        ([*range(12), ">89", *range(11)], "and also '>89'"),
        ([50] * 3 + [None] * 21, "only 0 and 0"),
    ):
        manifest = edited(lambda table, ages=ages: table.assign(age=ages))
        result = melapath(
            "fuse", "--model", untaught, "--manifest", manifest, "--columns", "age", "--out", tmp_path / "out"
        )
        assert message in result.err
    assert not (tmp_path / "out").exists()


def test_no_name_and_no_folder_reaches_mlflow_the_registry_or_a_package(
    melapath, fit, tiny, tumornet, edited, tmp_path
):
    def with_surgeon(table):
        surgeons = np.where(table.braf == "mutant", "Dr Okafor", "Dr Lindqvist")
        return table.assign(surgeon=surgeons, site=surgeons)

    manifest, fused, sent = edited(with_surgeon, "Okafor's cases/m.csv"), tmp_path / "fused", tmp_path / "sent"
    image = fit(
        "braf",
        manifest.parent / "image",
        **tiny | {"manifest": edited(lambda t: t.loc[[0, 1, 2, 3, 12, 15]], "Okafor's cases/few.csv")},
        max_steps=1,
    )
    assert (
        melapath("fuse", "--model", image, "--manifest", manifest, "--columns", "surgeon,site", "--out", fused).status
        == 0
    )
    client = connect()
    for bundle in (image, fused):
        run = read_trained(bundle).mlflow_run
        write_text(sent / run / "data.txt", str(client.get_run(run).data))
        client.download_artifacts(run, "", str(sent / run))
    for name, bundle in (("image", image), ("fused", fused), ("stored", STORED / "braf")):
        melapath("publish", bundle, "--name", f"private-{name}")
        shutil.copytree(model_folder(f"models:/private-{name}@champion"), sent / "registry" / name)
        assert (
            melapath("package", "--model", bundle, "--model", tumornet, "--out", sent / name, "--no-image").status == 0
        )
    files = {name: data.lower() for name, data in snapshot(sent).items() if "app" not in name.parts}
    assert [name for name, data in files.items() if b"okafor" in data or b"lindqvist" in data] == []
    assert [name for name, data in files.items() if "stored" in name.parts and b"scanner b" in data] == []
    assert "dr okafor" in (fused / "eval/categories.csv").read_text()

    # The values are still recognised.
    melapath(
        "predict",
        edited(lambda table: with_surgeon(table)[-2:]),
        "--model",
        sent / "fused/models/braf",
        "--out",
        tmp_path,
    )
    assert pd.read_csv(tmp_path / "predictions.csv").call.tolist() == ["wildtype", "mutant"]
    melapath("predict", STORED / "manifest.csv", "--model", sent / "registry/stored", "--out", tmp_path / "stored")
    expected = pd.read_csv(STORED / "predictions.csv").probability[2]
    assert pd.read_csv(tmp_path / "stored/predictions.csv").probability.item() == pytest.approx(expected, abs=2e-3)


def test_a_fusion_of_a_studys_model_is_not_said_to_be_chance(melapath, on_features, bags, tmp_path):
    words = ["--model", on_features, "--manifest", bags, "--columns", "age", "--out", tmp_path / "fused"]
    assert melapath("fuse", *words).status == 0
    assert pd.read_csv(tmp_path / "fused/eval/predictions.csv").caution.isna().all()
