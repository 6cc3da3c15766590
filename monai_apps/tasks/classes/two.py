"""A label of two classes, such as BRAF wild type or mutant. The second class is the finding."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from monai_apps.stats.calibration import CALL_THRESHOLD, Calibration, FittedOn, fit_calibration
from monai_apps.tasks.answer import Answer
from monai_apps.tasks.classes.base import INDETERMINATE, Classes, numbers_in
from monai_apps.tasks.classes.judge import TwoClassJudge
from monai_apps.tasks.promise import Promise, PromiseKind
from monai_apps.tasks.task import Cells
from monai_apps.tasks.wording import ListCell, Scale, TileSides, percent, percents

FINDING = 1


@dataclass(frozen=True, kw_only=True)
class TwoClasses(Classes):
    """Tables show one probability, that of the finding. A threshold divides the calls, with a band around it."""

    judge_type = TwoClassJudge

    @property
    def findings(self) -> range:
        return range(FINDING, FINDING + 1)

    def columns(self, stem: str = "probability") -> list[str]:
        return [stem]

    def as_matrix(self, table: pd.DataFrame, stem: str = "probability") -> np.ndarray:
        finding = table[[stem]].to_numpy(float)
        return np.hstack([1 - finding, finding])

    def shown_class(self, answer: Answer) -> int:
        return FINDING

    # Deciding.

    def plain_rule(self) -> Calibration:
        return Calibration()

    def fit_rule(self, slides: pd.DataFrame, scores: np.ndarray, fitted_on: str, error_rate: float) -> Calibration:
        return fit_calibration(slides.assign(score=scores[:, FINDING]), error_rate, fitted_on)

    def rule_to_stored(self, rule: Calibration) -> dict[str, Any]:
        return {
            "slope": rule.slope,
            "intercept": rule.intercept,
            "threshold": rule.threshold,
            "low": rule.low,
            "high": rule.high,
            "error_rate": rule.error_rate,
            "fitted_on": rule.fitted_on,
            "screen": rule.screen,
        }

    def rule_from_stored(self, stored: Mapping[str, Any]) -> Calibration:
        return Calibration(
            slope=stored["slope"],
            intercept=stored["intercept"],
            threshold=stored["threshold"],
            low=stored["low"],
            high=stored["high"],
            error_rate=stored["error_rate"],
            fitted_on=stored["fitted_on"],
            screen=stored.get("screen", ""),
        )

    def promise(self, rule: Calibration) -> Promise | None:
        fitted_on = FittedOn(rule.fitted_on)
        if rule.screen:
            return Promise(
                kind=PromiseKind.SCREEN, fitted_on=fitted_on, error_rate=rule.error_rate, statement=rule.screen
            )
        if rule.low is None:
            return Promise(
                kind=PromiseKind.NONE, fitted_on=fitted_on, error_rate=rule.error_rate, threshold=rule.threshold
            )
        return Promise.of_conformal_rule(fitted_on, rule.error_rate)

    # Tables.

    def rule_cells(self, rule: Calibration) -> Cells:
        return {"threshold": rule.threshold, "indeterminate_from": rule.low, "indeterminate_to": rule.high}

    def rule_in(self, cells: Mapping[str, Any]) -> Calibration:
        (threshold,) = numbers_in(cells, ["threshold"]) or [CALL_THRESHOLD]
        band = numbers_in(cells, ["indeterminate_from", "indeterminate_to"])
        if band is None:
            return Calibration(threshold=threshold)
        return Calibration(threshold=threshold, low=band[0], high=band[1])

    # Pages and pictures.

    def figures_in_words(self, answer: Answer) -> str:
        probability = f"probability of {self.classes[FINDING]} {self.shown_probability(answer):.2f}"
        return f"{probability}, threshold {answer.rule.threshold:.2f}"

    def headline(self, answer: Answer) -> str:
        if not is_screen(answer):
            return super().headline(answer)
        advice = "test for" if answer.call == self.classes[FINDING] else "unlikely to be"
        return f"Screen: {advice} {self.phrase(FINDING)}"

    def numbers_in_words(self, answer: Answer) -> list[str]:
        """Return the probability, the threshold and the two ends of the band."""
        rule = answer.rule
        return percents(self.shown_probability(answer), rule.threshold, rule.low, rule.high)

    def probability_in_words(self, answer: Answer) -> str:
        probability = self.shown_probability(answer)
        rule = answer.rule
        is_rule_extreme = not all(
            0.015 < edge < 0.985 for edge in (rule.threshold, rule.low, rule.high) if edge is not None
        )
        if 0.01 <= probability <= 0.99 or is_rule_extreme:
            return self.numbers_in_words(answer)[0]
        return percent(probability)

    def why_called(self, answer: Answer) -> list[str]:
        _, threshold, low, high = self.numbers_in_words(answer)
        finding = self.phrase(FINDING)
        if answer.rule.low is not None:
            rule = f"The model calls it {self.phrase(0)} below {low}, and {finding} above {high}."
            return (
                [rule]
                if low == high and answer.call != INDETERMINATE
                else [rule, f"From {low} to {high} it is too close to call."]
            )
        division = f"The model calls it {finding} at {threshold} or more"
        return [f"{division}, so as to miss few that are." if is_screen(answer) else f"{division}."]

    def scales(self, answer: Answer) -> tuple[list[Scale], str]:
        rule = answer.rule
        _, threshold, _, _ = self.numbers_in_words(answer)
        band = None if rule.low is None else (rule.low, rule.high)
        label = f"{self.phrase(FINDING)}: {self.probability_in_words(answer)}"
        scale = Scale(label=label, value=self.shown_probability(answer), threshold=rule.threshold, band=band)
        key = f"The dot is this slide, and the line is the threshold, at {threshold}."
        return [scale], f"{key} The shaded band is too close to call." if band else key

    def list_cell(self, answer: Answer) -> ListCell:
        return replace(super().list_cell(answer), is_finding=answer.call == self.classes[FINDING])

    def tile_sides(self, answer: Answer) -> TileSides:
        return TileSides(above=self.phrase(FINDING), below=self.phrase(0), dividing_value=0.5)


def is_screen(answer: Answer) -> bool:
    return answer.promise is not None and answer.promise.kind == PromiseKind.SCREEN
