"""From scored tiles to a slide's probabilities, or to the reason for none."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from monai_apps.base.errors import SlideError, UserError
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.nuclei.objects import Segmenter
from monai_apps.nuclei.slide import sampled_features
from monai_apps.results.tile_scores import TileScores
from monai_apps.stats.calibration import Calibration, log_odds
from monai_apps.stats.class_calibration import Rule
from monai_apps.stats.fusion import IMAGE, NUCLEAR_PREFIX, Fusion
from monai_apps.tiling.survey import Survey


class MeanOfTiles:
    """A slide's score for each class. Tiles weigh by their attention, if they have any."""

    def __call__(self, scores: TileScores) -> np.ndarray:
        return scores.mean()


@dataclass
class Decision:
    calibration: Rule
    threshold: float | None = None
    """Any other than the calibration's own is obeyed, and ends its guarantee."""
    fusion: Fusion | None = None
    min_tiles: int = 10

    def __post_init__(self) -> None:
        self.rule = self.calibration
        if self.threshold is not None:
            if not isinstance(self.calibration, Calibration):
                raise UserError("a threshold divides two classes, and this model has more; leave it out")
            self.rule = self.calibration.at(checked_threshold(self.threshold))

    def probabilities(
        self, score: np.ndarray, entry: SlideEntry, survey: Survey | None, scores: TileScores, segmenter: Segmenter
    ) -> np.ndarray:
        if self.fusion:
            fused = self.fusion.score(fusion_facts(entry, survey, scores, score, self.fusion.columns, segmenter))
            score = np.array([1 - fused, fused])
        return self.rule.probabilities(score)


def checked_threshold(threshold: float) -> float:
    if isinstance(threshold, bool) or not isinstance(threshold, int | float) or not 0 < threshold <= 1:
        raise UserError(f"threshold is {threshold!r}; give a probability above 0, up to 1")
    return threshold


def unfamiliar(scores: TileScores) -> str:
    if scores.strangeness is not None and (share := (scores.strangeness > 1).mean()) > 0.5:
        return f"unlike anything in training: {share:.0%} of its tiles lie outside what the model has seen"
    return ""


def fusion_facts(
    entry: SlideEntry,
    survey: Survey | None,
    scores: TileScores,
    score: np.ndarray,
    columns: list[str],
    segmenter: Segmenter,
) -> Mapping[str, object]:
    facts: dict[str, object] = {**entry.facts, IMAGE: float(log_odds(score[1]))}
    if any(column.startswith(NUCLEAR_PREFIX) for column in columns):
        if "x" not in scores.places:
            raise SlideError("nuclear features take the slide, and features that say where their tiles lie; give both")
        slide = (survey or entry.survey()).slide
        facts |= {
            NUCLEAR_PREFIX + name: value for name, value in sampled_features(slide, scores.places, segmenter).items()
        }
    return facts
