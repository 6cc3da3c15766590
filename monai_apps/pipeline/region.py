"""The tile step that keeps only the tumour."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from monai_apps.base.errors import SlideError, UserError, as_problems
from monai_apps.pipeline.found_tumor import FoundTumor
from monai_apps.tiling.grid import cover_of_boxes, values_at
from monai_apps.tiling.selection import Tiles, TumorChoice, TumorSource
from monai_apps.tiling.survey import Survey


class Finder(Protocol):
    """A trained TumorNet."""

    def find(self, survey: Survey) -> FoundTumor: ...


@dataclass(frozen=True)
class TumorRegion:
    """Keeps the tiles that are more than `cover` tumour: by the slide's outlines if it has any, else by `finder`."""

    cover: float
    finder: Finder | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.cover, int | float) or not 0 <= self.cover < 1:
            raise UserError(f"tumor_cover is {self.cover}", "give a share from 0 to below 1")

    def __call__(self, tiles: Tiles) -> Tiles:
        choice = self.choose_boxes(tiles.survey, tiles.grid.boxes(tiles.cells), tiles)
        kept = tiles.keep(choice.is_tumor).with_remarks(*choice.remarks)
        return replace(kept, source=choice.source, region=choice.region, objection=choice.objection or kept.objection)

    def choose_boxes(self, survey: Survey, boxes: np.ndarray, tiles: Tiles | None = None) -> TumorChoice:
        """Return which of the boxes are tumour. If they are our own `tiles`, their grid makes that quicker."""
        if outlined := survey.outlined_region:
            return TumorChoice(
                is_tumor=cover_of_boxes(outlined.shape, boxes) > self.cover,
                source=TumorSource.OUTLINES,
                region=outlined.shape,
                remarks=as_problems([outlined.remark]),
            )
        if self.finder is None:
            raise SlideError(
                "no outline and no TumorNet, so normal tissue would be scored as tumour",
                "give the slide an annotation, draw its tumour in melapath view, "
                "or add a TumorNet with another --model",
            )
        found = self.finder.find(survey)
        cover = values_at(found.cover(tiles.grid), tiles.cells) if tiles else cover_of_boxes(found.shape, boxes)
        return TumorChoice(
            is_tumor=cover > self.cover,
            source=TumorSource.TUMORNET,
            region=found.shape,
            remarks=(found.remark,) if found.remark else (),
            objection=found.objection,
        )
