"""The running `monai.bundle` workflow, and the checks that its command line lacks."""

import difflib
import inspect
import re
import sys
from pathlib import Path
from types import TracebackType
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow

from monai_apps.errors import UserError, explain
from monai_apps.inference.stored import INFERENCE_CONFIG, read_trained, recipe_folder, references, trained_part
from monai_apps.ownership import require_folder
from monai_apps.progress import say
from monai_apps.tracking.client import disable_telemetry

# Python Fire reads 2024_01 as a number, and cuts a path at a #.
TEXT_KEYS = {
    "manifest",
    "output_dir",
    "dataset_dir",
    "bundle_root",
    "tumornet",
    "pretrained",
    "tumor_label",
    "run_name",
    "backbone",
    "feature_cache",
}
WORDS = {"true": True, "yes": True, "false": False, "no": False, "none": None, "null": None}
NUMBER = re.compile(r"[-+]?\d*\.?\d+e[-+]?\d+", re.IGNORECASE)
COUNTS = {"epochs", "batch_size", "max_steps", "folds", "tiles_per_pass", "tiles_per_epoch", "region_epochs"}
OVERLAY_SYNTAX = "--config_file \"['a.yaml','b.yaml']\""


def running_workflow() -> ConfigWorkflow | None:
    """MONAI hands a component its own arguments only; the whole config, with its overrides, is up the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(owner := frame.f_locals.get("self"), ConfigWorkflow):
            return owner
        frame = frame.f_back
    return None


def running_config() -> dict[str, Any]:
    workflow = running_workflow()
    if workflow is None:
        raise UserError("this step needs a workflow; start it with python -m monai.bundle run, or monai.bundle.run()")
    return workflow.parser.get()


def bundle_root() -> str:
    """The bundle that the running config lies in, wherever it has been moved."""
    workflow = running_workflow()
    return str(workflow.config_root_path.absolute().parent) if workflow else "."


def print_one_line(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if (explained := explain(error)) is None:
        sys.__excepthook__(kind, error, traceback)
    else:
        say(explained[0])
        sys.exit(explained[1])


def check_command_line(model: str, recipe: str, required: list[str]) -> None:
    """The first step of a workflow. `recipe` names the config of `model` whose keys are the valid ones."""
    disable_telemetry()
    config, workflow = running_config(), running_workflow()
    assert workflow is not None
    recipe_file = recipe_folder(model) / "configs" / recipe
    defaults = ConfigParser.load_config_file(recipe_file)
    typed = {}
    if Path(sys.argv[0]).parts[-3:] == ("monai", "bundle", "__main__.py"):
        sys.excepthook = print_one_line
        if {"--help", "-h"} & set(sys.argv):
            print(recipe_file.read_text(encoding="utf-8").partition("\n# ---")[0])
            sys.exit(0)
        typed = as_typed(sys.argv)
    for word in (workflow.init_id, workflow.final_id):
        if word not in config and word not in ("initialize", "finalize"):
            raise UserError(f"'{word}' follows no option and would be ignored; overlays are given as {OVERLAY_SYNTAX}")
    used = references(config)
    for key, value in config.items():
        if key not in defaults and key not in used and not isinstance(value, dict | list):
            nearest = difflib.get_close_matches(key, [name for name in defaults if name != "run"], 1, 0)[0]
            raise UserError(f"{recipe} of {model} has no key '{key}'; did you mean --{nearest}?")
    defaults = dict.fromkeys(TEXT_KEYS) | defaults
    meant = {key: as_meant(key, typed.get(key, config[key]), defaults[key]) for key in defaults if key in config}
    workflow.parser.update({key: value for key, value in meant.items() if value is not config[key]})
    for key in required:
        if not config.get(key):
            raise UserError(f"no {key} is given; add --{key}")
    require_folder(Path(workflow.parser.get_parsed_content("output_dir")))


def as_typed(arguments: list[str]) -> dict[str, str]:
    typed = {}
    for word, following in zip(arguments, [*arguments[1:], "--"], strict=True):
        key, equals, value = word.removeprefix("--").partition("=")
        key = key.replace("-", "_")
        if word.startswith("--") and key in TEXT_KEYS and (equals or not following.startswith("--")):
            typed[key] = value if equals else following
    return typed


def literal(text: str) -> str:
    """MONAI rewrites # in any text of a config, as part of an id, but leaves alone what an expression returns."""
    return "$" + repr(text).replace("#", r"\x23").replace("@", r"\x40") if "#" in text else text


def as_meant(key: str, value: Any, default: Any) -> Any:
    """`false` is no true string, and YAML's `1e-3` no string at all."""
    if isinstance(value, dict) or (isinstance(value, str) and value.startswith(("$", "@"))):
        return value
    if isinstance(value, str) and value.casefold() in WORDS:
        value = WORDS[value.casefold()]
    if key in TEXT_KEYS:
        if value is True and key != "pretrained":
            raise UserError(f"--{key} has no value; give it one")
        return value if value is None or isinstance(value, bool) else literal(str(value))
    if isinstance(value, str) and NUMBER.fullmatch(value):
        value = float(value)
    if isinstance(default, bool) and value not in (True, False):
        raise UserError(f"{key} is {value!r}; give True or False")
    if key in COUNTS and not (value is None and default is None) and not (type(value) is int and value > 0):
        raise UserError(f"{key} is {value!r}; give a whole number above 0")
    if type(default) in (int, float) and not isinstance(value, int | float):
        raise UserError(f"{key} is {value!r}; give a number")
    if key == "error_rate" and not 0 < value < 0.5:
        raise UserError(f"error_rate is {value!r}; give a share between 0 and 0.5, such as 0.1")
    return value


def adopt_trained_network(bundle_root: str, model: str) -> None:
    """Let the untrained bundle's inference.yaml run a trained `bundle_root`, whatever network that was trained with."""
    root, workflow = Path(bundle_root), running_workflow()
    if (trained := read_trained(root).model) != model:
        raise UserError(f"{root}: a {trained} bundle, not {model}; run it with its own {INFERENCE_CONFIG}")
    if workflow and workflow.config_root_path.resolve() != (root / "configs").resolve():
        workflow.parser.update(trained_part(ConfigParser.load_config_file(root / INFERENCE_CONFIG)))
