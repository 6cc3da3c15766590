"""The benchmarks and `stored/make.py` are too slow for CI to run. These tests, and mypy, hold them to the code."""

import runpy
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from monai_apps.cli.main import app

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize("script", sorted(BENCHMARKS.glob("*.py")), ids=lambda script: script.stem)
def test_a_benchmark_imports_and_its_commands_can_be_built(script, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    names = runpy.run_path(str(script))
    if "app" in names:
        get_command(names["app"])


def test_the_commands_that_store_a_format_still_parse():
    make = runpy.run_path(str(Path(__file__).parent / "stored/make.py"))
    commands = get_command(app).commands
    for line in [*make["TRAININGS"], *make["PREDICTIONS"], *make["FOLDERS"]]:
        name, *words = shlex.split(line)
        commands[name].make_context(name, words)
