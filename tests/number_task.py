"""The smallest whole task: one number for each patient. `docs/development.md` points here as the pattern to copy."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

from monai_apps.tasks.judge import Judge
from monai_apps.tasks.task import Task
from monai_apps.tasks.wording import Card, CardKind, ListCell, Measure, TileSides, basis_of


@dataclass(frozen=True)
class Line:
    """The rule: a straight line from the network's score to the estimate."""

    slope: float = 1.0
    intercept: float = 0.0
    error_rate: float = 0.1


class NumberJudge(Judge):
    titles: ClassVar = {"spearman": "Spearman's correlation"}
    chance = 0.0
    explanation = "A correlation of 1 puts all patients in the right order, and 0 is chance."

    def measure(self, scores, level, slides, is_whole):
        units = scores.units(level, slides)
        if len(units) < 5:
            return {"": {"note": "too few patients"}}
        correlation = spearmanr(units.label, units.value).statistic
        low, high = np.tanh(np.arctanh(correlation) + np.array([-1.96, 1.96]) / np.sqrt(len(units) - 3))
        return {"": {"spearman": correlation, "spearman_low": low, "spearman_high": high}}

    def validation_figure(self, labels, scores):
        return float(spearmanr(labels.ravel(), scores.ravel()).statistic)


@dataclass(frozen=True, kw_only=True)
class Number(Task):
    judge_type = NumberJudge

    @classmethod
    def from_stored(cls, stored):
        return cls(name=stored["model"], title=stored["model"].capitalize())

    def to_stored(self):
        return {"model": self.name, "task": "number"}

    # Labels and the network.

    def read_label(self, cells):
        return float(cells[0]) if cells[0] else None

    def strata(self, labels):
        quarters = pd.qcut(pd.Series(labels).rank(method="first"), 4, labels=False)
        return quarters.astype(str).to_dict()

    def encode(self, label):
        return float(label)

    @property
    def output_names(self):
        return ("value",)

    def loss(self, labels, label_smoothing):
        return {"_target_": "torch.nn.MSELoss"}

    # Deciding.

    def plain_rule(self):
        return Line()

    def fit_rule(self, slides, scores, fitted_on, error_rate):
        slope, intercept = np.polyfit(scores[:, 0], slides.label, 1)
        return Line(float(slope), float(intercept), error_rate)

    def estimate(self, rule, scores):
        return np.round(rule.slope * scores + rule.intercept, 6)

    def call(self, rule, estimate):
        return ""

    def promise(self, rule):
        return None

    # Tables.

    @property
    def estimate_columns(self):
        return ["value"]

    def rule_cells(self, rule):
        return {}

    def rule_in(self, cells):
        return Line()

    def score_columns(self, scores, variant=""):
        return {f"value_{variant}" if variant else "value": scores[:, 0]}

    def scores_in(self, tiles, variant=""):
        return tiles[[f"value_{variant}" if variant else "value"]].to_numpy()

    # Pages and pictures.

    def summary(self, answer):
        return f"{self.title} {answer.estimate[0]:.2f}"

    def card(self, answer):
        sentences = [f"It is estimated from {basis_of(answer)}."]
        return Card(title=self.title, kind=CardKind.UNPROVEN, headline=self.summary(answer), sentences=sentences)

    def list_cell(self, answer):
        return ListCell(kind=CardKind.UNPROVEN, text=self.summary(answer), group="estimated", order=answer.estimate[0])

    def measures(self, answer):
        return [Measure(column="value", legend=self.title, dicom_code=self.name.upper(), low=-2, high=2)]

    def tile_sides(self, answer):
        return TileSides(above=f"a high {self.name}", below=f"a low {self.name}", dividing_value=0)
