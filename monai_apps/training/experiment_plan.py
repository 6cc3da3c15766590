"""An experiment's file, turned into the trainings that it stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from monai_apps.errors import UserError
from monai_apps.inference.stored import shipped
from monai_apps.training.launch import config_files
from monai_apps.training.settings import recipe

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


def parse_settings(assignments: Sequence[str]) -> dict[str, Any]:
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or key in SET_BY_THE_SWEEP:
            raise UserError(
                f"--set {assignment}: write KEY=VALUE, for a key other than {', '.join(sorted(SET_BY_THE_SWEEP))}"
            )
        try:
            settings[key] = value if key == "tumor_label" else yaml.safe_load(value)
        except yaml.YAMLError:
            settings[key] = value
    return settings


def read_plan(name: str, overlays: Sequence[str], settings: Mapping[str, Any]) -> Plan:
    """The user's overlays and settings apply to every member, but what the experiment's file sets wins over them."""
    path = experiment_file(name)

    def members(section: Mapping[str, Any], model: str, shared: Mapping[str, Any]) -> list[Member]:
        known = {key: value for key, value in settings.items() if key.partition("#")[0] in recipe(model)}
        return [
            Member(
                name=str(member),
                model=model,
                overlays=[*own.get("overlays", []), *overlays],
                settings={**known, **shared, **own.get("settings", {})},
                tumornet=own.get("tumornet"),
            )
            for member, own in section.items()
        ]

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
    for member in everyone:
        config_files(member.model, member.overlays)
        if Path(member.name).name != member.name or member.name.startswith("."):
            raise UserError(f"{path}: the member '{member.name}' cannot name a folder; rename it")
    if unknown := [key for key in settings if not any(key in member.settings for member in everyone)]:
        raise UserError(f"--set {unknown[0]}: no such key in this experiment's bundles; see their train.yaml")
    return plan
