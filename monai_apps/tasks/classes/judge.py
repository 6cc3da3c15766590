"""The figures of a classifier: the AUC, the rates at its threshold, and its wrong calls. A gap's note says why."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pandas as pd

from monai_apps.base.errors import remarks
from monai_apps.stats.auc import auc, delong_interval, kept_wide, mean_auc
from monai_apps.stats.bootstrap import cluster_interval
from monai_apps.stats.calibration import MIN_PATIENTS_PER_CLASS
from monai_apps.stats.call_metrics import CALIBRATION_LINE_COLUMNS, calibration_line, rate_intervals
from monai_apps.tasks.judge import Figures, Judge, Plot
from monai_apps.tasks.scores import Level, Scores

if TYPE_CHECKING:
    from monai_apps.tasks.classes.base import Classes

FIGURES_WITH_INTERVALS = ["sensitivity", "specificity", "precision", "npv", *CALIBRATION_LINE_COLUMNS]
INTERVALS = [f"{name}_{end}" for name in FIGURES_WITH_INTERVALS for end in ("low", "high")]
FIGURES = [
    *("auc", "auc_low", "auc_high", "accuracy", "sensitivity", "specificity", "precision", "f1", "dice", "brier"),
    *("npv", *CALIBRATION_LINE_COLUMNS, *INTERVALS),
]
TOO_FEW_PATIENTS = f"too few patients for an interval (it takes {MIN_PATIENTS_PER_CLASS} in each class)"


@dataclass(frozen=True)
class Calls:
    """For each unit, the number of its leading class, and whether it is too close to call."""

    lead: np.ndarray
    is_close: np.ndarray


class ClassJudge(Judge):
    """Judges each class that has a column against all the others."""

    task: "Classes"

    titles: ClassVar[dict[str, str]] = {
        "auc": "AUC",
        "sensitivity": "Sensitivity",
        "specificity": "Specificity",
        "precision": "Positive predictive value",
        "npv": "Negative predictive value",
        "calibration_slope": "Calibration slope (ideally 1)",
        "calibration_intercept": "Calibration intercept (ideally 0)",
    }
    chance = 0.5
    explanation = (
        "The AUC is how often a model gives the higher score to the right one of two cases that differ: 0.5 is chance, "
        "and 1 is always."
    )
    when_undefined = "one class only"
    levels = (Level.TILE, Level.SLIDE, Level.PATIENT)
    count_columns = ("indeterminate", "wrong_calls")
    plot_names = ("roc", "reliability")
    makes_calls = True

    @property
    def figure_columns(self) -> list[str]:
        return FIGURES

    def validation_figure(self, labels: np.ndarray, scores: np.ndarray) -> float:
        return mean_auc(labels, scores)

    def draw(self, name: str, scores: Scores, metrics: pd.DataFrame) -> Plot:
        from monai_apps.tasks.classes.plots import plot_reliability, plot_roc  # Reading a manifest needs no matplotlib.

        return plot_roc(self, scores, metrics) if name == "roc" else plot_reliability(self, scores)

    def row_name(self, number: int) -> str:
        """Return what the column `class` of metrics.csv holds for one class."""
        return self.task.classes[number]

    def against_rest(self, units: pd.DataFrame) -> dict[int, pd.DataFrame]:
        """Return, for each class that has a column, the units with a `label` of 1 for it and with its `probability`."""
        return {
            number: units.assign(label=(units.label == number).astype(int), probability=units[column])
            for number, column in zip(self.task.findings, self.task.columns(), strict=True)
        }

    def follows_rule(self, level: Level) -> bool:
        """Return whether units are called by the model's rule. It is for calibrated probabilities, which tiles lack."""
        return level != Level.TILE

    def calls(self, scores: Scores, level: Level, units: pd.DataFrame) -> Calls:
        probabilities = self.task.as_matrix(units)
        rule = scores.rule if self.follows_rule(level) else self.task.plain_rule()
        calls = Calls(rule.lead(probabilities), rule.is_close(probabilities))
        if self.follows_rule(level) and scores.rules_by_patient:
            for patient, rows in units.groupby("patient").indices.items():
                rule = scores.rules_by_patient.get(str(patient), scores.rule)
                calls.lead[rows] = rule.lead(probabilities[rows])
                calls.is_close[rows] = rule.is_close(probabilities[rows])
        return calls

    def count_calls(self, level: Level, calls: Calls, labels: np.ndarray, among: np.ndarray | bool = True) -> Figures:
        """Return how many of the units `among` were too close to call, and how many got a wrong call."""
        if not self.makes_calls or level == Level.TILE:
            return {}
        is_wrong = ~calls.is_close & (calls.lead != labels)
        return {"indeterminate": int((calls.is_close & among).sum()), "wrong_calls": int((is_wrong & among).sum())}

    def class_figures(
        self, units: pd.DataFrame, level: Level, is_called: np.ndarray, names: Sequence[str], with_line: bool
    ) -> Figures:
        """Return the figures of one class against the rest. `names` are those of the rest and of the class."""
        labels = units.label.to_numpy()
        figures = discrimination(units, level, names) | rates_at_threshold(labels, is_called)
        if level != Level.TILE:
            figures |= rate_intervals(labels == 1, is_called, units.patient.to_numpy())
        if with_line:
            figures |= calibration_line(labels, units.probability.to_numpy(float))
        if len(units):
            figures["brier"] = float(np.square(units.probability - units.label).mean())
            if not is_called.any():
                figures["note"] = remarks(figures["note"], f"nothing was called {names[1]}, so no precision")
        return figures

    def gets_calibration_line(self, scores: Scores, level: Level, is_whole: bool) -> bool:
        return self.makes_calls and level == Level.PATIENT and is_whole and not scores.variant


