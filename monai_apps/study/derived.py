"""A bundle that has another's weights and a new decision. `melapath fuse` and `melapath calibrate` write these."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.base.version import code_version
from monai_apps.bundle.saving import copy_parts, with_checksums, write_metadata
from monai_apps.bundle.trained import COHORT_SUMMARY, Trained
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.seen import SCANS_FILE, SPLITS_FILE, Seen, scans_of
from monai_apps.cohort.tables import read_table
from monai_apps.networks.pretrained import as_tensors, save_tensors
from monai_apps.output.files import write_text
from monai_apps.output.ownership import discard
from monai_apps.pipeline.batch_check import summarize
from monai_apps.pipeline.model import SlideModel
from monai_apps.reports.cohort.model_card import INHERITED
from monai_apps.stats.calibration import FittedOn
from monai_apps.tasks.task import Rule
from monai_apps.training.held_out import Predictions


def write_derived(
    model: SlideModel, out: Path, entries: Sequence[SlideEntry], predictions: Predictions, rule: Rule, **changes: Any
) -> Trained:
    """Write all of the new bundle but its summary, its card and `eval/`, and return its metadata.

    `entries` are the slides that it has now seen too. `changes` replace fields of the metadata.
    """
    trained = copy_parts(model, out)
    # The first bundle's summary is of other patients than those that the new rule is fitted on.
    summary_file = out / f"models/{COHORT_SUMMARY}.pt"
    discard([summary_file])
    if summary := summarize(model.task, [entry for entry in entries if entry.split == rule_split(rule)], predictions):
        save_tensors(as_tensors(summary.to_stored()), summary_file)
    scans = scans_of(entries) | Seen.read([model.root]).scans
    write_text(out / SCANS_FILE, json.dumps(scans, sort_keys=True))
    trained = replace(trained.with_rule(rule), code_version=code_version(), formerly={}, **changes)
    trained = with_checksums(out, trained)
    write_metadata(out, trained, model, model.bundle.summary["backbone"])
    return trained


def rule_split(rule: Rule) -> str:
    return "calibration" if rule.fitted_on == FittedOn.CALIBRATION else "val"


def inherited_settings(model: SlideModel) -> dict[str, Any]:
    """Return the settings of the first bundle's training that the new one's card repeats."""
    return {key: model.bundle.summary.get(key) for key in ("backbone", *INHERITED)}


def extended_splits(root: Path, entries: Sequence[SlideEntry]) -> pd.DataFrame:
    """Return the table of splits of the bundle in `root`, with a row added for each slide that is new to it."""
    rows = []
    if (root / SPLITS_FILE).is_file():
        rows = read_table(root / SPLITS_FILE, ["patient"]).to_dict("records")
    known_slides = {row["slide_id"] for row in rows}
    for entry in entries:
        if entry.slide_id not in known_slides:
            cells = {"slide_id": entry.slide_id, "patient": entry.patient, "split": entry.split}
            rows.append(cells | {"fold": "", "fitted": "", "left_out": ""})
    newly_fitted = {entry.patient for entry in entries if entry.split == "val"}
    for row in rows:
        row["fitted"] = row["fitted"] == "True" or row["patient"] in newly_fitted
    return pd.DataFrame(rows)
