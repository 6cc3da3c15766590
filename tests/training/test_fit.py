"""A model is fitted in memory, and gives the answers of the bundle that is then written from it."""

from pathlib import Path

import pytest

from monai_apps.bundle.loading import load_model
from monai_apps.bundle.trained import SHAREABLE_FOLDERS
from monai_apps.cohort.manifest import read_manifest
from monai_apps.planning.held_out import without_outlines
from monai_apps.training.fit import fit
from monai_apps.training.launch import checked_settings
from monai_apps.training.prepare import prepare
from monai_apps.training.publish import publish

STORED = Path(__file__).parents[1] / "stored/format2"


def answers(model, entries):
    predictions = [model.predict(entry) for entry in entries]
    return [(one.row() | {"model_version": ""}, one.scores.probabilities.tolist()) for one in predictions]


@pytest.mark.parametrize("kind", ["two stages", "frozen encoder"])
def test_the_model_in_memory_gives_the_answers_of_the_published_one(kind, tiny, tumornet, tmp_path):
    root = tmp_path / "out"
    keys = tiny | {"output_dir": root, "folds": 2}
    if kind == "two stages":
        settings = checked_settings("bap1", ["quick"], keys | {"tumornet": tumornet, "max_steps": 1})
    else:
        encoder = {"backbone": str(STORED / "encoder"), "pretrained": True, "feature_cache": tmp_path / "cache"}
        settings = checked_settings("braf", ["foundation"], keys | encoder | {"epochs": 1})
    everyone = read_manifest(tiny["manifest"])

    with prepare(settings) as training:
        model = fit(training).model
        assert not any((root / folder).exists() for folder in SHAREABLE_FOLDERS)
        tested = [without_outlines(entry, model.finder) for entry in everyone[-2:]]
        in_memory, seen = answers(model, tested), model.seen()
        publish(training, model)

    published = load_model(root)
    assert in_memory == answers(published, tested)
    assert (model.version, model.identity) == (published.version, published.identity)
    assert seen.scans == published.seen().scans != {}
    assert [seen.verdict(entry) for entry in everyone] == [published.seen().verdict(entry) for entry in everyone]
