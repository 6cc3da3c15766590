"""Two CPU processes under torchrun."""

import os
import subprocess
import sys

import pandas as pd
import pytest

from monai_apps.bundle.trained import read_trained
from monai_apps.stats.auc import auc
from monai_apps.tracking.client import connect

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc_per_node",
    "2",
    "--standalone",
    "--local_addr",
    "127.0.0.1",
]


def torchrun(*words):
    subprocess.run([*TORCHRUN, *map(str, words)], check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


def test_two_ranks_train_one_bundle_and_predict_as_one_does(command, tiny, melapath, tmp_path):
    bundle = tmp_path / "bundle"
    settings = tiny | {
        "output_dir": bundle,
        "folds": 2,
        "fold": 0,
        "epochs": 2,
        "region_epochs": 2,
        "run_name": "two ranks",
    }
    torchrun(*command("bap1", ["quick", "multi_gpu"], **settings))
    client = connect()
    (run,) = client.search_runs([client.get_experiment_by_name("melapath").experiment_id], "run_name = 'two ranks'")
    assert run.info.run_id == read_trained(bundle).mlflow_run

    # The AUC that chose each stage's weights is that of all validation tiles, each counted once.
    labels = pd.read_csv(tiny["manifest"]).set_index("patient").bap1 == "lost"
    rows = pd.read_csv(bundle / "eval/predictions.csv").query("split == 'val'").itertuples()
    tiles = pd.concat(
        pd.read_csv(bundle / "eval" / row.slide_id / "bap1_tiles.csv").assign(label=labels[row.patient]) for row in rows
    )
    best = pd.read_csv(bundle / "eval/curves.csv").groupby("stage").val_auc.max()
    for stage, column in (("tile", "probability_independent"), ("region", "probability")):
        assert best[stage] == pytest.approx(auc(tiles.label.to_numpy(int), tiles[column].to_numpy()), abs=2e-3)

    torchrun("--no-python", "melapath", "predict", tiny["manifest"], "--model", bundle, "--out", tmp_path / "two")
    melapath("predict", tiny["manifest"], "--model", bundle, "--out", tmp_path / "one")
    one, two = (pd.read_csv(tmp_path / name / "predictions.csv") for name in ("one", "two"))
    assert len(one) == 8
    pd.testing.assert_frame_equal(one, two, atol=1e-3)
