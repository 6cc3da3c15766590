"""A bundle with another's weights and a new decision, as `fuse` and `calibrate` write it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_apps.base.errors import UserError
from monai_apps.base.version import code_version
from monai_apps.bundle.saving import copy_parts, with_checksums, write_metadata
from monai_apps.bundle.trained import METADATA, Trained
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.cohort.seen import SCANS_FILE, Seen, scans_of
from monai_apps.output.files import write_text
from monai_apps.pipeline.model import SlideModel
from monai_apps.reports.cohort.model_card import INHERITED
from monai_apps.stats.class_calibration import Rule


def refuse_finished(out: Path, unfinished: str) -> None:
    """`unfinished` is the file that stands there while the command writes."""
    if (out / METADATA).is_file() and not (out / unfinished).exists():
        raise UserError(f"{out}: the bundle there would be overwritten; choose another --out")


def write_derived(model: SlideModel, out: Path, entries: Sequence[SlideEntry], rule: Rule, **changes: Any) -> Trained:
    """All but its summary, card and `eval/`. `cases` are those that it has now seen too."""
    trained = copy_parts(model, out)
    write_text(out / SCANS_FILE, json.dumps(scans_of(entries) | Seen.by([model.root]).scans, sort_keys=True))
    trained = replace(trained, calibration=rule, threshold=getattr(rule, "threshold", None), **changes)
    trained = with_checksums(out, replace(trained, code_version=code_version(), formerly={}))
    write_metadata(out, trained, model, model.bundle.summary["backbone"])
    return trained


def inherited_settings(model: SlideModel) -> dict[str, Any]:
    return {key: model.bundle.summary.get(key) for key in ("backbone", *INHERITED)}
