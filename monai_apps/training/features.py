"""A head's training data: each slide's tile features."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import Dataset
from torch import nn

from monai_apps.inference import ranks
from monai_apps.inference.encoder import Encoded, TileEncoder
from monai_apps.inference.feature_cache import read_encoded
from monai_apps.inference.feeding import on_threads
from monai_apps.networks.folding import fold_batch_norm
from monai_apps.networks.heads import AttentionPool, SlideHead
from monai_apps.training.tiles import CohortTiles
from monai_apps.transforms.batches import to_device
from monai_apps.transforms.wsi import LoadTiled


@dataclass(frozen=True)
class SlideFeatures:
    slide_id: str
    label: int
    source: Encoded | Path
    """A frozen encoder's features stay on disk: a cohort's would not fit in memory."""

    def load(self) -> Encoded:
        return read_encoded(self.source)[0] if isinstance(self.source, Path) else self.source


def encode_records(encoder: TileEncoder, tiles: CohortTiles, records: Sequence[dict[str, Any]]) -> Encoded:
    """Tiles of the cohort, from its tile cache."""
    load = LoadTiled(tiles.tiling.tile_um, tiles.tiling.tile_px, tiles.cache)

    def encode(batch: Sequence[dict[str, Any]]) -> Encoded:
        images = to_device(torch.stack([load(record)["image"] for record in batch]), encoder.device)
        stains = torch.stack([record["stain"] for record in batch]) if tiles.stain_normalization else None
        return encoder.encode(np.array([[record["col"], record["row"]] for record in batch]), images, stains)

    size = encoder.batch_size
    batches = (records[start : start + size] for start in range(0, len(records), size))
    return Encoded.joined(on_threads(encode, batches, encoder.device))


def trained_features(
    tiles: CohortTiles, role: str, fold: int | None, network: nn.Module, preprocessing: Callable[..., torch.Tensor]
) -> list[SlideFeatures]:
    """From the tile network that this fold has just trained."""
    example = preprocessing(torch.full((1, 3, tiles.tiling.tile_px, tiles.tiling.tile_px), 128, device=tiles.device))
    folded = fold_batch_norm(network.eval(), example)
    encoder = TileEncoder([folded], preprocessing, tiles.tiling, tiles.device, tiles.stain_normalization)
    by_slide = defaultdict(list)
    for record in tiles.records(role, fold):
        by_slide[record["slide_id"]].append(record)
    mine = ranks.my_share(list(by_slide.items()))
    return ranks.rejoin(
        [SlideFeatures(name, own[0]["label"], encode_records(encoder, tiles, own)) for name, own in mine]
    )


def frozen_features(tiles: CohortTiles, role: str, fold: int | None) -> list[SlideFeatures]:
    """From the feature cache, which tiling has filled."""
    return [
        SlideFeatures(own.case.slide_id, int(own.tiles.label.iloc[0]), own.features)
        for own in tiles.in_role(role, fold)
        if own.features
    ]


def each_features(slides: Sequence[SlideFeatures]) -> Iterator[torch.Tensor]:
    return (slide.load().features[:, 0] for slide in slides)


def standardized(head: SlideHead, slides: Sequence[SlideFeatures], device: torch.device) -> SlideHead:
    return head.standardize_for(each_features(slides)).to(device)


class HeadDataset(Dataset):
    """One item a slide, in the form that `head` takes."""

    def __init__(self, slides: Sequence[SlideFeatures], head: SlideHead) -> None:
        super().__init__(slides)
        self.head = head

    @property
    def labels(self) -> list[int]:
        """One for each unit of the loss: a slide under attention, else a tile."""
        by_slide = isinstance(self.head, AttentionPool)
        return [slide.label for slide in self.data for _ in range(1 if by_slide else len(slide.load().cells))]

    def _transform(self, index: int) -> dict[str, Any]:
        slide = self.data[index]
        encoded = slide.load()
        image, label = self.head.example(torch.tensor(encoded.cells), encoded.features[:, 0], slide.label)
        return {"slide_id": slide.slide_id, "image": image, "label": label}
