"""An experiment's file, turned into the trainings that it stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from monai_apps.base.errors import UserError
from monai_apps.bundle.config import shipped
from monai_apps.training.launch import merged_config
from monai_apps.training.settings import used_by

SET_BY_THE_SWEEP = {"manifest", "output_dir", "run_name", "parent_run", "tumornet"}


@dataclass(frozen=True, kw_only=True)
class Member:
    name: str
    model: str
    overlays: list[str]
    settings: dict[str, Any]
    tumornet: str | None
    """The name of an earlier member."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    name: str
    title: str
    report: str | None
    needs_external: bool
    tumornets: list[Member]
    members: list[Member]


def experiment_file(name: str) -> Path:
    folder = shipped("mlflow") / "experiments"
    path = Path(name) if name.endswith((".yaml", ".yml")) else folder / f"{name}.yaml"
    if not path.is_file():
        known = ", ".join(sorted(file.stem for file in folder.glob("*.yaml")))
        raise UserError(f"no experiment '{name}'; choose from {known}, or give the path of a YAML file")
    return path


def read_plan(name: str, overlays: Sequence[str], settings: Mapping[str, Any]) -> Plan:
    """The user's overlays and settings apply to every member, but what the experiment's file sets wins over them."""
    path = experiment_file(name)

    def members(section: Mapping[str, Any], model: str, shared: Mapping[str, Any]) -> list[Member]:
        return [member(str(name), model, own, {**shared, **own.get("settings", {})}) for name, own in section.items()]

    def member(name: str, model: str, own: Mapping[str, Any], fixed: Mapping[str, Any]) -> Member:
        config = merged_config(model, files := [*own.get("overlays", []), *overlays], fixed)
        idle = config.keys() - used_by(config)
        given = {key: value for key, value in settings.items() if key.partition("#")[0] in config}
        chosen = {key: value for key, value in {**given, **fixed}.items() if key not in idle}
        return Member(name=name, model=model, overlays=files, settings=chosen, tumornet=own.get("tumornet"))

    try:
        file = yaml.safe_load(path.read_bytes())
        plan = Plan(
            name=path.stem,
            title=file["title"],
            report=file.get("report"),
            needs_external=file.get("needs_external", False),
            tumornets=members(file.get("tumornets", {}), "tumornet", {}),
            members=members(file["members"], file["model"], file.get("settings", {})),
        )
    except (yaml.YAMLError, KeyError, TypeError, AttributeError, FileNotFoundError) as error:
        raise UserError(f"{path}: not an experiment; it needs a title, a model and members") from error
    everyone = [*plan.tumornets, *plan.members]
    if odd := [one.name for one in everyone if Path(one.name).name != one.name or one.name.startswith(".")]:
        raise UserError(f"{path}: the member '{odd[0]}' cannot name a folder; rename it")
    if unknown := [key for key in settings if not any(key in one.settings for one in everyone)]:
        raise UserError(f"--set {unknown[0]}: no member of this experiment uses it; see the keys in train.yaml")
    return plan
