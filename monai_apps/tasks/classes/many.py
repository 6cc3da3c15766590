"""A label of three or more classes, such as the driver gene."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.stats.calibration import FittedOn
from monai_apps.stats.class_calibration import ClassCalibration, fit_class_calibration
from monai_apps.tasks.answer import Answer
from monai_apps.tasks.classes.base import Classes, numbers_in
from monai_apps.tasks.classes.judge import ManyClassJudge
from monai_apps.tasks.promise import Promise, PromiseKind
from monai_apps.tasks.task import Cells
from monai_apps.tasks.wording import ListCell, Scale, TileSides, percents


@dataclass(frozen=True, kw_only=True)
class ManyClasses(Classes):
    """Tables show each class's probability. The class that most exceeds its share of the patients leads."""

    judge_type = ManyClassJudge

    @property
    def findings(self) -> range:
        return range(len(self.classes))

    def columns(self, stem: str = "probability") -> list[str]:
        return [f"{stem}_{name}" for name in self.classes]

    def as_matrix(self, table: pd.DataFrame, stem: str = "probability") -> np.ndarray:
        return table[self.columns(stem)].to_numpy(float)

    def shown_class(self, answer: Answer) -> int:
        """Return the leading class. A slide with no call has none, and its heat map shows the second."""
        if answer.estimate is None:
            return 1
        return int(answer.rule.lead(np.array(answer.estimate)))

    # Deciding.

    def plain_rule(self) -> ClassCalibration:
        return ClassCalibration.plain(len(self.classes))

    def fit_rule(self, slides: pd.DataFrame, scores: np.ndarray, fitted_on: str, error_rate: float) -> ClassCalibration:
        return fit_class_calibration(slides, scores, error_rate, fitted_on)

    def rule_to_stored(self, rule: ClassCalibration) -> dict[str, Any]:
        return {
            "slope": rule.slope,
            "intercepts": rule.intercepts,
            "thresholds": rule.thresholds,
            "limits": rule.limits,
            "error_rate": rule.error_rate,
            "fitted_on": rule.fitted_on,
        }

    def rule_from_stored(self, stored: Mapping[str, Any]) -> ClassCalibration:
        return ClassCalibration(
            slope=stored["slope"],
            intercepts=stored["intercepts"],
            thresholds=stored["thresholds"],
            limits=stored["limits"],
            error_rate=stored["error_rate"],
            fitted_on=stored["fitted_on"],
        )

    def promise(self, rule: ClassCalibration) -> Promise:
        fitted_on = FittedOn(rule.fitted_on)
        if rule.limits is None:
            return Promise(kind=PromiseKind.NONE, fitted_on=fitted_on, error_rate=rule.error_rate)
        return Promise.of_conformal_rule(fitted_on, rule.error_rate)

    # Tables.

    def rule_cells(self, rule: ClassCalibration) -> Cells:
        limits: list[Any] = rule.limits or [None] * len(self.classes)
        threshold_cells = dict(zip(self.columns("threshold"), rule.thresholds, strict=True))
        limit_cells = dict(zip(self.columns("indeterminate_from"), limits, strict=True))
        return threshold_cells | limit_cells

    def rule_in(self, cells: Mapping[str, Any]) -> ClassCalibration:
        plain = self.plain_rule()
        return replace(
            plain,
            thresholds=numbers_in(cells, self.columns("threshold")) or plain.thresholds,
            limits=numbers_in(cells, self.columns("indeterminate_from")),
        )

    # Pages and pictures.

    def by_class(self, answer: Answer) -> dict[str, float]:
        return dict(zip(self.classes, answer.estimate or (), strict=True))

    def figures_in_words(self, answer: Answer) -> str:
        return ", ".join(f"{name} {probability:.2f}" for name, probability in self.by_class(answer).items())

    def numbers_in_words(self, answer: Answer) -> dict[str, list[str]]:
        """Return each class's probability, and the one from which it cannot be ruled out."""
        limits = answer.rule.limits or [None] * len(self.classes)
        pairs = zip(self.classes, answer.estimate or (), limits, strict=True)
        return {name: percents(probability, limit) for name, probability, limit in pairs}

    def probability_in_words(self, answer: Answer) -> str:
        return self.numbers_in_words(answer)[self.classes[self.shown_class(answer)]][0]

    def why_called(self, answer: Answer) -> list[str]:
        probabilities = self.by_class(answer)
        in_words = self.numbers_in_words(answer)
        leader = self.classes[self.shown_class(answer)]
        chances = ", ".join(f"{name} {probability}" for name, (probability, _) in in_words.items())
        sentences = [f"By class: {chances}."]
        if max(probabilities.values()) > self.shown_probability(answer):
            sentences.append(f"{leader} leads because it is likeliest compared with how common each class is.")
        for name, limit in zip(self.classes, answer.rule.limits or (), strict=False):
            if name != leader and probabilities[name] >= limit:
                sentences.append(f"{name} cannot be ruled out, which takes under {in_words[name][1]}.")
        return sentences

    def scales(self, answer: Answer) -> tuple[list[Scale], str]:
        rule = answer.rule
        in_words = self.numbers_in_words(answer)
        scales = []
        for number, (name, probability) in enumerate(self.by_class(answer).items()):
            is_rival = rule.limits is not None and number != self.shown_class(answer)
            band = (rule.limits[number], 1.0) if is_rival else None
            label = f"{name}: {in_words[name][0]}"
            scales.append(Scale(label=label, value=probability, threshold=rule.thresholds[number], band=band))
        key = "Each dot is this slide, and each line is how common the class is."
        return scales, f"{key} A dot in a shaded band makes it too close to call." if rule.limits else key

    def list_cell(self, answer: Answer) -> ListCell:
        """Sort by the leading class first, and then by its probability."""
        cell = super().list_cell(answer)
        return replace(cell, order=cell.order + self.shown_class(answer))

    def class_mark(self, number: int) -> str:
        """Skip the first mark, an empty circle, since it would read as the absence of a finding."""
        return super().class_mark(number + 1)

    def tile_sides(self, answer: Answer) -> TileSides:
        return TileSides(above=self.phrase(self.shown_class(answer)), below="another class", dividing_value=0.5)
