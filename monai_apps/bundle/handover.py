"""Where `python -m monai.bundle run` ends and melapath begins: a copy of the config, checked and as it was meant.

MONAI gives a component its own arguments alone, and its command line changes or drops some without a word. So this
module, and no other, looks up the running workflow and the words that were typed. It changes neither.
"""

import difflib
import inspect
import re
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any

import yaml
from monai.bundle import ConfigWorkflow

from monai_apps.base.errors import UserError, explain
from monai_apps.base.progress import say
from monai_apps.bundle.config import COUNT, KINDS, Config, is_text, mapped
from monai_apps.output.ownership import require_folder
from monai_apps.tracking.client import disable_telemetry

WORDS = {"true": True, "yes": True, "false": False, "no": False, "none": None, "null": None}
NUMBER = re.compile(r"[-+]?\d*\.?\d+e[-+]?\d+", re.IGNORECASE)
OVERLAY_SYNTAX = "--config_file \"['a.yaml','b.yaml']\""


@dataclass(frozen=True)
class Request:
    config: Config
    folder: Path
    """That of the config file."""
    typed: dict[str, str]
    """The options of the command line, if there is one."""

    @classmethod
    def of_monai(cls, name: str) -> "Request":
        """`name` is the config file whose first section is the help."""
        disable_telemetry()
        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("self"), ConfigWorkflow):
            frame = frame.f_back
        if frame is None:
            raise UserError(
                "this step needs a workflow; start it with python -m monai.bundle run, or monai.bundle.run()"
            )
        workflow, words = frame.f_locals["self"], []
        config, folder = mapped(workflow.parser.get(), lambda leaf: leaf), workflow.config_root_path.absolute()
        if Path(sys.argv[0]).parts[-3:] == ("monai", "bundle", "__main__.py"):
            sys.excepthook, words = print_one_line, sys.argv
        if {"--help", "-h"} & set(words):
            print((folder / name).read_text(encoding="utf-8").partition("\n# ---")[0])
            sys.exit(0)
        for word in {workflow.init_id, workflow.final_id} - {"initialize", "finalize", *config}:
            raise UserError(f"'{word}' follows no option and would be ignored; overlays are given as {OVERLAY_SYNTAX}")
        typed = {}
        for word, following in zip(words, [*words[1:], "--"], strict=False):
            key, equals, value = word.removeprefix("--").partition("=")
            if word.startswith("--") and key.replace("-", "_") in config and (equals or not following.startswith("--")):
                typed[key.replace("-", "_")] = value if equals else following
        return cls(config, folder, typed)

    def options(self, defaults: Collection[str] = ()) -> list[str]:
        """The keys that must have an effect. One of the `defaults` may be idle, under an overlay."""
        own = [key for key, value in self.config.items() if key not in defaults and not isinstance(value, dict | list)]
        return [*self.typed, *own]

    def as_meant(self, defaults: Config) -> Config:
        """Python Fire reads 2024_01 as a number, and cuts a path at a #."""
        given = self.config | {key: text for key, text in self.typed.items() if is_text(key)}
        known = {*defaults, *KINDS, *self.typed} & given.keys()
        return given | {key: as_meant(key, given[key], defaults.get(key)) for key in known}


def print_one_line(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if (explained := explain(error)) is None:
        sys.__excepthook__(kind, error, traceback)
    else:
        say(explained[0])
        sys.exit(explained[1])


def literal(text: str) -> str:
    """MONAI rewrites # in any text of a config, as part of an id, but leaves alone what an expression returns."""
    return "$" + repr(text).replace("#", r"\x23").replace("@", r"\x40") if "#" in text else text


def class_names(value: Any) -> list[str]:
    """From a,b or from a list, in which YAML may have taken yes for True."""
    if isinstance(value, str):
        try:
            value = yaml.load(f"[{value.strip('[]()')}]", yaml.BaseLoader) if value[:1] in "[(" else value.split(",")
        except yaml.YAMLError as error:
            raise UserError(f"classes is {value!r}; write them as in wildtype,mutant") from error
    names = value if isinstance(value, list) else [value]
    return [literal(("no", "yes")[name] if isinstance(name, bool) else str(name).strip()) for name in names]


def as_meant(key: str, value: Any, default: Any) -> Any:
    """`false` is no true string, and YAML's `1e-3` no string at all."""
    if isinstance(value, dict) or (isinstance(value, str) and value.startswith(("$", "@"))):
        return value
    if isinstance(value, str) and value.casefold() in WORDS:
        value = WORDS[value.casefold()]
    if is_text(key):
        if value is True and key != "pretrained":
            raise UserError(f"--{key} has no value; give it one")
        if value is None or isinstance(value, bool):
            return value
        return class_names(value) if key == "classes" else literal(str(value))
    if isinstance(value, str) and NUMBER.fullmatch(value):
        value = float(value)
    if isinstance(default, bool) and value not in (True, False):
        raise UserError(f"{key} is {value!r}; give True or False")
    if value is None and KINDS.get(key) == COUNT:
        return value
    counts = KINDS.get(key) == COUNT or (type(default) is int and default > 0)
    if counts and not (type(value) is int and value > 0):
        raise UserError(f"{key} is {value!r}; give a whole number above 0")
    if type(default) in (int, float) and not isinstance(value, int | float):
        raise UserError(f"{key} is {value!r}; give a number")
    if key == "seed" and not (type(value) is int and 0 <= value < 2**31):
        raise UserError(f"seed is {value!r}; give a whole number from 0 up")
    if key == "error_rate" and not 0 < value < 0.5:
        raise UserError(f"error_rate is {value!r}; give a share between 0 and 0.5, such as 0.1")
    return value


def refuse_ignored(config: Config, used: Collection[str], options: Iterable[str], what: str) -> None:
    for key in options:
        if key in config and key not in (*used, "bundle_root"):
            nearest = difflib.get_close_matches(key, [name for name in used if name in config], 1)
            hint = f"did you mean --{nearest[0]}?" if nearest else "leave it out"
            raise UserError(f"{what} has no use for the key '{key}'; {hint}")


def output_folder(parts: Any, *required: str) -> Path:
    """`parts` builds the config's ids."""
    for key in (*required, "output_dir"):
        if not parts[key]:
            raise UserError(f"no {key} is given; add --{key}")
    require_folder(Path(parts["output_dir"]))
    return Path(parts["output_dir"])
