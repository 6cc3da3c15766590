"""Folders that release 0.1.0 wrote, by its own code from the history. It kept no ledger."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from builders import feature, rectangle, snapshot, write_qupath
from monai_apps.cohort.inputs import gather_entries
from monai_apps.output.release_files import written_by_release
from monai_apps.viewer.batch import ViewedBatch
from monai_apps.viewer.server import Viewer

RELEASE = "c4bb78b"
STORED = Path(__file__).with_name("format1")
BAP1, TUMORNET = str(STORED / "bap1"), str(STORED / "bap1/models/tumornet")
COMMANDS = {
    "predict": ["two.csv", "--model", TUMORNET, "--model", BAP1],
    "tiles": ["two.csv", "--save"],
    "evaluate": ["predict/predictions.csv", "--manifest", "two.csv"],
    "explain": ["a.tif", "--model", BAP1, "--tiles", "1", "--steps", "2", "--samples", "1"],
    "nuclei": ["two.csv"],
    "overlap": ["two.csv", "--model", BAP1],
    "package": ["--model", BAP1, "--no-image"],
}
TRAINING = {"folds": 2, "epochs": 1, "region_epochs": 2}
SCRIPT = """
import json, sys
from monai_apps.cli.main import app
from monai_apps.deploy.requirements import UNPINNED
UNPINNED.add("openvino-telemetry")  # It reads today's dependencies.
for name, words in json.loads(sys.argv[1]).items():
    assert not app([name, *words, "--out", name], standalone_mode=False), name
from monai_apps.training.launch import train
train("bap1", ["quick"], json.loads(sys.argv[2]))
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory, tiny):
    code, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("written")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=STORED.parents[2], capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks the release, {RELEASE}")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=code, check=True)
    (folder / "a.tif").write_bytes((STORED / "slide.tif").read_bytes())
    (folder / "b.tif").write_bytes((STORED / "slide.tif").read_bytes() + b"\0")
    write_qupath(folder / "ihc.json", feature(rectangle(0, 0, 1200, 300), name="BAP1"))
    (folder / "two.csv").write_text("slide,patient,bap1,ihc_annotation\na.tif,A,lost,ihc.json\nb.tif,B,retained,\n")
    training = tiny | TRAINING | {"output_dir": str(folder.with_name("release-bap1")), "run_name": "release"}
    command = [sys.executable, "-c", SCRIPT, json.dumps(COMMANDS), json.dumps(training, default=str)]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(code)}, check=True)
    assert not list(folder.rglob(".melapath.written"))
    return folder


@pytest.fixture
def folder(written, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(written, tmp_path / "copy"))
    return Path.cwd()


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_knows_its_folder_and_a_stranger_in_it(melapath, folder, name):
    files = [folder / name / file for file in snapshot(folder / name) if file.name != ".melapath.lock"]
    assert [file for file in files if not written_by_release(file)] == []
    table = next(file for file in files if file.suffix in (".csv", ".yaml"))
    own = table.read_bytes()
    table.write_text("slide,note\nmine,mine\n")
    assert melapath(name, *COMMANDS[name], "--out", name).status == 2
    table.write_bytes(own)
    assert melapath(name, *COMMANDS[name], "--out", name).status == 0


def test_its_pictures_are_no_slides(folder):
    assert [case.slide_id for case in gather_entries([folder], skip=folder / "package")] == ["a", "b"]


def test_its_rows_stay_when_one_slide_is_predicted_again(melapath, folder, pixels):
    before = pd.read_csv("predict/predictions.csv")
    Path("b.tif").unlink()
    assert melapath("predict", "two.csv", "--model", BAP1, "--out", "predict").status == 0
    after = pd.read_csv("predict/predictions.csv")
    pd.testing.assert_frame_equal(after[before.columns], before, atol=2e-3)
    assert after.groupby("model").model_version.nunique(dropna=False).tolist() == [1, 1]
    assert "mm² of tumour</h2>" in Path("predict/a/report.html").read_text()


def test_another_patients_slide_is_refused_and_a_corrected_name_is_not(melapath, folder, case):
    for slide, status in ((case.slide, 2), ("a.tif", 0)):
        Path("m.csv").write_text(f"slide,slide_id,patient\n{slide},a,Z\n")
        assert melapath("predict", "m.csv", "--model", BAP1, "--out", "predict").status == status


def test_its_heat_map_of_a_replaced_slide_goes(melapath, folder, case):
    shutil.copy(case.slide, "a.tif")
    assert melapath("predict", "a.tif", "--model", TUMORNET, "--out", "predict").status == 0
    assert pd.read_csv("predict/predictions.csv").model.tolist() == ["tumornet", "tumornet", "bap1"]
    assert not list(Path("predict/a").glob("bap1*"))


def test_its_training_opens_compares_and_upgrades_whole(melapath, written, fit, tiny, tmp_path):
    old, new = written.with_name("release-bap1"), fit("bap1", **tiny, **TRAINING)
    assert melapath("upgrade", old, "--out", tmp_path / "upgraded").status == 0
    assert (
        snapshot(tmp_path / "upgraded/eval").items()
        >= {k: v for k, v in snapshot(old / "eval").items() if k.name[0] != "."}.items()
    )
    assert (tmp_path / "upgraded/docs/README.md").read_text() == (old / "docs/README.md").read_text()
    assert "epochs: 1" in (tmp_path / "upgraded/docs/train.yaml").read_text()
    said = melapath("compare", "release", old, tmp_path / "upgraded", new, "--out", tmp_path / "compared")
    assert (said.status, "same patients" in said.out, len(pd.read_csv(tmp_path / "compared/ranking.csv"))) == (
        0,
        False,
        4,
    )
    judged = [old / "eval/predictions.csv", "--manifest", tiny["manifest"], "--out", tmp_path / "judged"]
    assert melapath("evaluate", *judged).status == 0
    found, stored = (
        pd.read_csv(file / "metrics.csv")
        .query("split == 'test'")
        .set_index(["variant", "level", "site"])
        .auc.sort_index()
        for file in (tmp_path / "judged", old / "eval")
    )
    pd.testing.assert_series_equal(found, stored)
    melapath("predict", tiny["manifest"], "--model", tmp_path / "upgraded", "--out", tmp_path / "out")
    tested = pd.read_csv(old / "eval/predictions.csv").query("split == 'test'").score
    assert pd.read_csv(tmp_path / "out/predictions.csv").score[-2:].tolist() == pytest.approx(tested.tolist(), abs=1e-4)


def test_its_results_are_viewed_and_corrected(folder):
    def client(*slides):
        batch = ViewedBatch(Path("predict"), gather_entries(slides) if slides else [])
        return (viewer := Viewer(batch, [Path(BAP1)], None)), viewer.app.test_client()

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
