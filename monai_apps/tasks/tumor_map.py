"""TumorNet's task: which tiles are tumour. Outlines give the labels, and the answer is an area and not a call."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from monai_apps.stats.calibration import Calibration
from monai_apps.tasks.answer import Answer
from monai_apps.tasks.classes.judge import TwoClassJudge
from monai_apps.tasks.classes.two import TwoClasses
from monai_apps.tasks.judge import Figures
from monai_apps.tasks.scores import Level, Scores
from monai_apps.tasks.task import LabelledSlide
from monai_apps.tasks.wording import Card, CardKind, ListCell, TileSides
from monai_apps.tiling.grid import boxes_of, cover_of_boxes
from monai_apps.tiling.survey import Survey

TUMORNET_COVER = 0.5
"""A tile that is at least this much outlined is tumour to TumorNet."""
OUTLINED = "outlined"


class TumorJudge(TwoClassJudge):
    """Judges tiles against the outlines.

    As in the paper, a slide or a patient stands twice: with the mean of its tumour tiles, and with that of the rest.
    """

    titles: ClassVar[dict[str, str]] = {
        name: title for name, title in TwoClassJudge.titles.items() if not name.startswith("calibration")
    }
    headline_level = Level.TILE
    makes_calls = False
    template = "tumor_map"

    def slide_label(self, slide: LabelledSlide) -> float:
        return np.nan

    def tile_truth(self, slide: LabelledSlide, places: pd.DataFrame) -> dict[str, Any]:
        cover = cover_of_boxes(slide.survey().tumor, boxes_of(places))
        return {"label": (cover >= TUMORNET_COVER).astype(float), "cover": cover}

    def slide_units(self, scores: Scores, answered: pd.DataFrame) -> pd.DataFrame:
        tiles = scores.tiles_of(answered)
        return tiles.groupby(["slide_id", "patient", "label"], as_index=False)[self.task.estimate_columns].mean()

    def expected_units(self, slides: pd.DataFrame) -> pd.DataFrame:
        patients = slides[["patient"]].drop_duplicates()
        return pd.concat([patients.assign(label=0), patients.assign(label=1)])

    def follows_rule(self, level: Level) -> bool:
        return True

    def measure(self, scores: Scores, level: Level, slides: pd.DataFrame, is_whole: bool) -> dict[str, Figures]:
        by_class = super().measure(scores, level, slides, is_whole)
        tiles = scores.units(Level.TILE, slides)
        if len(tiles):
            by_class[""]["dice"] = dice(tiles, self.calls(scores, Level.TILE, tiles).lead, level)
        return by_class

    def describe_count(self, count: int, level: str) -> str:
        if level == Level.TILE:
            return super().describe_count(count, level)
        return f"{super().describe_count(count, 'region')}, tumour or other, by {level}"


def dice(tiles: pd.DataFrame, is_found: np.ndarray, level: Level) -> float:
    """Return Dice's overlap of the found and the outlined area, within the tiles of tissue.

    It is pooled over all tiles, or else is the mean over the slides or the patients.
    """
    areas = pd.DataFrame({"twice_shared": 2 * is_found * tiles.cover, "both": is_found + tiles.cover})
    groups = {Level.TILE: np.zeros(len(tiles)), Level.SLIDE: tiles.slide_id, Level.PATIENT: tiles.patient}
    totals = areas.groupby(groups[level]).sum()
    return float((totals.twice_shared / totals.both).mean())


@dataclass(frozen=True, kw_only=True)
class TumorMap(TwoClasses):
    """Two classes of tiles, other tissue and tumour. The rule's threshold is applied to each tile."""

    finds_tumor: ClassVar[bool] = True
    judge_type = TumorJudge

    # Labels.

    @property
    def label_columns(self) -> tuple[str, ...]:
        return ()

    @property
    def label_source(self) -> str:
        return "annotation"

    def is_labelled(self, slide: LabelledSlide) -> bool:
        return slide.annotation is not None

    @property
    def required_strata(self) -> tuple[str, ...]:
        return (OUTLINED,)

    def patient_strata(self, slides: Mapping[str, LabelledSlide]) -> dict[str, str]:
        """Put all patients in one group, since each has tiles of both classes."""
        return dict.fromkeys(slides, OUTLINED)

    def tile_labels(self, slide: LabelledSlide, survey: Survey, boxes: np.ndarray) -> np.ndarray:
        return (cover_of_boxes(survey.tumor, boxes) >= TUMORNET_COVER).astype(int)

    # Deciding.

    def promise(self, rule: Calibration) -> None:
        return None

    def tiles_in_tumor(self, answer: Answer, tiles: pd.DataFrame) -> np.ndarray:
        return tiles.probability.to_numpy(float) >= answer.rule.threshold

    # Pages and pictures.

    def summary(self, answer: Answer) -> str:
        return f"{answer.tumor_mm2:.2f} mm² of tumour"

    def card(self, answer: Answer) -> Card:
        return Card(
            title=self.title,
            kind=CardKind.AREA,
            headline=self.summary(answer),
            sentences=[f"TumorNet found it among {answer.tiles} tiles of tissue."],
        )

    def recap(self, answer: Answer) -> str:
        return self.summary(answer)

    def list_cell(self, answer: Answer) -> ListCell:
        return ListCell(kind=CardKind.AREA, text=self.summary(answer), group="measured", order=answer.tumor_mm2 or 0.0)

    def tile_sides(self, answer: Answer) -> TileSides:
        return replace(super().tile_sides(answer), dividing_value=answer.rule.threshold)
