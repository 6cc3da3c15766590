"""`melapath train` and MONAI's own command run the same recipe."""

import shutil
from pathlib import Path

import pandas as pd
import yaml
from monai.bundle import run

from monai_apps.bundle.config import recipe_file, shipped_folder
from monai_apps.bundle.trained import read_trained
from monai_apps.training.launch import train

BAGS = Path(__file__).parents[1] / "stored/format2/bags/cohort.csv"
NRAS = {"manifest": str(BAGS), "target": "nras", "classes": "wildtype,mutant", "folds": 2, "epochs": 2}


def test_mil_trains_with_no_look_at_the_stack_and_monais_command_knows_the_result(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    own_ids = {"initialize": ["$open('first', 'w').close()"], "finalize": ["$open('last', 'w').close()"]}
    Path("mine.yaml").write_text(yaml.safe_dump(own_ids))
    with monkeypatch.context() as patch:
        patch.delattr("monai_apps.bundle.handover.running_workflow")
        train("mil", ["mine.yaml"], NRAS | {"output_dir": "out"})
    written = [Path(name).stat().st_mtime for name in ("first", "out/docs/summary.json", "last")]
    assert written == sorted(written)
    assert read_trained(Path("out")).recipe == "mil"
    assert not any(">>>" in file.read_text() for file in Path("out/configs").iterdir())

    run("training", config_file=str(recipe_file("mil", "train.yaml")), output_dir="out", **NRAS)
    assert "already holds this training" in capsys.readouterr().err
    run("inference", config_file="out/configs/inference.yaml", manifest=str(BAGS), output_dir="results")
    assert pd.read_csv("results/predictions.csv").status.eq("ok").all()


def test_an_edited_step_is_another_training(tmp_path, melapath):
    recipe = shutil.copytree(shipped_folder("bundles") / "mil", tmp_path / "recipe")
    script = recipe / "scripts/loss.py"
    script.parent.mkdir()
    script.write_text("import torch\n\n\ndef make():\n    return torch.nn.CrossEntropyLoss(label_smoothing=0.1)\n")
    words = ["train", recipe, "--manifest", BAGS, "--out", tmp_path / "out", "--set", "target=nras"]
    for setting in ("classes=wildtype,mutant", "folds=2", "epochs=1", "loss={_target_: scripts.loss.make}"):
        words += ["--set", setting]
    assert melapath(*words).status == 0
    assert "already holds this training" in melapath(*words).err
    script.write_text(script.read_text().replace("0.1", "0.25"))
    refused = melapath(*words)
    assert (refused.status, "trained with other settings" in refused.err) == (2, True)
