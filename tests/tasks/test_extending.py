"""A new kind of target, or a new head, takes one file and one line in a table. Nothing else may need to know of it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from torch import nn

import monai_apps
from feature_builder import bag, grid, write_trident
from monai_apps.networks.heads import HEADS, SlideHead
from monai_apps.tasks.catalog import TASK_KINDS
from number_task import Number

STORED = Path(__file__).parents[1] / "stored/format2"


@pytest.fixture
def number_task(monkeypatch):
    monkeypatch.setitem(TASK_KINDS, "number", Number)


def cohort_with_a_number(folder, patients, seed):
    """The thicker a tumour, the higher is one feature of its tiles."""
    random, rows = np.random.default_rng(seed), []
    folder.mkdir()
    for number, thickness in enumerate(random.uniform(-1.5, 1.5, patients).round(3)):
        name = f"P{seed}-{number}"
        file = write_trident(folder / f"{name}.h5", bag(random, 1, 24, strength=4 * thickness), grid(24))
        rows.append({"features": file, "patient": name, "thickness": thickness})
    pd.DataFrame(rows).to_csv(folder / "cohort.csv", index=False)
    return folder / "cohort.csv"


def test_a_new_task_is_cross_validated_stored_and_judged_on_new_patients(melapath, number_task, tmp_path):
    study, results = tmp_path / "study", tmp_path / "results"
    manifest = cohort_with_a_number(tmp_path / "old", 60, seed=0)
    options = ["--target", "thickness", "--set", "task=number", "--folds", 2, "--set", "folds=2"]
    done = melapath("crossval", manifest, *options, "--out", study)
    assert done.status == 0, done.err
    out_of_fold = pd.read_csv(study / "patients.csv").merge(pd.read_csv(manifest))
    expected = spearmanr(out_of_fold.value, out_of_fold.thickness).statistic
    row = pd.read_csv(study / "metrics.csv").query("level == 'patient' and variant.isna()").iloc[0]
    assert (row.n, row.spearman) == (60, pytest.approx(expected))
    assert expected > 0.7
    page, card = ((study / name).read_text() for name in ("study.html", "model/docs/README.md"))
    assert f"correlation {expected:.2f}" in page and f"| 60 | {expected:.3f}" in card
    assert "AUC" not in page + card

    new = cohort_with_a_number(tmp_path / "new", 20, seed=1)
    table = monai_apps.load(study / "model").predict(new, out=results)
    assert np.abs(table.value - pd.read_csv(new).thickness).mean() < 0.45  # Their mean alone would miss by 0.75.
    assert f"Thickness {table.value[0]:.2f}" in (results / "index.html").read_text()
    judged = melapath("evaluate", results / "predictions.csv", "--manifest", new, "--out", tmp_path / "judged")
    assert f"Spearman's correlation {spearmanr(table.value, pd.read_csv(new).thickness).statistic:.3f}" in judged.out


def test_a_new_task_gets_heat_maps_and_a_report(melapath, number_task, edited, case, tmp_path):
    manifest = edited(lambda table: table.assign(thickness=np.linspace(-1, 1, len(table)))[::2])
    keys = {
        "target": "thickness",
        "task": "number",
        "backbone": STORED / "encoder",
        "feature_cache": tmp_path / "cache",
    }
    keys |= {"tile_um": 64, "tile_px": 32, "epochs": 1, "folds": 2}
    options = [word for key, value in keys.items() for word in ("--set", f"{key}={value}")]
    done = melapath("train", "mil", "--manifest", manifest, "--out", tmp_path / "model", *options)
    assert done.status == 0, done.err

    row = monai_apps.load(tmp_path / "model").predict(edited(lambda table: table[-1:]), out=tmp_path / "out").iloc[0]
    folder = tmp_path / "out" / case.slide_id
    tiles = pd.read_csv(folder / "thickness_tiles.csv")
    assert row.score == pytest.approx(np.average(tiles.value, weights=tiles.attention), abs=1e-5)
    assert f"Thickness {row.value:.2f}" in (folder / "report.html").read_text()
    assert all((folder / name).is_file() for name in ("thickness.png", "thickness.geojson"))


class MeanLinear(SlideHead):
    """A linear model of each slide's mean features. It has no score for a single tile."""

    def __init__(self, in_channels, num_classes):
        super().__init__(in_channels)
        self.linear = nn.Linear(in_channels, num_classes)

    def forward(self, bags):
        return self.linear(bags.nanmean(1))


def test_a_head_with_no_tile_scores_gives_calls_and_no_heat_map(melapath, monkeypatch, edited, case, tmp_path):
    monkeypatch.setitem(HEADS, "linear", MeanLinear)
    keys = {"head": "linear", "backbone": STORED / "encoder", "feature_cache": tmp_path / "cache", "folds": 2}
    keys |= {"tile_um": 64, "tile_px": 32, "epochs": 1}
    options = [word for key, value in keys.items() for word in ("--set", f"{key}={value}")]
    manifest = edited(lambda table: table.loc[[0, 1, 2, 3, 12, 15, 16, 19]])
    done = melapath("train", "mil", "--manifest", manifest, "--out", tmp_path / "model", *options)
    assert done.status == 0, done.err

    model = monai_apps.load(tmp_path / "model")
    row = model.predict(edited(lambda table: table[-1:]), out=tmp_path / "out").iloc[0]
    assert (row.status, row.call in ("wildtype", "mutant"), row.tiles > 10) == ("ok", True, True)
    folder = tmp_path / "out" / case.slide_id
    assert "Predicted: BRAF" in (folder / "report.html").read_text()
    assert not (folder / "braf.png").exists()
    refused = melapath("explain", case.slide, "--model", tmp_path / "model", "--out", tmp_path / "why")
    assert refused.status and "single tiles" in refused.err


def test_such_a_head_learns_a_planted_signal(melapath, monkeypatch, bags, tmp_path):
    monkeypatch.setitem(HEADS, "linear", MeanLinear)
    keys = {"head": "linear", "target": "nras", "classes": "wildtype,mutant", "folds": 2, "learning_rate": 0.03}
    options = [word for key, value in keys.items() for word in ("--set", f"{key}={value}")]
    assert melapath("train", "mil", "--manifest", bags, "--out", tmp_path, *options).status == 0
    metrics = pd.read_csv(tmp_path / "eval/metrics.csv")
    assert metrics.query("split == 'val' and level == 'patient' and site.isna() and variant.isna()").auc.item() > 0.8
