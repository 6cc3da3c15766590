"""The silent traps of `python -m monai.bundle`."""

import runpy
import subprocess
import sys
import time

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


def test_melapath_train_refuses_a_mistyped_key_before_torch_is_imported(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from monai_apps.cli.main import main; main()"
    (tmp_path / "cohort.csv").touch()
    words = ["train", "braf", "--manifest", tmp_path / "cohort.csv", "--out", tmp_path / "out", "--set", "epocs=3"]
    result = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and "did you mean epochs?" in result.stderr


@pytest.mark.parametrize("words", [["train", "braf"], ["crossval", "m.csv"], ["experiment", "bap1"]])
def test_a_key_that_is_typed_as_an_option_is_shown_its_place(melapath, words):
    said = melapath(*words, "--region", "tissue")
    assert (said.status, "--set region=VALUE" in said.err) == (2, True)


def test_a_long_step_is_not_silent_but_waiting_is(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LONGEST_SILENCE", 0.1)
    with progress.never_silent():
        for _ in progress.track([0], 1, "Counting"):
            time.sleep(0.5)
        assert "Counting: 0 of 1" in capsys.readouterr().err
        with progress.doing():
            capsys.readouterr()
            time.sleep(0.3)
            assert not capsys.readouterr().err
