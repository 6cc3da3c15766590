"""The manifest's `features`, which stand in for tiling and encoding a slide."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import shapely
import torch

from monai_apps.base.errors import Problem, SlideError
from monai_apps.features.files import FeatureFile
from monai_apps.networks.foundation import FrozenEncoder
from monai_apps.runtime.bag import Bag
from monai_apps.stats.calibration import DECIMALS
from monai_apps.tiling.grid import Tiling, table_of_boxes
from monai_apps.tiling.selection import ChoosesBoxes, TileStep, TumorSource
from monai_apps.tiling.survey import Survey

SAME_ENCODERS = {"univ2": "uni2", "uni2h": "uni2", "midnight12k": "midnight"}
TILE_SIZE_TOLERANCE = 0.1


def safe_name(encoder: str) -> str:
    """Return an encoder's name without its folder, and without anything that a config would take for code."""
    return re.sub(r"[^\w.-]+", "_", encoder.rstrip("/").rpartition("/")[2])[:80]


def encoder_key(encoder: str) -> str:
    """Return one key for the ways in which the tools spell an encoder's name. STAMP may add a digest of its code."""
    without_digest = re.sub(r"-[0-9a-f]{8}$", "", encoder.casefold())
    key = re.sub(r"[\W_]", "", without_digest)
    return SAME_ENCODERS.get(key, key)


@dataclass(frozen=True)
class ImportedTiles:
    """The tiles in a file of features that a model is to score. It has the fields of `Tiles` that later steps read."""

    file: FeatureFile
    survey: Survey | None = None
    boxes: np.ndarray | None = None
    """Where each of the file's tiles lies on the slide, if that is known."""
    chosen: np.ndarray | None = None
    """The rows of the file that are tumour. With None, all rows are scored."""
    source: TumorSource = TumorSource.TISSUE
    region: shapely.Geometry | None = None
    remarks: tuple[Problem, ...] = ()
    objection: Problem | None = None

    def __len__(self) -> int:
        return self.file.tiles if self.chosen is None else len(self.chosen)

    @property
    def rows(self) -> np.ndarray:
        return np.arange(len(self)) if self.chosen is None else self.chosen

    @cached_property
    def places(self) -> pd.DataFrame:
        return pd.DataFrame({"tile": self.rows}) if self.boxes is None else table_of_boxes(self.boxes[self.rows])

    @property
    def area_mm2(self) -> float | None:
        """The area that the chosen tiles cover. They may overlap."""
        if self.chosen is None or self.boxes is None or self.survey is None:
            return None
        union = shapely.union_all(shapely.box(*self.boxes[self.chosen].T))
        return round(union.area * (self.survey.slide.mpp / 1000) ** 2, DECIMALS)

    def bag(self, sample: np.ndarray | None = None) -> Bag:
        """Read the features of these tiles, or of a `sample` of them, whose numbers must ascend."""
        features = self.file.read(self.chosen if sample is None else self.rows[sample])
        count = len(features)
        cells = np.empty((count, 0), int)
        if self.boxes is not None:
            cells = self.places[["col", "row"]].to_numpy()
            cells = cells if sample is None else cells[sample]
        return Bag(cells, logits=torch.empty(count, 1, 0), features=features[:, None], appearance=torch.empty(count, 0))


@dataclass(frozen=True)
class ImportedFeatures:
    """The kind of features that a head was trained on. What a file does not state cannot be checked."""

    width: int
    encoder: str = ""
    tile_um: float | None = None
    checksum: str = ""

    @classmethod
    def like(cls, file: FeatureFile) -> Self:
        """Return the kind of features that a file holds."""
        return cls(file.width, safe_name(file.encoder), file.tile_um, file.checksum)

    @classmethod
    def of(cls, network: FrozenEncoder, backbone: str, tiling: Tiling) -> Self:
        """Return the kind of features that `melapath features` makes with this encoder."""
        return cls(network.num_features, safe_name(backbone), float(tiling.tile_um), network.checksum)

    def __str__(self) -> str:
        tiles = f", on tiles of {self.tile_um:g} µm" if self.tile_um else ""
        return f"{self.width} features of {self.encoder or 'an unnamed encoder'}{tiles}"

    def stored_config(self) -> dict[str, Any]:
        """Return this step as a trained bundle's inference.yaml names it."""
        return {
            "_target_": "monai_apps.steps.ImportedFeatures",
            "width": self.width,
            "encoder": self.encoder,
            "tile_um": self.tile_um,
            "checksum": self.checksum,
        }

    def has_other_encoder(self, other: "ImportedFeatures") -> bool:
        if self.checksum and other.checksum:
            return self.checksum != other.checksum
        stated = {encoder_key(self.encoder), encoder_key(other.encoder)} - {""}
        return len(stated) > 1

    def difference(self, other: "ImportedFeatures") -> str:
        """Return how another kind differs from this one, in words. It is empty if they are not known to differ."""
        if self.has_other_encoder(other):
            if self.encoder == other.encoder:
                return "another encoder's features, by its weights or its tile_px"
            return "another encoder's features"
        if self.width != other.width:
            return "another width"
        if self.tile_um and other.tile_um and abs(other.tile_um / self.tile_um - 1) > TILE_SIZE_TOLERANCE:
            return "another size of tile"
        return ""

    def open(self, path: Path) -> FeatureFile:
        """Return a file's header. Raise `SlideError` if it holds another kind of features."""
        file = FeatureFile.from_path(path)
        held = self.like(file)
        if difference := self.difference(held):
            cause = f"{path.name} has {difference}: it holds {held}, and the model takes {self}"
            raise SlideError(cause, "extract them again")
        return file

    def select(self, path: Path, survey: Survey | None, steps: Sequence[TileStep]) -> ImportedTiles:
        """Return the file's tiles that the steps keep. `survey` is that of their slide, if the manifest names it."""
        file = self.open(path)
        boxes = file.boxes(survey.slide) if survey and file.tiles else None
        tiles = ImportedTiles(file, survey, boxes)
        for step in steps:
            if not isinstance(step, ChoosesBoxes):
                raise SlideError(f"the step {type(step).__name__} works on pixels", "leave the features column empty")
            if survey is None or boxes is None:
                raise SlideError(
                    "this model scores only tumour, and to find that among features takes their coordinates and "
                    "the slide",
                    "give both, or train with --set region=tissue",
                )
            choice = step.choose_boxes(survey, boxes)
            tiles = replace(
                tiles,
                chosen=np.flatnonzero(choice.is_tumor),
                source=choice.source,
                region=choice.region,
                remarks=choice.remarks,
                objection=choice.objection,
            )
        if survey and file.tiles and boxes is None:
            return replace(
                tiles, remarks=(Problem(f"no heat map, since {path.name} does not say where its tiles lie"),)
            )
        return tiles
