"""Folders that release 0.1.0 wrote, as `make_release_folders.py` stored them. It kept no ledger."""

import json
import re
import shutil
import tarfile
from pathlib import Path
from uuid import uuid4

import pandas as pd
import pytest
from mlflow.entities import Metric, Param, RunTag
from stored.make_release_folders import ARCHIVE, COMMANDS, TRAINING

from builders import rectangle, snapshot
from monai_apps.cohort.inputs import gather_entries
from monai_apps.output.ledger import Ledger
from monai_apps.tracking.runs import Run
from monai_apps.viewer.results import ViewedResults
from monai_apps.viewer.server import Viewer

BAP1, TUMORNET = "model", "model/models/tumornet"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    assert not list(folder.rglob(".melapath.written"))
    return folder


def log_the_releases_run(folder):
    """Put the run of the stored training into this session's MLflow, as the release logged it, and return its name."""
    name = f"release-{uuid4().hex}"  # The database may be kept between test runs.
    run = Run.start(name)
    logged = json.loads((folder / "run.json").read_bytes())
    run.client.log_batch(
        run.id,
        metrics=[Metric(key, value, 0, 0) for key, value in logged["metrics"].items()],
        params=[Param(key, value) for key, value in logged["params"].items()],
        tags=[RunTag(key, value) for key, value in logged["tags"].items()],
    )
    run.client.log_artifacts(run.id, folder / "artifacts")
    run.end("FINISHED")
    return name


def unknown_files(folder):
    ledger = Ledger(folder)
    names = [name for name in snapshot(folder) if name.name != ".melapath.lock"]
    return [name.as_posix() for name in names if not ledger.is_unchanged(folder / name)]


@pytest.fixture
def folder(written, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(written, tmp_path / "copy"))
    return Path.cwd()


# These two cannot be run into their old folders: a manifest is the user's, and an old training is not trained again.
@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in ("manifest", "experiment")])
def test_each_command_knows_its_folder_and_a_stranger_in_it(melapath, folder, name):
    files = [folder / name / file for file in snapshot(folder / name) if file.name != ".melapath.lock"]
    assert unknown_files(folder / name) == []
    table = next(file for file in files if file.suffix in (".csv", ".yaml"))
    own = table.read_bytes()
    table.write_text("slide,note\nmine,mine\n")
    assert melapath(name, *COMMANDS[name], "--out", name).status == 2
    table.write_bytes(own)
    assert melapath(name, *COMMANDS[name], "--out", name).status == 0


def test_its_other_folders_are_known_but_for_the_manifest_and_the_finished_bundles(written):
    assert unknown_files(written / "manifest") == ["cohort.csv"]
    assert {name.partition("/")[0] for name in unknown_files(written / "experiment")} == {"first", "second"}
    assert {name.partition("/")[0] for name in unknown_files(written / "train")} == {"configs", "docs", "models"}


def test_its_pictures_are_no_slides(folder):
    shutil.rmtree("cohort")
    assert [case.slide_id for case in gather_entries([folder], skip=folder / "package")] == ["a", "b"]


def test_its_rows_stay_when_one_slide_is_predicted_again(melapath, folder, pixels):
    before = pd.read_csv("predict/predictions.csv")
    Path("b.tif").unlink()
    assert melapath("predict", "two.csv", "--model", BAP1, "--out", "predict").status == 0
    after = pd.read_csv("predict/predictions.csv")
    pd.testing.assert_frame_equal(after[before.columns], before, atol=2e-3)
    assert after.groupby("model").model_version.nunique(dropna=False).tolist() == [1, 1]
    assert "mm² of tumour</h2>" in Path("predict/a/report.html").read_text()


def test_another_scan_gets_its_own_row_and_a_corrected_name_does_not(melapath, folder, case):
    for slide, rows in (("a.tif", 4), (case.slide, 5)):
        Path("m.csv").write_text(f"slide,slide_id,patient\n{slide},a,patient {rows}\n")
        assert melapath("predict", "m.csv", "--model", BAP1, "--out", "predict").status == 0
        table = pd.read_csv("predict/predictions.csv")
        assert (len(table), table.patient[0]) == (rows, "patient 4")


