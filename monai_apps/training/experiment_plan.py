"""An experiment's file, turned into the trainings that it stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from monai_apps.errors import UserError
from monai_apps.inference.config import shipped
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
        found = []
        for member, own in section.items():
            files, fixed = [*own.get("overlays", []), *overlays], {**shared, **own.get("settings", {})}
            used = used_by(config := merged_config(model, files, fixed))
            mine = {
                key: value
                for key, value in settings.items()
                if key in used or ("#" in key and key.partition("#")[0] in config)
            }
            chosen = mine | {key: value for key, value in fixed.items() if key in used or key not in config}
            found.append(
                Member(name=str(member), model=model, overlays=files, settings=chosen, tumornet=own.get("tumornet"))
            )
        return found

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
        if Path(member.name).name != member.name or member.name.startswith("."):
            raise UserError(f"{path}: the member '{member.name}' cannot name a folder; rename it")
    if unknown := [key for key in settings if not any(key in member.settings for member in everyone)]:
        raise UserError(f"--set {unknown[0]}: no member of this experiment uses it; see the keys in train.yaml")
    return plan
