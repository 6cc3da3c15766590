"""What release 0.2.0 stored opens whole, and takes more slides. `make.py` wrote `format2/` at commit 2c23a9f."""

import shutil
from pathlib import Path

import h5py
import pandas as pd
import pytest
from monai.bundle import run

import monai_apps
from builders import snapshot
from monai_apps.results.earlier import replaced_answers
from monai_apps.results.folder import RESULTS
from monai_apps.results.record_folder import RecordFolder

STORED = Path(__file__).with_name("format2")
NEW_SLIDE = Path(__file__).with_name("format1") / "slide.tif"
ON_PIXELS = ["tumornet", "paper", "attention", "three_classes", "fused"]
ON_FEATURES = ["imported", "recalibrated", "screen"]


def manifest_for(name):
    return STORED / ("slides/manifest.csv" if name in ON_PIXELS else "new-bags/cohort.csv")


def assert_same_table(found, stored):
    """Every stored cell must come back. Numbers may move in their last digits on another processor."""
    expected = pd.read_csv(stored, dtype={"model_version": str})
    table = pd.read_csv(found, dtype={"model_version": str})
    pd.testing.assert_frame_equal(table[expected.columns], expected, atol=2e-3)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A copy of all that was stored, as the working folder."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "lab"))
    return Path.cwd()


@pytest.mark.parametrize("name", ON_PIXELS + ON_FEATURES)
def test_a_stored_bundle_gives_its_scores_calls_and_version(name, tmp_path):
    monai_apps.load(STORED / "bundles" / name, device="cpu").predict(manifest_for(name), out=tmp_path)
    tables = list((STORED / "answers" / name).rglob("*.csv"))
    assert len(tables) == (4 if name in ON_PIXELS else 2)
    for table in tables:
        assert_same_table(tmp_path / table.relative_to(STORED / "answers" / name), table)


@pytest.mark.parametrize("name", ["paper", "imported"])
def test_a_stored_bundles_own_config_runs(name, tmp_path):
    config = STORED / "bundles" / name / "configs/inference.yaml"
    run("inference", config_file=str(config), manifest=manifest_for(name), output_dir=tmp_path)
    assert_same_table(tmp_path / "predictions.csv", STORED / "answers" / name / "predictions.csv")


def test_stored_results_keep_every_row_and_file_when_a_slide_is_added(melapath, lab):
    before = snapshot(lab / "results/a")
    assert melapath("predict", NEW_SLIDE, "--model", "bundles/paper", "--out", "results").status == 0
    for table in ("predictions.csv", "patients.csv", "corrections.csv"):
        stored = pd.read_csv(STORED / "results" / table, dtype=str)
        pd.testing.assert_frame_equal(pd.read_csv(f"results/{table}", dtype=str)[stored.columns][: len(stored)], stored)
    assert pd.read_csv("results/predictions.csv").slide_id.iloc[-1] == "slide"
    shown = {name: content for name, content in before.items() if not name.name.startswith(".")}
    assert snapshot(lab / "results/a").items() >= shown.items()


def test_a_stored_correction_still_holds_when_its_slide_is_scored_again(melapath, lab):
    assert melapath("predict", "slides/manifest.csv", "--model", "bundles/paper", "--out", "results").status == 0
    for table in ("predictions.csv", "a/bap1_tiles.csv"):
        assert_same_table(lab / "results" / table, STORED / "results" / table)
    # On another processor the last digits may move, and then the replaced answers follow.
    earlier = pd.read_csv(STORED / "results/a/earlier.csv", dtype=str)
    found = pd.read_csv("results/a/earlier.csv", dtype=str)
    pd.testing.assert_frame_equal(found[earlier.columns][: len(earlier)], earlier)
    report = (lab / "results/a/report.html").read_text()
    assert "Before the tumour was outlined anew" in report
    assert "(probability of BAP1 lost 81%), from 0.10 mm² of tumour (24 tiles, found by TumorNet)" in report


def test_stored_features_take_another_slide_and_serve_the_stored_head(melapath, lab):
    words = ["--backbone", "encoder", "--tile-um", "64", "--tile-px", "32", "--out", "features"]
    assert melapath("features", NEW_SLIDE, *words).status == 0
    assert pd.read_csv("features/cohort.csv").slide_id.tolist() == ["a", "b", "slide"]
    assert (lab / "features/a.h5").read_bytes() == (STORED / "features/a.h5").read_bytes()
    with h5py.File("features/slide.h5") as new, h5py.File("features/a.h5") as old:
        assert new["features"].attrs["melapath_checksum"] == old["features"].attrs["melapath_checksum"]

    from_features = monai_apps.load("bundles/attention", device="cpu").predict("features/cohort.csv")
    from_pixels = pd.read_csv("answers/attention/predictions.csv")
    assert from_features.score[:2].tolist() == pytest.approx(from_pixels.score.tolist(), abs=2e-3)


def add_a_slide(melapath):
    done = melapath("predict", NEW_SLIDE, "--model", "bundles/paper", "--out", "results")
    assert done.status == 0, done.err
    return pd.read_csv("results/predictions.csv").slide_id.tolist()


def test_a_table_that_is_put_back_keeps_the_rows_of_an_archived_slide(melapath, lab):
    shutil.rmtree("results/b")
    assert "b" in add_a_slide(melapath)
    Path("results/predictions.csv").rename("kept.csv")
    assert "b" not in add_a_slide(melapath)
    Path("kept.csv").replace("results/predictions.csv")
    assert "b" in add_a_slide(melapath)


def test_a_users_column_of_comments_stops_neither_the_viewer_nor_other_slides(melapath, lab):
    def comment_on(table):
        pd.read_csv(table, dtype=str).assign(comment="looks right").to_csv(table, index=False)
        return Path(table).read_bytes()

    commented = comment_on("results/a/earlier.csv")
    table = Path("results/predictions.csv").read_bytes()
    comment_on("results/predictions.csv")
    folder = RecordFolder(lab / "results", RESULTS)
    assert next(iter(folder.listed)) == "a" and replaced_answers(folder.history("a"))
    Path("results/predictions.csv").write_bytes(table)
    assert "slide" in add_a_slide(melapath)
    assert Path("results/a/earlier.csv").read_bytes() == commented


def test_records_are_converted_even_where_the_table_was_deleted(melapath, lab):
    Path("results/predictions.csv").unlink()
    assert {"a", "b", "slide"} <= set(add_a_slide(melapath))
    for file in Path("results").glob("*/.answers.json"):
        file.unlink()
    assert {"a", "b", "slide"} <= set(add_a_slide(melapath))