def test_a_rescan_takes_its_heat_maps_away_and_keeps_its_answers(melapath, folder, case):
    before = pd.read_csv("predict/predictions.csv")
    Path("m.csv").write_text(f"slide,slide_id,patient\n{case.slide},a,{before.patient[0]}\n")
    assert melapath("predict", "m.csv", "--model", TUMORNET, "--out", "predict").status == 0
    assert pd.read_csv("predict/predictions.csv").model.tolist() == ["tumornet", "tumornet", "bap1"]
    assert not list(Path("predict/a").glob("bap1*"))
    assert pd.read_csv("predict/a/earlier.csv").tiles.tolist() == before.tiles[:2].tolist()


def test_its_training_opens_compares_and_upgrades_whole(melapath, written, fit, tmp_path):
    manifest = written / "cohort/cohort.csv"
    old, new = written / "train", fit("bap1", manifest=manifest, **TRAINING)
    run_name = log_the_releases_run(written / "run")
    assert melapath("upgrade", old, "--out", tmp_path / "upgraded").status == 0
    assert (
        snapshot(tmp_path / "upgraded/eval").items()
        >= {k: v for k, v in snapshot(old / "eval").items() if k.name[0] != "."}.items()
    )
    assert (tmp_path / "upgraded/docs/README.md").read_text() == (old / "docs/README.md").read_text()
    assert "epochs: 1" in (tmp_path / "upgraded/docs/train.yaml").read_text()
    said = melapath("compare", run_name, old, tmp_path / "upgraded", new, "--out", tmp_path / "compared")
    assert (said.status, "same patients" in said.out, len(pd.read_csv(tmp_path / "compared/ranking.csv"))) == (
        0,
        False,
        4,
    )
    judged = [old / "eval/predictions.csv", "--manifest", manifest, "--out", tmp_path / "judged"]
    assert melapath("evaluate", *judged).status == 0
    found, stored = (
        pd.read_csv(file / "metrics.csv")
        .query("split == 'test'")
        .set_index(["variant", "level", "site"])
        .auc.sort_index()
        for file in (tmp_path / "judged", old / "eval")
    )
    pd.testing.assert_series_equal(found, stored)
    melapath("predict", manifest, "--model", tmp_path / "upgraded", "--out", tmp_path / "out")
    tested = pd.read_csv(old / "eval/predictions.csv").query("split == 'test'").score
    assert pd.read_csv(tmp_path / "out/predictions.csv").score[-2:].tolist() == pytest.approx(tested.tolist(), abs=1e-4)


def test_its_results_are_viewed_and_corrected(folder):
    def client(*slides):
        batch = ViewedResults(Path("predict"), gather_entries(slides) if slides else [])
        viewer = Viewer(batch, [Path(BAP1)], None)
        browser = viewer.app.test_client()
        browser.get(f"/?token={viewer.token}")
        return viewer, browser

    page = client()[1].get("/a/report.html").text
    assert "do not say where the slide lies" in page and "mm² of tumour</h2>" in page
    viewer, browser = client(Path("two.csv"))
    shown = json.loads(re.search(r'id="data">(.*?)</script>', browser.get("/a/report.html").text)[1])
    before = pd.read_csv("predict/predictions.csv").query("model == 'bap1'").iloc[0]
    assert len(shown["slide"]["models"][0]["layers"][0]["values"]) == before.tiles and shown["slide"]["tumor"]
    sent = {"version": shown["live"]["version"], "strokes": [{"cut": True, "points": rectangle(0, 0, 1200, 300)}]}
    browser.post("/a/tumor", json=sent, headers={"Origin": "http://localhost", "X-Melapath-Token": viewer.token})
    viewer.jobs["a"].result()
    after = pd.read_csv("predict/predictions.csv")
    assert len(after) == 4 and after.query("model == 'bap1'").tiles.iloc[0] < before.tiles
    assert pd.read_csv("predict/a/earlier.csv").probability.tolist() == [before.probability]
