"""A results folder, as `predict` fills it. Its tables and pages are all built from its records."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from monai_apps.base.errors import UserError
from monai_apps.output.files import write_text
from monai_apps.results.conversion import COMMAND, released_records
from monai_apps.results.record_folder import Layout, RecordFolder
from monai_apps.results.tables import PREDICTIONS
from monai_apps.tasks.answer import Answer

INDEX = "index.html"
MODEL_FOLDERS = ".models.json"
STUDY_RECORD = ".study.json"
"""This file marks the folder of a cross-validation."""
RESULTS = Layout(command=COMMAND, table=PREDICTIONS, convert=released_records, trusts_names=False)


def refuse_study(out: Path) -> None:
    """Refuse to write into a study, whose tables have the names of a prediction's and must stay out of fold."""
    if (out / STUDY_RECORD).is_file():
        raise UserError("holds a cross-validation, whose tables would be replaced", "choose another folder", out)


def listed_answers(folder: RecordFolder) -> list[Answer]:
    """Return the answers that predictions.csv shows."""
    return [answer for history in list(folder.listed.values()) for answer in history.answers]


def model_folders(out: Path) -> dict[str, list[str]]:
    """Return, for each `model_version` in a results folder, where its bundle and its TumorNet lay."""
    with suppress(FileNotFoundError):
        return json.loads((out / MODEL_FOLDERS).read_bytes())
    return {}


def add_model_folders(out: Path, folders: Mapping[str, list[str]]) -> None:
    """Note where the models lie, for the viewer to score again and for `evaluate` to ask whom they have seen."""
    write_text(out / MODEL_FOLDERS, json.dumps(model_folders(out) | dict(folders)))
