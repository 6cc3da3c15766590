"""The manifest's `features`, in place of tiling and encoding."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
import torch

from monai_apps.base.errors import SlideError
from monai_apps.features.files import FeatureFile
from monai_apps.networks.foundation import FrozenEncoder
from monai_apps.pipeline.region import TumorRegion
from monai_apps.runtime.bag import Bag
from monai_apps.stats.calibration import DECIMALS
from monai_apps.tiling.grid import Tiling, table_of_boxes
from monai_apps.tiling.selection import TISSUE, TileStep
from monai_apps.tiling.survey import Survey

SAME_ENCODERS = {"univ2": "uni2", "uni2h": "uni2", "midnight12k": "midnight"}
TILE_TOLERANCE = 0.1


def plain_name(name: str) -> str:
    """With no folder, and nothing that a config would take for code."""
    return re.sub(r"[^\w.-]+", "_", name.rstrip("/").rpartition("/")[2])[:80]


def encoder_key(name: str) -> str:
    """Each tool spells an encoder's name its own way, and STAMP may add a digest of its code."""
    key = re.sub(r"[\W_]", "", re.sub(r"-[0-9a-f]{8}$", "", name.casefold()))
    return SAME_ENCODERS.get(key, key)


@dataclass(frozen=True)
class Rows:
    """Those of a file that a model is to score: all, or the `chosen`."""

    file: FeatureFile
    survey: Survey | None = None
    boxes: np.ndarray | None = None
    chosen: np.ndarray | None = None
    source: str = TISSUE
    region: shapely.Geometry | None = None
    remark: str = ""
    objection: str = ""

    def __len__(self) -> int:
        return self.file.tiles if self.chosen is None else len(self.chosen)

    @property
    def numbers(self) -> np.ndarray:
        return np.arange(len(self)) if self.chosen is None else self.chosen

    @cached_property
    def places(self) -> pd.DataFrame:
        return pd.DataFrame({"tile": self.numbers}) if self.boxes is None else table_of_boxes(self.boxes[self.numbers])

    @property
    def area_mm2(self) -> float | None:
        """Of the chosen tiles, which may overlap."""
        if self.chosen is None or self.boxes is None or self.survey is None:
            return None
        union = shapely.union_all(shapely.box(*self.boxes[self.chosen].T))
        return round(union.area * (self.survey.slide.mpp / 1000) ** 2, DECIMALS)

    def bag(self, some: np.ndarray | None = None) -> Bag:
        """`some` ascend, and count among these rows."""
        features = self.file.read(self.chosen if some is None else self.numbers[some])
        count = len(features)
        cells = np.empty((count, 0), int) if self.boxes is None else self.places[["col", "row"]].to_numpy()
        cells = cells if some is None or self.boxes is None else cells[some]
        return Bag(cells, torch.empty(count, 1, 0), features[:, None], torch.empty(count, 0))


@dataclass(frozen=True)
class ImportedFeatures:
    """The kind of features that a head was trained on. What a file does not state cannot be checked."""

    width: int
    encoder: str = ""
    tile_um: float | None = None
    checksum: str = ""

    @classmethod
    def like(cls, file: FeatureFile) -> "ImportedFeatures":
        return cls(file.width, plain_name(file.encoder), file.tile_um, file.checksum)

    @classmethod
    def of(cls, network: FrozenEncoder, backbone: str, tiling: Tiling) -> "ImportedFeatures":
        """Those that `melapath features` makes with this encoder."""
        return cls(network.num_features, plain_name(backbone), float(tiling.tile_um), network.checksum)

    def __str__(self) -> str:
        tiles = f", on tiles of {self.tile_um:g} µm" if self.tile_um else ""
        return f"{self.width} features of {self.encoder or 'an unnamed encoder'}{tiles}"

    def stored_config(self) -> dict[str, Any]:
        return {"_target_": "monai_apps.steps.ImportedFeatures", **asdict(self)}

    def difference(self, other: "ImportedFeatures") -> str:
        if self.checksum and other.checksum:
            another_encoder = self.checksum != other.checksum
        else:
            another_encoder = len({encoder_key(one.encoder) for one in (self, other)} - {""}) > 1
        if another_encoder and self.encoder == other.encoder:
            return "another encoder's features, by its weights or its tile_px"
        if another_encoder:
            return "another encoder's features"
        if self.width != other.width:
            return "another width"
        if self.tile_um and other.tile_um and abs(other.tile_um / self.tile_um - 1) > TILE_TOLERANCE:
            return "another size of tile"
        return ""

    def open(self, path: Path) -> FeatureFile:
        file = FeatureFile.at(path)
        if difference := self.difference(theirs := self.like(file)):
            raise SlideError(
                f"{path.name} has {difference}: it holds {theirs}, and the model takes {self}; extract them again"
            )
        return file

    def select(self, path: Path, survey: Survey | None, steps: Sequence[TileStep]) -> Rows:
        """`survey` is of the slide, if there is one."""
        file = self.open(path)
        rows = Rows(file, survey, file.boxes(survey.slide) if survey and file.tiles else None)
        for step in steps:
            if not isinstance(step, TumorRegion):
                raise SlideError(f"the step {type(step).__name__} works on pixels; leave the features column empty")
            if survey is None or rows.boxes is None:
                raise SlideError(
                    "this model scores only tumour, and to find that among features takes their coordinates and "
                    "the slide; give both, or train with --set region=tissue"
                )
            inside, found = step.among(survey, rows.boxes)
            rows = replace(rows, chosen=np.flatnonzero(inside), **found)
        if survey and rows.boxes is None and file.tiles:
            return replace(rows, remark=f"no heat map, since {path.name} does not say where its tiles lie")
        return rows
