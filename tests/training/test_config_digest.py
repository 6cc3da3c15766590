"""A digest covers the settings and the contents of what they name, and nothing else."""

import shutil
from pathlib import Path

import pytest

from monai_apps.bundle.config import read_recipe, shipped_folder
from monai_apps.planning.study import Recipe, recipe_for
from monai_apps.study.plan import Plan
from monai_apps.training.config_digest import config_digest

STORED = Path(__file__).parents[1] / "stored/format2"
OWN_STEP = {"_target_": "scripts.steps.Step"}


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def digest_with(bundle="braf", root="mine", **keys):
    return config_digest(read_recipe(bundle) | {"output_dir": "out"} | keys, Path(root).absolute())


@pytest.mark.parametrize("bundle", ["braf", "nuclei"])
@pytest.mark.parametrize(
    ("imports", "edited", "counts"),
    [
        ("", "scripts/steps.py", True),
        ("", "scripts/__init__.py", True),
        ("from scripts.tools.rim import WIDTH", "scripts/tools/rim.py", True),
        ("from scripts.tools import rim", "scripts/tools/rim.py", True),
        ("def late():\n    import scripts.tools.rim", "scripts/tools/rim.py", True),
        ("from .tools import rim", "scripts/sizes.py", True),
        ("", "scripts/sizes.py", False),
    ],
)
def test_a_script_counts_if_a_step_runs_it(bundle, imports, edited, counts):
    write("mine/scripts/__init__.py", "")
    write("mine/scripts/steps.py", imports)
    write("mine/scripts/tools/rim.py", "from ..sizes import WIDTH")
    write("mine/scripts/sizes.py", "WIDTH = 1")
    before = digest_with(bundle, preprocessing=OWN_STEP)
    assert digest_with(bundle, shutil.copytree("mine", "moved"), preprocessing=OWN_STEP) == before
    write(f"mine/{edited}", Path("mine", edited).read_text() + "\nEDITED = True")
    assert (digest_with(bundle, preprocessing=OWN_STEP) != before) == counts


@pytest.mark.parametrize(
    "keys", [{"loss": {"_target_": "my_lab.loss"}}, {"imports": ["$import my_lab"], "loss": "$my_lab.loss()"}], ids=str
)
def test_a_module_elsewhere_on_pythons_path_counts(keys, monkeypatch):
    write("lab/my_lab.py", "loss = 1")
    monkeypatch.syspath_prepend(Path("lab").absolute())
    before = digest_with(**keys)
    write("lab/my_lab.py", "loss = 2")
    assert digest_with(**keys) != before


@pytest.mark.parametrize(
    ("file", "keys_for"),
    [
        ("w.pt", lambda folder: {"pretrained": f"{folder}/w.pt"}),
        ("w#1.pt", lambda folder: {"pretrained": f"$'{folder}/w\\x231.pt'"}),
        ("model.safetensors", lambda folder: {"backbone": folder}),
        ("model.safetensors", lambda folder: {"pretrained": folder}),
        ("stain.png", lambda folder: {"preprocessing": OWN_STEP | {"reference": f"{folder}/stain.png"}}),
        ("masks/a.png", lambda folder: {"preprocessing": OWN_STEP | {"masks": f"{folder}/masks"}}),
        ("weights.npy", lambda folder: {"loss": f"$numpy.load('{folder}/weights.npy')"}),
    ],
    ids=["weights", "escaped", "encoder", "preset", "file", "folder", "expression"],
)
def test_the_contents_of_what_a_setting_names_count_and_not_its_place(file, keys_for):
    write("here/config.json", "{}")
    write(f"here/{file}", "first")
    before = digest_with(**keys_for("here"))
    shutil.copytree("here", "there")
    assert digest_with(**keys_for("there")) == before
    write(f"there/{file}", "other")
    assert digest_with(**keys_for("there")) != before


def test_every_byte_of_large_weights_counts():
    weights = bytearray(6 * 2**20)
    Path("a.pt").write_bytes(weights)
    weights[20_000] = 1  # A sampled digest skips this one.
    Path("b.pt").write_bytes(weights)
    assert digest_with(pretrained="a.pt") != digest_with(pretrained="b.pt")


@pytest.mark.parametrize("key", ["pretrained", "tumornet"])
def test_a_trained_bundle_counts_as_its_model(key):
    copy = shutil.copytree(STORED / "bundles/tumornet", "copy")
    write("copy/eval/notes.txt", "no part of the model")
    assert digest_with(**{key: copy}) == digest_with(**{key: str(STORED / "bundles/tumornet")})
    assert digest_with(**{key: copy}) != digest_with(**{key: str(STORED / "bundles/paper")})


def test_an_edit_of_the_tumornets_steps_counts():
    config = Path(shutil.copytree(STORED / "bundles/tumornet", "copy"), "configs/inference.yaml")
    before = digest_with(tumornet="copy")
    config.write_text(config.read_text().replace("min_focus: 0.2", "min_focus: 0"))
    assert digest_with(tumornet="copy") != before


def test_names_the_machine_and_idle_keys_do_not_count():
    incidental = {"output_dir": "elsewhere", "manifest": "m.csv", "run_name": "x", "device": "cpu", "cache_gb": 1}
    assert digest_with(**incidental, idle=1) == digest_with()
    assert len({digest_with(), digest_with(epochs=1), digest_with(pretrained=True)}) == 3


def test_what_a_training_writes_and_folders_that_share_a_settings_name_do_not_count():
    handlers = [{"_target_": "TensorBoardStatsHandler", "log_dir": "runs/board"}, {"save_dir": "@kept"}, {"sep": "/"}]
    keys = {"stages": [*read_recipe("braf")["stages"], *handlers], "kept": "runs/kept"}
    before = digest_with(**keys)
    for folder in ("runs/board", "runs/kept", "out", "model", "braf", "inception_v3", "train"):
        write(f"{folder}/file", "written later")
    assert digest_with(**keys) == before


@pytest.mark.parametrize("edited", ["mine/scripts/steps.py", "weights.pt"])
def test_a_study_changes_with_its_scripts_and_its_weights(edited):
    def study_digest():
        keys = {"loss": OWN_STEP, "pretrained": "weights.pt", "backbone": "uni2"}
        chosen = recipe_for("nras", "wildtype,mutant", "mine", [], keys)
        return Plan(STORED / "bags/cohort.csv", chosen, Recipe("tumornet"), folds=2, repeats=1, seed=0).digest

    shutil.copytree(shipped_folder("bundles") / "mil", "mine")
    write("mine/scripts/steps.py", "FIRST = 1")
    write("weights.pt", "first")
    before = study_digest()
    assert study_digest() == before
    write(edited, "OTHER = 1")
    assert study_digest() != before
