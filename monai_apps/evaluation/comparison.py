"""Classifiers ranked on validation, and tested against each other where they share their patients."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from monai_apps.base.errors import UserError, remarks
from monai_apps.cohort.seen import CROSSVAL
from monai_apps.evaluation.metrics import overall, read_metrics
from monai_apps.evaluation.pairing import PAIRED_SCORES
from monai_apps.stats.auc import paired_delong
from monai_apps.stats.calibration import MIN_PATIENTS_PER_CLASS

RANKED_FIGURES = ("auc", "auc_low", "auc_high", "patients", "no_call", "failed")
TEST_COLUMNS = ["split", "first", "second", "patients", "left_out", "auc_difference", "z", "p", "p_adjusted", "note"]
TEST_TYPES = {"patients": "Int64", "left_out": "Int64"} | dict.fromkeys(
    ["auc_difference", "z", "p", "p_adjusted"], float
)


@dataclass(frozen=True)
class RunResults:
    """One run's metrics.csv and paired_scores.csv. Neither names a patient."""

    name: str
    metrics: pd.DataFrame
    scores: pd.DataFrame

    @classmethod
    def read(cls, name: str, folder: Path) -> Self:
        metrics_file = folder / "metrics.csv"
        columns = pd.read_csv(metrics_file, nrows=0).columns if metrics_file.is_file() else []
        if "nuclei" in columns:
            raise UserError("a segmenter, which has no AUC to rank", "compare val_object_f1 in MLflow", name)
        if not metrics_file.is_file() or not (folder / PAIRED_SCORES).is_file():
            raise UserError("no results", "give a finished training's output_dir, or its run in MLflow", name)
        if "auc" not in columns:
            raise UserError("this model has no classes, and so no AUC to rank", "compare its figures in MLflow", name)
        return cls(name, read_metrics(metrics_file), pd.read_csv(folder / PAIRED_SCORES, dtype={"patients": str}))

    def figures(self, split: str, level: str) -> dict[str, Any]:
        """Return the model's row of metrics over all sites. It is empty if that split was not measured."""
        rows = overall(self.metrics)
        rows = rows[(rows.variant == "") & (rows.split == split) & (rows.level == level)]
        return rows.iloc[0].to_dict() if len(rows) else {}

    def probabilities(self, split: str) -> pd.DataFrame:
        """Return each patient's probabilities, indexed by their number and their label."""
        return self.scores[self.scores.split == split].set_index(["unit", "label"]).filter(like="probability")

    def cohort_digest(self, split: str) -> str:
        """Return the digest of one split's patients and labels. It is empty if the run has no such split."""
        return next(iter(self.scores.patients[self.scores.split == split]), "")


def compared_splits(runs: Sequence[RunResults]) -> list[str]:
    """Return the splits whose figures are shown. The runs are ranked on the first."""
    are_studies = [bool(run.cohort_digest(CROSSVAL)) for run in runs]
    if all(are_studies):
        return [CROSSVAL]
    if any(are_studies):
        raise UserError("a cross-validation's figures and a training's are not alike", "compare runs of one kind")
    return ["val", "test"]


def require_one_task(runs: Sequence[RunResults]) -> None:
    models = sorted({run.metrics.model.iloc[0] for run in runs})
    if len(models) > 1:
        raise UserError(f"these runs predict different things ({', '.join(models)})", "compare runs of one model")
    probability_columns = {tuple(run.scores.filter(like="probability")) for run in runs}
    if len(probability_columns) > 1:
        raise UserError(f"these runs have different classes of {models[0]}", "compare runs with the same --classes")


def rank(runs: Sequence[RunResults]) -> pd.DataFrame:
    """Rank runs by the AUC of their validation patients, and then by that of tiles. Test figures never rank.

    The table's index is each run's place in `runs`.
    """
    require_one_task(runs)
    splits = compared_splits(runs)
    ranked_on = splits[0]
    warning = ""
    if len({run.cohort_digest(ranked_on) for run in runs}) > 1:
        warning = "not validated on the same patients, so the ranking is not fair"
    rows = []
    for run in runs:
        row = {"run": run.name, f"{ranked_on}_tile_auc": run.figures(ranked_on, "tile").get("auc")}
        for split in splits:
            figures = run.figures(split, "patient")
            row |= {f"{split}_{name}": figures.get(name) for name in RANKED_FIGURES}
        rows.append(row | {"note": remarks(warning, run.figures(ranked_on, "patient").get("note"))})
    order = [f"{ranked_on}_auc", f"{ranked_on}_tile_auc"]
    table = pd.DataFrame(rows).sort_values(order, ascending=False, kind="stable")
    table.insert(0, "rank", range(1, len(table) + 1))
    return table.convert_dtypes()


def paired_tests(runs: Sequence[RunResults]) -> pd.DataFrame:
    """Return DeLong's test for every pair of runs. `p_adjusted` is Benjamini and Hochberg's, within each split."""
    rows = []
    for split in ("val", "test", CROSSVAL):
        for first, second in itertools.combinations(runs, 2):
            if first.cohort_digest(split) or second.cohort_digest(split):
                names = {"split": split, "first": first.name, "second": second.name}
                rows.append(names | paired_test(first, second, split))
    table = pd.DataFrame(rows, columns=TEST_COLUMNS).astype(TEST_TYPES)
    for _, tested in table.dropna(subset="p").groupby("split"):
        table.loc[tested.index, "p_adjusted"] = false_discovery_control(tested.p)
    return table


def paired_test(first: RunResults, second: RunResults, split: str) -> dict[str, Any]:
    """Return the test on the patients whom both runs answered."""
    if first.cohort_digest(split) != second.cohort_digest(split):
        return {"note": "not scored on the same patients, so no paired test"}
    everyone = pd.concat({"first": first.probabilities(split), "second": second.probabilities(split)}, axis=1)
    answered = everyone.dropna()
    units = answered.index.get_level_values("unit")
    labels = answered.index.get_level_values("label").to_numpy()
    left_out = everyone.index.get_level_values("unit").nunique() - units.nunique()
    counts = {"patients": units.nunique(), "left_out": left_out}

    class_count = max(2, answered["first"].shape[1])  # Two classes share one column.
    if min((labels == label).sum() for label in range(class_count)) < MIN_PATIENTS_PER_CLASS:
        return counts | {"note": f"too few patients for a test (it takes {MIN_PATIENTS_PER_CLASS} in each class)"}
    test = paired_delong(labels, np.squeeze(answered["first"].to_numpy()), np.squeeze(answered["second"].to_numpy()))

    notes = []
    if left_out:
        notes.append(f"{left_out} patients had no answer from one run or both")
    if test.p is None:
        notes.append("the scores leave no variance to test with")
    if not units.is_unique:
        notes.append("approximate, since each patient stands once as tumour and once as other tissue")
    return counts | {"auc_difference": test.difference, "z": test.z, "p": test.p, "note": remarks(*notes)}