class TwoClassJudge(ClassJudge):
    """The figures of the finding are those of the model."""

    template = "two_classes"

    def row_name(self, number: int) -> str:
        return ""

    def measure(self, scores: Scores, level: Level, slides: pd.DataFrame, is_whole: bool) -> dict[str, Figures]:
        units = scores.units(level, slides)
        calls = self.calls(scores, level, units)
        with_line = self.gets_calibration_line(scores, level, is_whole)
        figures = self.class_figures(self.against_rest(units)[1], level, calls.lead == 1, self.task.classes, with_line)
        return {"": figures | self.count_calls(level, calls, units.label.to_numpy(int))}


class ManyClassJudge(ClassJudge):
    """The model's figures are the means of those of its classes."""

    template = "many_classes"

    def measure(self, scores: Scores, level: Level, slides: pd.DataFrame, is_whole: bool) -> dict[str, Figures]:
        units = scores.units(level, slides)
        labels = units.label.to_numpy(int)
        calls = self.calls(scores, level, units)
        with_line = self.gets_calibration_line(scores, level, is_whole)
        by_class = {}
        for number, class_units in self.against_rest(units).items():
            name = self.task.classes[number]
            figures = self.class_figures(class_units, level, calls.lead == number, (f"not {name}", name), with_line)
            by_class[name] = figures | self.count_calls(level, calls, labels, among=labels == number)

        mean = self.mean_figures(list(by_class.values()), units)
        mean["accuracy"] = (calls.lead == labels).mean() if len(units) else None
        return {"": mean | self.count_calls(level, calls, labels), **by_class}

    def mean_figures(self, by_class: Sequence[Figures], units: pd.DataFrame) -> Figures:
        """Return the means. One that lacked a class would pass for that of all, so it stays empty."""
        mean = pd.DataFrame(by_class).reindex(columns=FIGURES).astype(float).mean(skipna=False).to_dict()
        mean |= dict.fromkeys([*CALIBRATION_LINE_COLUMNS, *INTERVALS], np.nan)
        if np.isnan(mean["auc"]):
            return mean | {"note": "a class has no patient with an answer, so no mean AUC"}
        if np.isnan(mean["auc_low"]):
            return mean | {"note": TOO_FEW_PATIENTS}
        interval = cluster_interval(units.label.to_numpy(int), self.task.as_matrix(units), units.patient.to_numpy())
        fewest, next_fewest, *_ = sorted(units.groupby("label").patient.nunique())
        return mean | auc_interval_cells(*kept_wide(interval, mean["auc"], fewest, next_fewest))


def auc_interval_cells(low: float, high: float) -> Figures:
    return {"auc_low": low, "auc_high": high, "note": ""}


def discrimination(units: pd.DataFrame, level: Level, names: Sequence[str]) -> Figures:
    """Return the AUC and its interval, as far as there are patients for them, and a note."""
    negatives = units.patient[units.label == 0].nunique()
    positives = units.patient[units.label == 1].nunique()
    if negatives == 0 and positives == 0:
        return {"note": "no slide got an answer"}
    if negatives == 0 or positives == 0:
        present = names[1] if positives else names[0]
        return {"note": f"only one class ({present}), so no AUC"}

    labels = units.label.to_numpy(int)
    probabilities = units.probability.to_numpy(float)
    figures = {"auc": auc(labels, probabilities)}
    if min(negatives, positives) < MIN_PATIENTS_PER_CLASS:
        return figures | {"note": TOO_FEW_PATIENTS}
    if level == Level.PATIENT and units.patient.is_unique:
        interval = delong_interval(labels, probabilities)
    else:
        interval = cluster_interval(labels, probabilities, units.patient.to_numpy())
    return figures | auc_interval_cells(*kept_wide(interval, figures["auc"], positives, negatives))


def rates_at_threshold(labels: np.ndarray, is_called: np.ndarray) -> Figures:
    """Return the accuracy, the sensitivity and their like. A rate among nobody is None."""
    counts = np.bincount(2 * labels + is_called, minlength=4).tolist()
    true_negative, false_positive, false_negative, true_positive = counts
    fractions = {
        "accuracy": (true_positive + true_negative, len(labels)),
        "sensitivity": (true_positive, true_positive + false_negative),
        "specificity": (true_negative, true_negative + false_positive),
        "precision": (true_positive, true_positive + false_positive),
        "npv": (true_negative, true_negative + false_negative),
        "f1": (2 * true_positive, 2 * true_positive + false_positive + false_negative),
    }
    return {name: part / whole if whole else None for name, (part, whole) in fractions.items()}
