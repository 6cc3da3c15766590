"""A folder with no ledger is converted once. After that, only its ledger says which files are melapath's."""

import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from stored.make_release_folders import ARCHIVE, STORED

from builders import snapshot
from monai_apps.base.errors import UserError
from monai_apps.output import ledger
from monai_apps.output.files import write_text
from monai_apps.output.ledger import LEDGER_NAME, Ledger
from monai_apps.output.ownership import claim, discard
from monai_apps.output.status import read_status, write_status


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def old(release, tmp_path):
    """Three commands of release 0.1.0 have shared this folder."""
    for name in ("predict", "evaluate", "tiles"):
        shutil.copytree(release / name, tmp_path / "old", dirs_exist_ok=True)
    return tmp_path / "old"


def write(folder, name):
    with claim(folder, [name]):
        write_text(folder / name, "new")


def test_the_first_write_converts_the_whole_folder_and_no_later_one_does(old, monkeypatch):
    write(old, "metrics.csv")
    monkeypatch.setattr(ledger, "files_of_old_folder", None)
    for name in ("bap1_roc.png", "predictions.csv", "a/bap1.png", "b/overview.png"):
        write(old, name)


def test_an_edit_after_the_conversion_is_noticed_however_small(old):
    write(old, "metrics.csv")
    table = old / "predictions.csv"
    table.write_text(table.read_text().replace(",ok,,", ",ok,checked by me,"))
    with pytest.raises(UserError, match="changed since"):
        write(old, "predictions.csv")


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("predictions.csv", lambda content: content.replace(b"\n", b"\r\n")),
        ("patients.csv", lambda content: content.replace(b"\n", b",mine\n")),
        ("a/bap1_tiles.csv", lambda content: content + b"mine\n"),
        ("a/bap1.png", lambda content: content + b"mine"),
        ("index.html", lambda _: b"<!doctype html><title>mine</title>"),
        ("braf_roc.png", lambda _: b"mine"),
    ],
)
def test_a_file_that_was_edited_before_it_stays_and_the_rest_is_still_known(old, name, edit):
    file = old / name
    file.write_bytes(edit(file.read_bytes() if file.exists() else b""))
    before = snapshot(old)
    with pytest.raises(UserError, match="did not write"):
        write(old, name)
    assert snapshot(old) == before
    file.unlink()
    with claim(old, ["**"]):
        pass


def test_a_command_that_changes_nothing_saves_no_ledger(old):
    with claim(old, ["metrics.csv"]):
        pass
    assert not (old / LEDGER_NAME).exists()


def test_pictures_stay_known_when_their_table_is_removed_first(old):
    with claim(old):
        discard([old / "metrics.csv"])
    write(old, "bap1_roc.png")


def test_a_ledger_of_0_2_0_that_lists_only_some_files_is_completed(old):
    partial = Ledger(old)
    partial.unsaved_lines.clear()
    for name in ("predictions.csv", "slides.csv"):
        partial.lines.remove(partial.line_for(old / name, source=old / name))
        partial.enter(old / name, source=old / name)
    partial.save()
    with claim(old, ["**"]):
        pass


@pytest.mark.parametrize("hidden", [LEDGER_NAME, ".*"])
def test_results_of_0_2_0_are_known_without_their_hidden_files(tmp_path, hidden):
    out = shutil.copytree(STORED / "format2/results", tmp_path / "out", ignore=shutil.ignore_patterns(hidden))
    tables = ["predictions.csv", "patients.csv", "index.html", "*/*.csv"]
    with claim(out, [*tables, "*/report.html", "*/*.png", "*/bap1.geojson", "*/.*.json", ".models.json"]):
        pass


def test_an_interrupted_training_is_known_by_its_progress(release, tmp_path):
    out = shutil.copytree(release / "train", tmp_path / "out")
    write_text(out / "checkpoints/progress.json", '{"settings_digest": "0a1b", "mlflow_run": "", "fitted": {}}')
    write_text(out / "checkpoints/tiles-0.pt", "weights")
    write_text(out / "docs/thesis.md", "mine")
    with pytest.raises(UserError, match=r"^\S+thesis\.md would be overwritten"), claim(out, ["**"]):
        pass


def test_a_file_that_an_inner_claim_wrote_is_the_outer_ones_too(tmp_path):
    with claim(tmp_path, lock=False):
        write(tmp_path, "a.csv")
        write_text(tmp_path / "a.csv", "newer")


def test_the_status_is_known_by_its_keys(tmp_path):
    for status in ("running", "finished"):
        write_status(tmp_path, status, None, "", slides=1)
    assert read_status(tmp_path)["status"] == "finished"
    (tmp_path / "status.json").write_text('{"status": "mine"}')
    assert read_status(tmp_path) == {}


def test_a_broken_install_can_still_write_its_status(tmp_path):
    code = "import sys, pathlib, monai_apps.output.status as s; s.write_status(pathlib.Path(sys.argv[1]), 'a', 1, '')"
    subprocess.run([sys.executable, "-S", "-c", code, tmp_path], cwd=Path(__file__).parents[2], check=True)
