"""Two CPU processes under torchrun."""

import json
import os
import subprocess
import sys
import uuid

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


# Both commands run in the same two processes, which so import MONAI only once.
TRAIN_THEN_PREDICT = """
import json, runpy, sys

from monai_apps.cli.main import main
from monai_apps.runtime import ranks

(_, module, *training), prediction = json.loads(sys.argv[1])
sys.argv = [module, *training]
runpy.run_module(module, run_name="__main__")

# Training has left the ranks in a group. Started alone, prediction would have to join one itself.
joined, join = [], ranks.join
ranks.join = lambda: joined.append(join())
sys.argv = ["melapath", *prediction]
try:
    main()
finally:
    assert joined and ranks.count() == 2
"""


def train_then_predict(training, prediction):
    script = ["--no-python", sys.executable, "-c", TRAIN_THEN_PREDICT, json.dumps([training, prediction], default=str)]
    subprocess.run([*TORCHRUN, *script], check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


def test_two_ranks_train_one_bundle_and_predict_as_one_does(command, tiny, melapath, tmp_path):
    bundle = tmp_path / "bundle"
    run_name = f"two ranks {uuid.uuid4()}"  # MELAPATH_TEST_MODELS keeps the runs of earlier test runs.
    settings = tiny | {
        "output_dir": bundle,
        "folds": 2,
        "fold": 0,
        "epochs": 2,
        "region_epochs": 2,
        "run_name": run_name,
    }
    prediction = ["predict", tiny["manifest"], "--model", bundle, "--out"]
    train_then_predict(command("bap1", ["quick", "multi_gpu"], **settings), [*prediction, tmp_path / "two"])
    client = connect()
    (run,) = client.search_runs([client.get_experiment_by_name("melapath").experiment_id], f"run_name = '{run_name}'")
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

    melapath(*prediction, tmp_path / "one")
    one, two = (pd.read_csv(tmp_path / name / "predictions.csv") for name in ("one", "two"))
    assert len(one) == 8
    pd.testing.assert_frame_equal(one, two, atol=1e-3)
