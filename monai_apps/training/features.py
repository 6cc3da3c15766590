"""A head's training data: each slide's tile features."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import Dataset

from monai_apps.inference import ranks
from monai_apps.inference.encoder import Bag, TileEncoder
from monai_apps.inference.feeding import on_threads
from monai_apps.networks.heads import AttentionPool, SlideHead
from monai_apps.training.feature_cache import read_bag
from monai_apps.training.tiles import CohortTiles, SlideTiles
from monai_apps.transforms.batches import to_device


@dataclass(frozen=True)
class SlideFeatures:
    slide_id: str
    label: int
    source: Bag | Path
    """A frozen encoder's features stay on disk: a cohort's would not fit in memory."""

    def load(self) -> Bag:
        return read_bag(self.source) if isinstance(self.source, Path) else self.source


def slide_features(tiles: CohortTiles, encoder: TileEncoder, role: str, fold: int | None = None) -> list[SlideFeatures]:
    """From the feature cache, or else by the tile network that this fold has just trained, from the tile cache."""

    def encode(batch: Sequence[dict[str, Any]]) -> Bag:
        pixels = to_device(torch.stack([tiles.load(record)["image"] for record in batch]), encoder.device)
        return encoder.encode_batch(np.array([[record["col"], record["row"]] for record in batch]), pixels)

    def bag_of(own: SlideTiles) -> Bag:
        records, size = own.records(), encoder.batch_size
        batches = (records[start : start + size] for start in range(0, len(records), size))
        return Bag.joined(on_threads(encode, batches, encoder.device))

    def features_of(own: SlideTiles) -> SlideFeatures:
        return SlideFeatures(own.case.slide_id, int(own.tiles.label.iloc[0]), own.features or bag_of(own))

    return ranks.rejoin(list(map(features_of, ranks.my_share(tiles.in_role(role, fold)))))


def standardized(head: SlideHead, slides: Sequence[SlideFeatures], device: torch.device) -> SlideHead:
    return head.standardize_for(slide.load().features[:, 0] for slide in slides).to(device)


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
        bag = slide.load()
        image, label = self.head.example(torch.tensor(bag.cells), bag.features[:, 0], slide.label)
        return {"slide_id": slide.slide_id, "image": image, "label": label}
