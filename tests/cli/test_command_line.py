"""The silent traps of `python -m monai.bundle`."""

import json
import re
import runpy
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from monai_apps.base import progress
from monai_apps.base.errors import explain
from monai_apps.bundle.loading import Parts
from monai_apps.training import driver


@pytest.fixture
def typed(command, tiny, monkeypatch, tmp_path):
    """Run MONAI's own entry point in this process, up to the start of the work. Returns the config, or the error."""

    class Begun(BaseException):
        pass

    def begin(settings):
        raise Begun(settings.config | {"output_dir": str(driver.output_folder(Parts(settings.config)))})

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["", *command("braf", [], manifest=tiny["manifest"])[2:], *words])
        try:
            runpy.run_module("monai.bundle", run_name="__main__", alter_sys=True)
        except Begun as begun:
            return begun.args[0]
        except Exception as error:
            return explain(error)[0]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(driver, "train", begin)
    return run


@pytest.mark.parametrize("folder", ["2024_01", "runs#2", "1e3", "007", "a,b"])
def test_a_folder_name_stays_as_typed(typed, folder):
    assert typed("--output_dir", folder)["output_dir"] == folder


def test_false_is_false_and_an_exponent_is_a_number(typed):
    config = typed("--output_dir", "a", "--pretrained", "false", "--use_outlines=true", "--learning_rate", "1e-3")
    assert (config["pretrained"], config["use_outlines"], config["learning_rate"]) == (False, True, 0.001)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no output_dir is given"),
        (["quick.yaml", "--output_dir", "a"], "'quick.yaml' follows no option"),
        (["--output_dir", "a", "--epochs", "ten"], "give a whole number"),
        (["--output_dir", "a", "--clases", "a,b"], "did you mean --classes?"),
        (["--output_dir", "a", "--error_rate", "10"], "such as 0.1"),
        (["--output_dir", "a", "--independent", "maybe"], "give True or False"),
    ],
)
def test_a_mistake_is_named(typed, words, message):
    assert message in typed(*words)


def test_help_trains_nothing(typed, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        typed("--output_dir", "a", "--help")
    assert (stop.value.code, list(tmp_path.iterdir())) == (0, [])
    assert "tile_um" in capsys.readouterr().out


def test_a_mistyped_key_gets_one_line_with_the_nearest_real_one(command, tiny, tmp_path):
    words = command("braf", ["quick"], manifest=tiny["manifest"], output_dir=tmp_path / "a", epoch=3)
    result = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=False)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert (
        result.stderr.splitlines()[-1]
        == "error: this training of braf has no use for the key 'epoch'; did you mean --epochs?"
    )


def test_classes_stay_as_typed(typed):
    assert typed("--output_dir", "a", "--classes", "01,1e3,None")["classes"] == ["01", "1e3", "None"]


WITHOUT_TORCH = """
import json, sys
from monai_apps.cli.main import main
for words in json.loads(sys.argv[1]):
    sys.argv = ["melapath", *words.split(), "--out", "out"]
    try:
        main()
    except SystemExit as stop:
        assert "torch" not in sys.modules
        print(f"<{stop.code}>", file=sys.stderr)
"""
MISTAKES = {
    "train braf --manifest good.csv --set epocs=3": "did you mean epochs?",
    "train braf --manifest good.csv --set epochs=ten": "give a whole number",
    "train braf --manifest nowhere.csv": "nowhere.csv",
    "train braf --manifest good.csv": "no outline and no TumorNet",
    "train mil --manifest gone.csv": "no such file as",
    "train mil --manifest good.csv --set target=nras": "no column 'nras'",
    "train nuclei --manifest nowhere.csv": "nowhere.csv",
    "crossval bad.csv --target braf": "maybe",
    "crossval gone.csv --target braf": "no such file as",
    "crossval good.csv --target braf": "cannot fill 5 folds",
    "crossval good.csv --target braf --folds 2 --by age": "age",
    "crossval good.csv --target braf --overlay quik": "no overlay 'quik'",
    "crossval good.csv --target braf --set epocs=3": "did you mean epochs?",
    "experiment bap2 --manifest good.csv": "no experiment 'bap2'",
    "experiment bap1 --manifest bad.csv": "maybe",
    "features good.csv --backbone uni2 --layout clam": "trident or stamp",
    "predict good.csv --model bundles/paper --model bundles/paper": "two models of one kind",
    "explain good.csv --model bundles/paper --segmenter nowhere": "not a trained bundle",
    "nuclei good.csv --model bundles/paper": "a trained TumorNet",
    "overlap good.csv --model bundles/paper": "no slide has an ihc_annotation",
    "calibrate --manifest good.csv --model bundles/attention": "too few patients",
    "calibrate --manifest good.csv --model bundles/attention --sensitivity 95": "such as 0.95",
    "fuse --manifest good.csv --model bundles/attention --columns age": "no clinical column 'age'",
}


def test_a_mistake_in_the_arguments_or_the_manifest_is_refused_before_torch_is_imported(tmp_path):
    (tmp_path / "bundles").symlink_to(Path(__file__).parents[1] / "stored/format2/bundles")
    rows = "".join(f"{number}.svs,P{number},{label}\n" for number, label in enumerate(["WT", "mutant"] * 2))
    for number in range(4):
        (tmp_path / f"{number}.svs").write_text(str(number))
    for name, last_row in {"good": "", "bad": "4.svs,P4,maybe", "gone": "4.svs,P4,WT"}.items():
        (tmp_path / f"{name}.csv").write_text(f"slide,patient,braf\n{rows}{last_row}")
    words = [sys.executable, "-c", WITHOUT_TORCH, json.dumps(list(MISTAKES))]
    said = subprocess.run(words, capture_output=True, text=True, check=False, cwd=tmp_path).stderr
    messages = said.split("<2>\n")
    assert len(messages) == len(MISTAKES) + 1, said
    for message, expected in zip(messages, MISTAKES.values(), strict=False):
        assert expected in message.partition("error: ")[2]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("words", [["train", "braf"], ["crossval", "m.csv"], ["experiment", "bap1"]])
def test_a_key_that_is_typed_as_an_option_is_shown_its_place(melapath, words):
    said = melapath(*words, "--region", "tissue")
    assert (said.status, "--set region=VALUE" in said.err) == (2, True)


def test_a_log_gets_one_line_at_a_time_with_the_time_left_and_none_while_waiting(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.1)
    threads = threading.active_count()
    with progress.never_silent(), progress.never_silent():
        with progress.doing("Folds", 103) as folds:
            folds.skip(2)  # An earlier run has finished these, and they must not flatter the pace.
            time.sleep(0.3)
            folds.advance()
            assert threading.active_count() <= threads + 1
            assert folds.seconds_left == pytest.approx(100 * (folds.last_advance - folds.start), rel=0.02)
            for _ in progress.track([0], 1, "Steps"):
                time.sleep(0.4)
        assert re.search(r"^Folds: 3 of 103, about \d+ s left; Steps: 0 of 1$", capsys.readouterr().err, re.MULTILINE)
        with progress.waiting():
            capsys.readouterr()
            time.sleep(0.3)
            assert not capsys.readouterr().err
