"""From slides to tiles of a size in microns. MONAI's own slide classes pick a level and do not resample."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import Dataset
from monai.transforms import Compose, MultiSampleTrait, RandomizableTrait, Transform

from monai_apps.base.errors import SlideError
from monai_apps.base.parallel import map_ahead
from monai_apps.slides.reader import open_slide
from monai_apps.slides.slide import Slide
from monai_apps.tiling.grid import Tiling
from monai_apps.tiling.reader import TileReader, list_tiles
from monai_apps.tiling.survey import Survey
from monai_apps.transforms.cache import TileCache
from monai_apps.transforms.stain import restain

Record = Mapping[Any, Any]
"""One item of a MONAI dataset."""


def slide_of(record: Record) -> Slide:
    """Return the record's slide, and open it first if it is only a path."""
    slide = record["slide"]
    if isinstance(slide, Slide):
        return slide
    return open_slide(slide, mpp=record.get("mpp"), scene=record.get("scene"))


class ListTilesd(Transform, MultiSampleTrait):
    """Turn {"slide": path} into one dictionary for each tissue tile, without pixels.

    Reads the optional keys `mpp`, `scene` and `annotation`. Adds col, row, x, y, width, height and tumor_fraction.
    """

    def __init__(
        self,
        tile_um: float,
        tile_px: int,
        max_background: float = 0.5,
        min_focus: float = 0,
        tumor_label: str | None = None,
    ) -> None:
        self.tiling = Tiling(tile_um, tile_px, max_background=max_background, min_focus=min_focus)
        self.tumor_label = tumor_label

    def __call__(self, data: Record) -> list[dict[Hashable, Any]]:
        slide = slide_of(data)
        annotation = Path(data["annotation"]) if data.get("annotation") else None
        survey = Survey(slide, annotation, self.tumor_label)
        tiles = list_tiles(survey, TileReader.for_survey(survey, self.tiling))
        return [{**data, "slide": slide, **tile} for tile in tiles.to_dict("records")]


class LoadTiled(Transform):
    """Turn {"slide", "col", "row"} into the same with `image`, uint8 (3, tile_px, tile_px), and the slide's path.

    Applies the optional key `stain`, a map from `tiling.stain.stain_map`.
    """

    def __init__(self, tile_um: float, tile_px: int, cache: TileCache | None = None) -> None:
        self.tiling = Tiling(tile_um, tile_px)
        self.cache = cache

    def __call__(self, data: Record) -> dict[Hashable, Any]:
        slide = slide_of(data)
        tile = self.cache.get(slide, self.tiling, data["col"], data["row"]) if self.cache else None
        if tile is None:
            tile = self.read_and_cache(slide, data["col"], data["row"])
        batch_of_one = torch.from_numpy(tile).permute(2, 0, 1)[None]
        image = restain(batch_of_one, data.get("stain"))[0]
        return {**data, "slide": str(slide.path), "image": image}

    def read_and_cache(self, slide: Slide, col: int, row: int) -> np.ndarray:
        """Read one tile from its slide, as (px, px, 3), and offer it to the cache."""
        reader = TileReader(slide, self.tiling)
        if not (0 <= col < reader.grid.cols and 0 <= row < reader.grid.rows):
            raise SlideError(f"no tile at column {col}, row {row}", "list the tiles with ListTilesd", slide.path)
        cells = np.array([[col, row]])
        try:
            tiles = reader.read(cells)
        except SlideError as error:
            raise SlideError.of(error.problem, slide.path) from error
        if self.cache:
            self.cache.put(slide, self.tiling, cells, tiles)
        return tiles[0]


class WSITileDataset(Dataset):
    """A dataset of tiles, given by their cells. `data` holds what `LoadTiled` takes. A batch loads on threads."""

    def __init__(
        self,
        data: Sequence[Record],
        tile_um: float,
        tile_px: int,
        cache: TileCache | None = None,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(data, transform)
        self.load = LoadTiled(tile_um, tile_px, cache)

    @property
    def labels(self) -> list[int]:
        return [record["label"] for record in self.data]

    def _transform(self, index: int) -> Any:
        return self.transform(self.load(self.data[index]))

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        records = (self.data[index] for index in indices)
        # Random transforms stay on this thread, so that a seed gives one result.
        return [self.transform(tile) for tile in map_ahead(self.load, records)]


def without_random(transform: Any) -> Any:
    """Return a training dataset's transform without its augmentation, for validation and prediction.

    The result is None if no step is left.
    """
    if type(transform) is Compose:
        steps = [step for step in map(without_random, transform.transforms) if step is not None]
        return Compose(steps) if steps else None
    return None if isinstance(transform, RandomizableTrait) else transform
