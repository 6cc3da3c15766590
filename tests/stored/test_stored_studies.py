"""The command that made a study or a training in release 0.2.0 knows its folder again, and no other command does."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml

from builders import snapshot
from monai_apps.bundle.overlays import parse_settings
from monai_apps.training.launch import checked_settings
from monai_apps.training.release_0_2 import has_same_scripts, settings_as_released

STORED = Path(__file__).with_name("format2")
OLD_FOUNDATION = str(Path(__file__).with_name("recipes_0_2") / "foundation.yaml")
# STUDY in make.py, and the training that was its last step.
STUDY = "crossval bags/cohort.csv --target nras --classes wildtype,mutant --folds 2 --set folds=2 --out study"
LAST_TRAINING = (
    "--manifest bags/cohort.csv --out study/model --set target=nras --set classes=wildtype,mutant --set folds=2 "
    "--set study_splits=study/folds/all/splits.csv"
)


@pytest.fixture(autouse=True)
def lab(tmp_path, monkeypatch):
    """A copy of the stored study and of its data, as the working folder. Any training there fails the test."""
    for name in ("study", "bags"):
        shutil.copytree(STORED / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("monai_apps.training.stage.Stage.run")


def test_a_stored_study_takes_another_question_with_no_training(melapath):
    done = melapath(*STUDY.split(), "--by", "age")
    assert done.status == 0, done.err
    for table in ("predictions.csv", "patients.csv", "metrics.csv", "thresholds.csv"):
        stored = pd.read_csv(STORED / "study" / table)
        again = pd.read_csv(f"study/{table}")[stored.columns]
        if table == "metrics.csv":  # An interval that reached 1 is now wider, and needs no note.
            assert (again.auc_low <= stored.auc_low).all()
            again, stored = (rows.drop(columns=["auc_low", "note"]) for rows in (again, stored))
        pd.testing.assert_frame_equal(again, stored)
    assert len(pd.read_csv("study/subgroups.csv")) > 1
    for file in ("configs/metadata.json", "models/head.pt"):
        assert Path("study/model", file).read_bytes() == (STORED / "study/model" / file).read_bytes()


@pytest.mark.parametrize(
    "change", ["--set epochs=19", "--seed 1", "--repeats 2", "--set loss#balance=null", "label", "features"]
)
def test_a_stored_study_refuses_other_settings_or_data(melapath, change):
    manifest = Path("bags/cohort.csv")
    if change == "label":
        manifest.write_text(manifest.read_text().replace("wildtype", "mutant", 1))
    if change == "features":
        shutil.copy(STORED / "new-bags/new-bags-00.h5", "bags/bags-00.h5")
    Path("study/.melapath.lock").touch()  # Every run leaves this.
    before = snapshot(Path("study"))
    refused = melapath(*STUDY.split(), *(change.split() if change.startswith("--") else []))
    assert (refused.status, "other settings or data" in refused.err) == (2, True)
    assert snapshot(Path("study")) == before


@pytest.mark.parametrize("overlay", ["foundation", OLD_FOUNDATION], ids=["shipped", "a copy of the old one"])
def test_a_stored_training_is_finished_for_its_own_command_alone(melapath, overlay):
    words = ["train", "braf", "--overlay", overlay, *LAST_TRAINING.split()]
    done = melapath(*words)
    assert (done.status, "already holds this training" in done.err) == (0, True), done.err
    refused = melapath(*words, "--set", "epochs=19")
    assert (refused.status, "trained with other settings" in refused.err) == (2, True)


SMALL_NETWORK = "backbone=resnet10t pretrained=false learning_rate=0.01 network_def#channels=[8,8,8,8] "
SMALL_NETWORK += "network_def#stem_width=8 network_def#stem_type=deep"
IN_TUMOR = "tumornet=tumornet error_rate=0.25 tumor_cover=0.5"
IN_FOLDS = f"{SMALL_NETWORK} {IN_TUMOR} folds=2"


@pytest.mark.parametrize(
    ("name", "bundle", "overlay", "keys"),
    [
        ("tumornet", "tumornet", "quick", SMALL_NETWORK),
        (
            "paper",
            "bap1",
            "quick",
            f"{IN_FOLDS} head_def#channels=[4,8] stain_normalization=true",
        ),
        ("three_classes", "braf", "quick", f"{IN_FOLDS} target=driver classes=GNAQ,GNA11,none"),
        ("attention", "braf", "foundation", f"{IN_TUMOR} backbone=encoder"),
        ("attention", "braf", OLD_FOUNDATION, f"{IN_TUMOR} backbone=encoder"),
    ],
    ids=["tumornet", "paper", "three classes", "attention", "attention, by the old overlay"],
)
def test_todays_recipes_lead_back_to_the_configs_that_ran(name, bundle, overlay, keys):
    """These are TRAININGS in make.py. Their slides are not stored, so only the digests' settings can be compared."""
    settings = parse_settings(f"tile_um=64 tile_px=32 epochs=8 {keys}".split(), taken=[])
    today = checked_settings(bundle, [overlay], settings | {"manifest": STORED / "slides/manifest.csv"}).config
    ran = yaml.safe_load((STORED / "bundles" / name / "configs/train.yaml").read_bytes())
    assert settings_as_released(today) == settings_as_released(ran)


def test_an_old_digest_holds_only_with_the_scripts_that_were_stored(tmp_path):
    config = {"tiles": {"_target_": "scripts.steps.Step"}}
    for root in ("recipe", "trained"):
        (tmp_path / root / "scripts").mkdir(parents=True)
        (tmp_path / root / "scripts/steps.py").write_text("Step = 1")
    assert has_same_scripts(config, tmp_path / "recipe", tmp_path / "trained")
    (tmp_path / "recipe/scripts/steps.py").write_text("Step = 2")
    assert not has_same_scripts(config, tmp_path / "recipe", tmp_path / "trained")
