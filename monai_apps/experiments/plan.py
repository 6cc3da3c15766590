"""Reads an experiment's YAML file into the trainings that it stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from monai_apps.base.errors import UserError
from monai_apps.planning.early import experiment_file
from monai_apps.training.launch import merged_config
from monai_apps.training.used_keys import used_by


@dataclass(frozen=True, kw_only=True)
class Member:
    """One training of an experiment."""

    name: str
    model: str
    """The bundle that it trains, such as `braf`."""
    overlays: list[str]
    settings: dict[str, Any]
    tumornet: str | None
    """The name of the experiment's TumorNet that it uses."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """An experiment. Its `tumornets` are trained first, and only its `members` are compared."""

    name: str
    title: str
    report: str | None
    needs_external: bool
    tumornets: list[Member]
    members: list[Member]


def read_plan(name: str, overlays: Sequence[str], settings: Mapping[str, Any]) -> Plan:
    """Read an experiment. The user's overlays and settings apply to every member, but the file's own settings win."""
    path = experiment_file(name)

    def read_members(section: Mapping[str, Any], model: str, shared: Mapping[str, Any]) -> list[Member]:
        return [read_member(str(name), model, entry, shared, overlays, settings) for name, entry in section.items()]

    try:
        experiment = yaml.safe_load(path.read_bytes())
        plan = Plan(
            name=path.stem,
            title=experiment["title"],
            report=experiment.get("report"),
            needs_external=experiment.get("needs_external", False),
            tumornets=read_members(experiment.get("tumornets", {}), "tumornet", {}),
            members=read_members(experiment["members"], experiment["model"], experiment.get("settings", {})),
        )
    except (yaml.YAMLError, KeyError, TypeError, AttributeError, FileNotFoundError) as error:
        raise UserError("not an experiment", "it needs a title, a model and members", path) from error

    trainings = [*plan.tumornets, *plan.members]
    for member in trainings:
        if Path(member.name).name != member.name or member.name.startswith("."):
            raise UserError(f"the member '{member.name}' cannot name a folder", "rename it", path)
    for key in settings:
        if not any(key in member.settings for member in trainings):
            raise UserError(f"--set {key}: no member of this experiment uses it", "see the keys in train.yaml")
    return plan


def read_member(
    name: str,
    model: str,
    entry: Mapping[str, Any],
    shared_settings: Mapping[str, Any],
    user_overlays: Sequence[str],
    user_settings: Mapping[str, Any],
) -> Member:
    """Return the member that one entry of the file describes. It takes only the settings that its recipe uses."""
    overlays = [*entry.get("overlays", []), *user_overlays]
    file_settings = {**shared_settings, **entry.get("settings", {})}
    config = merged_config(model, overlays, file_settings)
    unused = config.keys() - used_by(config)
    applicable = {key: value for key, value in user_settings.items() if key.partition("#")[0] in config}
    settings = {key: value for key, value in (applicable | file_settings).items() if key not in unused}
    return Member(name=name, model=model, overlays=overlays, settings=settings, tumornet=entry.get("tumornet"))
