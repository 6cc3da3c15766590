"""Where `python -m monai.bundle run` ends and melapath begins: a copy of the config, checked and as it was meant.

MONAI gives a component its own arguments alone, and its command line changes or drops some without a word. So this
module, and no other, looks up the running workflow and the words that were typed. It changes neither. melapath's own
commands know their config already, and look up nothing.
"""

import difflib
import inspect
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from monai.bundle import ConfigWorkflow

from monai_apps.base.errors import UserError, explain
from monai_apps.base.progress import say
from monai_apps.bundle.config import KEY_KINDS, Config, copy_config, is_text, read_config_text
from monai_apps.bundle.loading import Parts
from monai_apps.bundle.values import class_names, escape_text, intended_value
from monai_apps.output.ownership import require_folder
from monai_apps.tracking.client import disable_telemetry

OVERLAY_SYNTAX = "--config_file \"['a.yaml','b.yaml']\""


@dataclass(frozen=True)
class Request:
    """What the user asked for: a config with its overlays and options merged in, and not yet checked."""

    config: Config
    folder: Path
    """The folder of the first config file."""
    typed: dict[str, str]
    """The options on MONAI's command line, as they were typed. It is empty if there is no such command line."""

    @classmethod
    def from_running_workflow(cls, config_name: str) -> Self:
        """Return the request of the MONAI workflow that is running the caller.

        With --help, print the first section of the file `config_name` instead, and exit.
        """
        disable_telemetry()
        workflow = running_workflow()
        config = copy_config(workflow.parser.get())
        folder = workflow.config_root_path.absolute()
        arguments = []
        if Path(sys.argv[0]).parts[-3:] == ("monai", "bundle", "__main__.py"):
            sys.excepthook = print_one_line
            arguments = sys.argv
        if "--help" in arguments or "-h" in arguments:
            print(read_config_text(folder / config_name).partition("\n# ---")[0])
            sys.exit(0)
        # MONAI takes stray words for the ids of its first and last steps, and passes over ids that it cannot find.
        for word in (workflow.init_id, workflow.final_id):
            if word not in ("initialize", "finalize", *config):
                cause = f"'{word}' follows no option and would be ignored"
                raise UserError(cause, f"overlays are given as {OVERLAY_SYNTAX}")
        return cls(config, folder, typed_options(arguments, config))

    def options(self, defaults: Collection[str] = ()) -> list[str]:
        """Return the keys that must have an effect. One of the `defaults` need not: an overlay may leave it idle."""
        plain_keys = [key for key, value in self.config.items() if not isinstance(value, dict | list)]
        return [*self.typed, *(key for key in plain_keys if key not in defaults)]

    def as_meant(self, defaults: Config) -> Config:
        """Return the config with each key's value as the user meant it, or refuse a value that is wrong."""
        # Python Fire reads 2024_01 as a number, and cuts a path at a #.
        config = self.config | {key: text for key, text in self.typed.items() if is_text(key)}
        for key, value in config.items():
            if key in defaults or key in KEY_KINDS or key in self.typed:
                config[key] = intended_value(key, value, defaults.get(key))
        return config


def running_workflow() -> ConfigWorkflow:
    """Find the workflow that is building the caller, by walking up the stack."""
    frame = inspect.currentframe()
    while frame:
        caller = frame.f_locals.get("self")
        if isinstance(caller, ConfigWorkflow):
            return caller
        frame = frame.f_back
    raise UserError("this step needs a workflow", "start it with python -m monai.bundle run, or monai.bundle.run()")


def typed_options(arguments: Sequence[str], config: Config) -> dict[str, str]:
    """Return the text of each `--key value` and `--key=value` that sets a key of the config."""
    typed = {}
    for position, argument in enumerate(arguments):
        option, equals, value = argument.partition("=")
        key = option.removeprefix("--").replace("-", "_")
        if not option.startswith("--") or key not in config:
            continue
        following = arguments[position + 1 :]
        if equals:
            typed[key] = value
        elif following and not following[0].startswith("--"):
            typed[key] = following[0]
    return typed


def print_one_line(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """Print a user's mistake as one line, and a bug with its traceback. This serves as `sys.excepthook`."""
    explained = explain(error)
    if explained is None:
        sys.__excepthook__(kind, error, traceback)
        return
    message, exit_status = explained
    say(message)
    sys.exit(exit_status)


def as_overrides(settings: Mapping[str, Any]) -> Config:
    """Return a Python caller's settings in a form that MONAI keeps. It would drop a None, and rewrite a # in a text."""
    overrides: Config = {}
    for key, value in settings.items():
        if value is None:
            overrides[key] = "$None"
        elif not is_text(key) or not isinstance(value, str | Path):
            overrides[key] = value
        elif key == "classes":
            overrides[key] = class_names(str(value))
        else:
            overrides[key] = escape_text(str(value))
    return overrides


def refuse_ignored(config: Config, used: Collection[str], options: Iterable[str], job: str) -> None:
    """Refuse the first of the `options` that is not among the `used` ids. The message calls the work `job`."""
    for key in options:
        if key in config and key not in used and key != "bundle_root":
            nearest = difflib.get_close_matches(key, [name for name in used if name in config], n=1)
            remedy = f"did you mean --{nearest[0]}?" if nearest else "leave it out"
            raise UserError(f"{job} has no use for the key '{key}'", remedy)


def output_folder(parts: Parts, *required: str) -> Path:
    """Return a config's `output_dir`. Refuse the config if that, or one of the `required` keys, is not given."""
    for key in (*required, "output_dir"):
        if not parts[key]:
            raise UserError(f"no {key} is given", f"add --{key}")
    folder = Path(parts["output_dir"])
    require_folder(folder)
    return folder
