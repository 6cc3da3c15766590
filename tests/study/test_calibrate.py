"""A second hospital refits the decision, and keeps the weights."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, ndtr

import monai_apps
from feature_builder import feature_cohort
from monai_apps.bundle.trained import read_trained
from monai_apps.stats.calibration import fit_calibration, log_odds
from monai_apps.stats.screen import as_screen

CLASSES = ("wildtype", "mutant")


@pytest.mark.parametrize("patients", [19, 45, 200])
def test_a_screen_keeps_its_promise_on_average_and_its_floor_nearly_always(patients):
    random, labels, found, floors = np.random.default_rng(0), np.repeat([0, 1], patients), [], []
    for _ in range(150):
        slides = pd.DataFrame({"patient": range(2 * patients), "label": labels, "score": expit(random.normal(labels))})
        rule = as_screen(fit_calibration(slides, 0.1, "calibration"), slides, 0.95, CLASSES)
        found.append(ndtr(1 - (log_odds(rule.threshold) - rule.intercept) / rule.slope))
        floors.append(int(rule.screen.partition("as low as ")[2][:2]) / 100)
    assert 0.94 < np.mean(found) < 0.97
    assert np.mean(np.less(found, floors)) < 0.08


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    """Its signal is weaker, so the first hospital's rule misses many."""
    return feature_cohort(tmp_path_factory.mktemp("second"), patients=160, strength=0.6, seed=1)


def test_the_weights_stay_and_the_sensitivity_holds_on_test_patients(melapath, on_features, second, tmp_path):
    table = pd.read_csv(second)
    table.assign(split=np.where(table.age < 120, "", "test")).to_csv(manifest := tmp_path / "m.csv", index=False)
    out = tmp_path / "screen"
    done = melapath("calibrate", "--model", on_features, "--manifest", manifest, "--sensitivity", 0.95, "--out", out)
    assert (done.status, "at least 95% of mutant patients like the 45" in done.out) == (0, True)
    assert (out / "models/head.pt").read_bytes() == (on_features / "models/head.pt").read_bytes()
    before, after = (
        monai_apps.load(one).predict(manifest, tmp_path / f"r{n}") for n, one in enumerate((on_features, out))
    )
    assert before.score.equals(after.score) and before.model_version[0] != after.model_version[0]
    tested = (table.age >= 120) & (table.nras == "mutant")
    assert (after.call[tested] == "mutant").mean() > 0.88 > (before.call[tested] == "mutant").mean()
    assert after.seen.tolist() == np.where(table.age < 120, "calibration", "no").tolist()
    assert np.allclose(after.probability, pd.read_csv(out / "eval/predictions.csv").probability, atol=1e-6)
    assert pd.read_csv(tmp_path / "r1/patients.csv").caution.str.contains("only a reason to test").all()
    assert "Screen: " in (tmp_path / "r1" / after.slide_id[0] / "report.html").read_text()


def test_it_says_when_there_are_too_few_patients(melapath, on_features, second, bags, tmp_path):
    def run(table, name, *words):
        table.to_csv(tmp_path / "m.csv", index=False)
        return melapath(
            "calibrate", "--model", on_features, "--manifest", tmp_path / "m.csv", "--out", tmp_path / name, *words
        )

    table = pd.read_csv(second)
    few = run(table[table.age < 66], "few", "--sensitivity", 0.95)
    assert "no guarantee: too few patients, since 95% takes 19 mutant" in few.out
    assert "no guarantee" in read_trained(tmp_path / "few").calibration.screen
    assert "at most 10% of each class" in run(table[table.age < 66], "plain").out
    for refused in (run(table[table.age < 34], "none"), run(pd.read_csv(bags), "own")):
        assert (refused.status, "too few patients" in refused.err) == (2, True)
    assert "such as 0.95" in run(table, "percent", "--sensitivity", 95).err
    assert "would be overwritten" in run(table, "few").err


def test_an_older_bundle_loses_its_caution(melapath, tmp_path):
    stored, out = Path(__file__).parents[1] / "stored/format1", tmp_path / "new"
    old, rows = shutil.copytree(stored / "bap1", tmp_path / "old"), []
    slide = stored / pd.read_csv(stored / "manifest.csv").slide[0]
    for number in range(6):  # Copies would be refused.
        (tmp_path / f"{number}{slide.suffix}").write_bytes(slide.read_bytes() + bytes(number))
        rows.append({"slide": f"{number}{slide.suffix}", "patient": number, "bap1": ("lost", "retained")[number % 2]})
    given = pd.read_csv(stored / "manifest.csv").filter(["mpp"]).iloc[0].to_dict()
    pd.DataFrame(rows).assign(**given).to_csv(tmp_path / "m.csv", index=False)
    assert melapath("calibrate", "--model", old, "--manifest", tmp_path / "m.csv", "--out", out).status == 0
    before, after = (monai_apps.load(one).predict(stored / "manifest.csv").iloc[0] for one in (old, out))
    assert (before.score, "older model" in before.caution, "older model" in after.caution) == (after.score, True, False)
