"""A setting is obeyed or refused. What shaped training travels, and what is reused was made with the same settings."""

import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from monai.bundle import create_workflow, run
from monai.inferers import Inferer

import monai_apps
from monai_apps.base.errors import UserError, unwrapped
from monai_apps.bundle.config import recipe_file
from monai_apps.bundle.loading import Parts, load_model
from monai_apps.bundle.trained import read_trained
from monai_apps.cohort.manifest import read_manifest
from monai_apps.runtime.encoder import TileEncoder
from monai_apps.tiling.reader import TileReader
from monai_apps.tracking.client import connect
from monai_apps.training.launch import checked_settings

STORED = Path(__file__).parents[1] / "stored/format2"
BAGS = STORED / "bags/cohort.csv"
DARKER = {"_target_": "ScaleIntensityRanged", "keys": "image", "a_min": 0, "a_max": 255, "b_min": 0, "b_max": 90}
FLIP = {"_target_": "RandFlipd", "keys": "image", "prob": 0.5, "spatial_axis": 0}


class Reversed(Inferer):
    def __call__(self, inputs, network):
        return -network(inputs)


@pytest.fixture
def infer(case, tmp_path):
    def row(bundle, config=None, **keys):
        config = config or bundle / "configs/inference.yaml"
        with unwrapped():
            run("inference", config_file=str(config), manifest=case.slide, output_dir=tmp_path / "out", **keys)
        return pd.read_csv(tmp_path / "out/predictions.csv").fillna({"caution": ""}).iloc[0]

    return row


def test_a_default_run_never_returns_the_answer_of_other_settings(infer, bap1):
    default, cropped, again = infer(bap1), infer(bap1, crop=0.5), infer(bap1)
    assert again.equals(default)
    assert (cropped.score != default.score, cropped.model_version != default.model_version) == (True, True)
    assert ("crop changed" in cropped.caution, "changed" in default.caution) == (True, False)
    assert infer(bap1, recipe_file("bap1", "inference.yaml"), bundle_root=str(bap1), crop=0.5).equals(cropped)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tile_px": 64}, "trained with a tile_px of 32"),
        ({"tile_um": 128}, "trained with a tile_um of 64"),
        ({"backbone": "resnet34"}, "does not fit this network"),
        ({"crop": 0.5}, "no use for the key 'crop'"),
        ({"threshold": 80}, "give a probability"),
    ],
)
def test_what_a_trained_model_cannot_obey_is_refused(infer, braf, keys, message):
    with pytest.raises(UserError, match=message):
        infer(braf, **keys)


def test_an_edited_threshold_is_applied(infer, melapath, braf, tumornet, case, tmp_path):
    fitted = infer(braf)
    strict = round((fitted.probability + 1) / 2, 3)
    metadata = shutil.copytree(braf, tmp_path / "mine") / "configs/metadata.json"
    edited = json.loads(metadata.read_text())
    edited["melapath"]["threshold"] = strict
    metadata.write_text(json.dumps(edited))
    for row in (infer(tmp_path / "mine"), infer(braf, threshold=strict)):
        assert (fitted.call, row.call, row.threshold, row.guarantee[:12]) == (
            "mutant",
            "wildtype",
            strict,
            "no guarantee",
        )
        assert "equally often" not in (tmp_path / "out" / case.slide_id / "report.html").read_text()
    shutil.rmtree(tmp_path / "out")
    assert infer(tumornet, threshold=0.001).tumor_mm2 > infer(tumornet).tumor_mm2


