"""An answer together with the tiles behind it. This is what a bundle's writers are given."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import shapely

from monai_apps.base.errors import NoCall, SlideError, as_problems
from monai_apps.results.tables import row_of
from monai_apps.results.tile_scores import PLACES, TileScores
from monai_apps.tasks.answer import Answer
from monai_apps.tasks.task import Cells, Rule, Task


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """One model's work on one slide. A slide with no call may still have scored tiles, for its heat map."""

    answer: Answer
    tile_um: float | None
    """The side of a tile. It is None for another tool's tiles, which may lie off our grid."""
    scores: TileScores | None = None
    slide_scores: np.ndarray | None = None
    """The slide's score for each of the network's outputs, before calibration."""
    region: shapely.Geometry | None = None
    """The tumour that a biomarker's tiles were chosen in."""
    left_out: pd.DataFrame | None = None
    """The tiles that were not fit to score, each with its `reason`."""
    profile: np.ndarray | None = None
    """The mean of the tiles' features, or else of their appearance. A batch is compared with a cohort by these."""

    @property
    def slide_id(self) -> str:
        return self.answer.slide_id

    @property
    def task(self) -> Task:
        return self.answer.task

    @property
    def model(self) -> str:
        return self.answer.model

    @cached_property
    def tiles(self) -> pd.DataFrame:
        """The tile table. It has no rows unless the tiles have both scores and places."""
        if self.scores is not None and self.scores.can_be_mapped:
            return self.scores.table(self.answer)
        return pd.DataFrame(columns=[*PLACES, self.task.tile_column(self.answer)])

    @property
    def in_tumor(self) -> np.ndarray:
        """Which rows of `tiles` are tumour: those that TumorNet finds, or all that a biomarker scored as tumour."""
        return self.task.tiles_in_tumor(self.answer, self.tiles)

    def row(self) -> Cells:
        """Return the answer as a row of predictions.csv."""
        return row_of(self.answer)

    def with_answer(self, **changes: object) -> Self:
        """Return this prediction with some fields of its answer changed."""
        return replace(self, answer=replace(self.answer, **changes))  # type: ignore[arg-type]

    def with_remark(self, remark: str) -> Self:
        """Return this prediction with a remark added to its answer, unless the remark is empty."""
        return replace(self, answer=self.answer.with_problems(*as_problems([remark])))

    def decided(self, rule: Rule, calibrated_from: np.ndarray | None = None) -> Self:
        """Return this prediction with the estimate and the call that a rule makes of its slide's scores.

        A fusion gives its own scores as `calibrated_from`. A slide with no scores only takes on the rule.
        """
        answer = self.answer.under_rule(rule)
        if self.slide_scores is not None:
            scores = self.slide_scores if calibrated_from is None else calibrated_from
            answer = answer.with_estimate(self.task.estimate(rule, scores))
            answer = replace(answer, score=self.task.shown_score(answer, self.slide_scores))
        return replace(self, answer=answer)

    def declined(self, error: SlideError | NoCall) -> Self:
        """Return this prediction with a failure, or a refusal to call, in place of its answer."""
        return replace(self, answer=self.answer.declined(error), slide_scores=None)
