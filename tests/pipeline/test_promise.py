"""A promise is checked before it is shown, and features that are not the model's get no call."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

import monai_apps
from dicom_builder import write_dicom_slide
from feature_builder import WIDTH, bag
from monai_apps.bundle.loading import load_model
from monai_apps.cohort.inputs import gather_entries
from monai_apps.pipeline.batch import Batch, predict
from monai_apps.pipeline.watch import Watcher
from monai_apps.stats.batch_shift import CohortSummary

OTHER_LAB = np.random.default_rng(1).normal(0, 0.45, WIDTH)
OTHER_LAB[1:3] = [-1, 1]  # This lab's wild types look mutant.
CLASSES = ("wildtype", "mutant")


@pytest.fixture(scope="module")
def model(on_features):
    return load_model(on_features)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lab(name, patients, shift=0, site="", labels=(0, 1)):
    """Write a folder of features, with its manifest beside it."""
    random, rows = np.random.default_rng(list(name.encode())), []
    Path(name).mkdir()
    for number in range(patients):
        label = labels[number % len(labels)]
        np.save(file := f"{name}/{name}{number}.npy", (bag(random, label, 16) + shift).astype(np.float32))
        rows.append({"features": file, "patient": f"{name}{number}", "nras": CLASSES[label], "site": site})
    pd.DataFrame(rows).to_csv(f"{name}.csv", index=False)
    return Path(f"{name}.csv")


def run(model, *manifests):
    predict(gather_entries(list(manifests)), [model], Path("out"))
    return pd.read_csv("out/predictions.csv", keep_default_na=False)


def promises(table):
    return table.groupby(table.slide_id.str.rstrip("0123456789")).promise.agg(set).to_dict()


def test_another_labs_promise_is_withdrawn_everywhere_once_there_are_enough_patients(model):
    assert promises(run(model, lab("few", 5, OTHER_LAB))) == {"few": {"unchecked"}}
    report = Path("out/few0/report.html")
    assert "known only for the lab that it was fitted in" in report.read_text()

    table = run(model, lab("more", 7, OTHER_LAB))
    assert promises(table) == {"few": {"withdrawn"}, "more": {"withdrawn"}} and set(table.error_rate) == {""}
    assert set(pd.read_csv("out/patients.csv").promise) == {"withdrawn"}
    for file in (report, Path("out/index.html"), Path("out/predictions.csv"), Path("out/patients.csv")):
        assert "melapath calibrate" in file.read_text() and "at most 10%" not in file.read_text()
    assert "answer firm" not in "".join(file.read_text() for file in Path("out").glob("*/report.html"))
    assert not list(Path("out").glob("*/earlier.csv"))

    # Neither usual patients nor scoring again brings it back.
    usual = lab("usual", 40)
    Path("out/few0/report.html").unlink()
    Path("few/few1.npy").touch()
    after = promises(run(model, usual, Path("few.csv")))
    assert after == {"few": {"withdrawn"}, "more": {"withdrawn"}, "usual": {"approximate"}}


@pytest.mark.parametrize("labels", [(0, 1), (0,), (1,)])
def test_a_batch_like_the_cohort_keeps_its_promise_even_with_one_class(on_features, labels):
    table = monai_apps.load(on_features).predict(lab("usual", 14, labels=labels))
    assert (set(table.promise), set(table.error_rate)) == ({"approximate"}, {0.1})


def test_labs_in_one_folder_do_not_hide_each_other(model):
    labs = [lab("home", 30, site="A"), lab("small", 2, site="B"), lab("new", 10, OTHER_LAB, "X"), lab("y", 3, site="Y")]
    expected = {"home": {"approximate"}, "small": {"approximate"}, "new": {"withdrawn"}, "y": {"unchecked"}}
    assert promises(run(model, *labs)) == expected


def test_new_slides_are_not_hidden_by_old_ones_that_the_run_names_again(model):
    run(model, usual := lab("usual", 60))
    assert promises(run(model, usual, lab("new", 12, OTHER_LAB))) == {"usual": {"approximate"}, "new": {"withdrawn"}}


def test_a_watched_folder_goes_by_its_recent_patients(model):
    lab("in", 40)
    watcher = Watcher(Batch([model]), lambda: [Path("in")], Path("out"), 0)
    while watcher.step():
        pass
    lab("later", 16, OTHER_LAB)
    for file in Path("later").iterdir():
        file.rename(Path("in", file.name))
    while watcher.step():
        pass
    table = pd.read_csv("out/predictions.csv")
    assert promises(table)["later"] == {"withdrawn"} and set(table.promise[:24]) == {"approximate"}


def test_evaluate_says_that_the_promise_failed_and_calibrate_mends_it(melapath, model, on_features):
    manifest = lab("theirs", 40, OTHER_LAB)
    run(model, manifest)
    said = melapath("evaluate", "out/predictions.csv", "--manifest", manifest, "--out", "metrics").out
    assert re.search(r"The promise failed \(nras\): \d+ of 20 wildtype patients", said), said
    assert pd.read_csv("metrics/wrong_calls.csv").promise_failed.tolist() == [True, False]

    assert melapath("calibrate", "--model", on_features, "--manifest", manifest, "--out", "mended").status == 0
    mended = monai_apps.load("mended")
    assert set(mended.predict(lab("next", 20, OTHER_LAB)).promise) == {"holds"}
    assert set(mended.predict(lab("first", 20)).promise) == {"withdrawn"}


def test_a_withdrawal_reaches_the_picture_and_the_dicom_report_of_an_archived_slide(braf, pixels):
    model = load_model(braf)
    entries = gather_entries([write_dicom_slide(Path("first"), pixels, 0.5)])
    width = len(model.predict(entries[0]).profile)
    profiles = np.random.default_rng(0).normal(size=(40, width))
    model.cohort_summary = CohortSummary.fit(profiles, np.arange(40) % 2, np.zeros(40, int))
    predict(entries, [model], Path("out"))
    before = pydicom.dcmread("out/first/braf_sr.dcm")
    height = Image.open("out/first/braf.png").height
    Path("first").rename("archived")

    table = run(model, *(write_dicom_slide(Path(f"s{number}"), pixels, 0.5) for number in range(9)))
    after = pydicom.dcmread("out/first/braf_sr.dcm")
    assert table.caution.str.contains("this batch differs").all()
    assert b"melapath calibrate" in Path("out/first/braf_sr.dcm").read_bytes()
    assert after.SOPInstanceUID != before.SOPInstanceUID and Image.open("out/first/braf.png").height > height
    assert "this batch differs" in Path("out/first/report.html").read_text()


SPOILERS = {
    "zeros": lambda features: 0 * features,
    "shuffled": lambda features: features[:, np.random.default_rng(0).permutation(features.shape[1])],
    "halved": lambda features: features / 2,
    "doubled": lambda features: features * 2,
    "unit length": lambda features: features / np.linalg.norm(features, axis=1, keepdims=True),
    "z-scored": lambda features: (features - features.mean(0)) / (features.std(0) + 1e-6),
    "another encoder's": lambda features: np.random.default_rng(0).normal(0, features.std(), features.shape),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_features_that_are_not_the_models_get_no_call(model, spoiler):
    np.save("a.npy", SPOILERS[spoiler](bag(np.random.default_rng(0), 1)).astype(np.float32))
    answer = model.predict(gather_entries([Path("a.npy")])[0]).answer
    assert (answer.status, "model's encoder" in answer.next_step) == ("no_call", True)