@pytest.mark.parametrize(
    "change",
    [
        {"train#dataset#transform": {"_target_": "Compose", "transforms": [DARKER, FLIP]}},
        {"validate#inferer": {"_target_": "reversed_inferer.Reversed"}},
    ],
    ids=["transform", "inferer"],
)
def test_the_trained_bundle_scores_tiles_as_validation_did(fit, tiny, monkeypatch, change):
    monkeypatch.setitem(sys.modules, "reversed_inferer", sys.modules[__name__])
    bundle = fit("braf", **tiny, **change, epochs=1, tiles_per_epoch=128, learning_rate=0.01, val_tiles_per_slide=None)
    labels = pd.read_csv(tiny["manifest"]).set_index("patient").braf == "mutant"
    rows = pd.read_csv(bundle / "eval/predictions.csv").query("split == 'val'").itertuples()
    tiles = pd.concat(
        pd.read_csv(bundle / "eval" / row.slide_id / "braf_tiles.csv").assign(label=labels[row.patient]) for row in rows
    )
    right = tiles.probability.where(tiles.label, 1 - tiles.probability).to_numpy()
    assert pd.read_csv(bundle / "eval/curves.csv").val_loss.item() == pytest.approx(-np.log(right).mean(), abs=1e-4)
    without = load_model(bundle, tile_transform=None, inferer=None)
    assert (
        abs(
            monai_apps.load(bundle).predict(tiny["manifest"]).score[0]
            - without.predict(read_manifest(tiny["manifest"])[0]).slide_scores[1]
        )
        > 1e-3
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"validate#evaluator#prepare_batch#transform": "$lambda tiles: tiles / 128"}, "cannot repeat"),
        ({"validate#dataset#tile_px": 48}, "cannot repeat"),
        ({"preprocessing#transforms#0": "$lambda tiles: tiles / 255 + torch.rand(1)"}, "is random"),
        ({"validate#inferer": Reversed()}, "cannot be stored"),
        ({"min_crop_area": 0.5}, "no use for the key 'min_crop_area'"),
    ],
)
def test_what_cannot_travel_or_has_no_effect_is_refused_before_the_first_step(fit, tiny, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        fit("braf", tmp_path, **tiny, **change)
    assert not list(tmp_path.rglob("*.pt"))


@pytest.mark.parametrize("min_focus", [0, 0.1])
def test_training_decodes_no_tile_twice(fit, tiny, monkeypatch, min_focus):
    monkeypatch.setattr(TileReader, "read", None)
    assert read_trained(fit("braf", **tiny, max_steps=1, min_focus=min_focus)).model == "braf"


def test_features_outlast_a_commit_and_not_a_change_of_their_tiles(fit, frozen, tiny, monkeypatch, tmp_path):
    encoded, encode = [], TileEncoder.encode_batch
    monkeypatch.setattr(TileEncoder, "encode_batch", lambda *args: encoded.append(1) or encode(*args))
    monkeypatch.setattr(
        "monai_apps.base.version.distribution", lambda _: SimpleNamespace(version="9", read_text=lambda _: "")
    )
    monai_apps.base.version.code_version.cache_clear()
    settings = {
        "backbone": "facebook/dinov2-small",
        "tile_px": 28,
        "feature_cache": frozen.with_name("frozen-features"),
    }
    try:
        later = fit("braf", overlays=["foundation"], manifest=tiny["manifest"], epochs=1, seed=1, **settings)
    finally:
        monai_apps.base.version.code_version.cache_clear()
    assert (read_trained(later).code_version[0], encoded) == ("9", [])

    # In a cache of its own, so that the shared one holds the same features in every run.
    settings = tiny | {"backbone": STORED / "encoder", "pretrained": True, "feature_cache": tmp_path}
    for normalized, is_encoded in ((False, True), (False, False), (True, True)):
        encoded.clear()
        config = checked_settings("braf", ["foundation"], settings | {"stain_normalization": normalized}).config
        assert Parts(config)["tiles"].slides
        assert bool(encoded) == is_encoded


def test_a_frozen_encoders_bundle_tells_only_what_it_used(frozen):
    params = connect().get_run(read_trained(frozen).mlflow_run).data.params
    card, metadata = (frozen / "docs/README.md").read_text(), (frozen / "configs/metadata.json").read_text()
    for key in (
        "hue",
        "min_crop_area",
        "average_decay",
        "tiles_per_pass",
        "batch_size",
        "head_only",
    ):
        assert (key in params, f"| {key} |" in card) == (False, False)
    assert (params["head"], params["optimizer"], "| slides_per_step | 16 |" in card) == ("attention", "AdamW", True)
    assert "dinov2-small, frozen; then an attention head" in metadata
    assert "inception" not in (metadata + card + (frozen / "configs/inference.yaml").read_text()).casefold()


def test_only_the_handover_looks_at_monais_workflow_and_it_changes_nothing(tmp_path):
    sources = Path(monai_apps.__file__).parent.rglob("*.py")
    assert [file.name for file in sources if re.search(r"currentframe|sys\.argv", file.read_text())] == ["handover.py"]
    files = [str(recipe_file("braf", name)) for name in ("train.yaml", "foundation.yaml")]
    keys = {"manifest": BAGS, "target": "nras", "classes": "wildtype,mutant", "max_steps": 1, "learning_rate": "1e-3"}
    workflow = create_workflow(config_file=files, output_dir=tmp_path, **keys)
    before = repr(workflow.parser.get())
    workflow.run()
    assert (repr(workflow.parser.get()), read_trained(tmp_path).model) == (before, "nras")
