"""Runs ranked on validation, and tested against each other where they share their patients."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from monai_apps.base.errors import UserError, remarks
from monai_apps.cohort.seen import CROSSVAL
from monai_apps.evaluation.metrics import overall, read_metrics
from monai_apps.evaluation.pairing import PAIRED_SCORES
from monai_apps.stats.auc import paired_delong
from monai_apps.stats.calibration import MIN_PATIENTS_PER_CLASS

PAIR_COLUMNS = ["split", "first", "second", "patients", "left_out", "auc_difference", "z", "p", "p_adjusted", "note"]


@dataclass(frozen=True)
class RunResults:
    name: str
    metrics: pd.DataFrame
    scores: pd.DataFrame

    @classmethod
    def read(cls, name: str, folder: Path) -> "RunResults":
        if (folder / "metrics.csv").is_file() and "auc" not in pd.read_csv(folder / "metrics.csv", nrows=0):
            raise UserError(f"{name}: a segmenter, which has no AUC to rank; compare val_object_f1 in MLflow")
        if not (folder / "metrics.csv").is_file() or not (folder / PAIRED_SCORES).is_file():
            raise UserError(f"{name}: no results; give a finished training's output_dir, or its run in MLflow")
        metrics = read_metrics(folder / "metrics.csv")
        return cls(name, metrics, pd.read_csv(folder / PAIRED_SCORES, dtype={"patients": str}))

    def row(self, split: str, level: str) -> dict[str, Any]:
        own = overall(self.metrics).query("variant == '' and split == @split and level == @level")
        return own.iloc[0].to_dict() if len(own) else {}

    def of(self, split: str) -> pd.DataFrame:
        return self.scores[self.scores.split == split].set_index(["unit", "label"])

    def patients(self, split: str) -> str:
        return next(iter(self.of(split).patients), "")


def splits_of(runs: Sequence[RunResults]) -> list[str]:
    """Those that are compared; the first ranks."""
    if len(kinds := {bool(run.patients(CROSSVAL)) for run in runs}) > 1:
        raise UserError("a cross-validation's figures and a training's are not alike; compare runs of one kind")
    return [CROSSVAL] if kinds.pop() else ["val", "test"]


def rank(runs: Sequence[RunResults]) -> pd.DataFrame:
    """By validation AUC of patients, ties going to that of tiles. Test figures are shown, and never rank."""
    if len(models := sorted({run.metrics.model.iloc[0] for run in runs})) > 1:
        raise UserError(f"these runs predict different things ({', '.join(models)}); compare runs of one model")
    if len({tuple(run.scores.filter(like="probability")) for run in runs}) > 1:
        raise UserError(f"these runs have different classes of {models[0]}; compare runs with the same --classes")
    ranked_on = splits_of(runs)[0]
    same_patients = len({run.patients(ranked_on) for run in runs}) == 1
    records = []
    for run in runs:
        record = {"run": run.name, f"{ranked_on}_tile_auc": run.row(ranked_on, "tile").get("auc")}
        for split in splits_of(runs):
            row = run.row(split, "patient")
            record |= {f"{split}_{key}": row.get(key) for key in ("auc", "auc_low", "auc_high", "patients")}
            record |= {f"{split}_{key}": row.get(key) for key in ("no_call", "failed")}
        warning = "" if same_patients else "not validated on the same patients, so the ranking is not fair"
        records.append(record | {"note": remarks(warning, run.row(ranked_on, "patient").get("note"))})
    order = [f"{ranked_on}_auc", f"{ranked_on}_tile_auc"]
    table = pd.DataFrame(records).sort_values(order, ascending=False, kind="stable")
    table.insert(0, "rank", range(1, len(table) + 1))
    return table.convert_dtypes()


def paired_tests(runs: Sequence[RunResults]) -> pd.DataFrame:
    """DeLong's test for every pair. `p_adjusted` is Benjamini and Hochberg's, over the pairs of a split."""
    records = [
        {"split": split, "first": first.name, "second": second.name} | paired_test(first, second, split)
        for split in ("val", "test", CROSSVAL)
        for first, second in itertools.combinations(runs, 2)
        if first.patients(split) or second.patients(split)
    ]
    table = pd.DataFrame(records, columns=PAIR_COLUMNS).astype({"patients": "Int64", "left_out": "Int64"})
    table = table.astype(dict.fromkeys(["auc_difference", "z", "p", "p_adjusted"], float))
    for _, tested in table.dropna(subset="p").groupby("split"):
        table.loc[tested.index, "p_adjusted"] = false_discovery_control(tested.p)
    return table


def paired_test(first: RunResults, second: RunResults, split: str) -> dict[str, Any]:
    if first.patients(split) != second.patients(split):
        return {"note": "not scored on the same patients, so no paired test"}
    ours, theirs = (run.of(split).filter(like="probability") for run in (first, second))
    everyone = pd.concat([ours, theirs], axis=1, ignore_index=True).reset_index()
    both = everyone.dropna()
    counts = {"patients": both.unit.nunique(), "left_out": everyone.unit.nunique() - both.unit.nunique()}
    if min((both.label == label).sum() for label in range(max(2, ours.shape[1]))) < MIN_PATIENTS_PER_CLASS:
        return counts | {"note": f"too few patients for a test (it takes {MIN_PATIENTS_PER_CLASS} in each class)"}
    test = paired_delong(both.label.to_numpy(), *map(np.squeeze, np.hsplit(both.iloc[:, 2:].to_numpy(), 2)))
    notes = {
        f"{counts['left_out']} patients had no answer from one run or both": counts["left_out"],
        "the scores leave no variance to test with": test.p is None,
        "approximate, since each patient stands once as tumour and once as other tissue": not both.unit.is_unique,
    }
    note = "; ".join(note for note, applies in notes.items() if applies)
    return counts | {"auc_difference": test.difference, "z": test.z, "p": test.p, "note": note}
