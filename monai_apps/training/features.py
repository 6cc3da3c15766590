"""A head's training data: each slide's tile features."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.data import Dataset
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from monai_apps.base.errors import SlideError, UserError
from monai_apps.features.files import FeatureFile
from monai_apps.features.imported import ImportedFeatures
from monai_apps.networks.heads import AttentionPool, SlideHead
from monai_apps.runtime import ranks
from monai_apps.runtime.bag import Bag
from monai_apps.runtime.encoder import TileEncoder
from monai_apps.runtime.feeding import on_threads
from monai_apps.training.cohort import TrainingCohort
from monai_apps.training.tiles import CohortTiles, SlideTiles, Stored
from monai_apps.transforms.batches import to_device

STANDARDIZING_TILES = 512


@dataclass(frozen=True)
class SlideFeatures:
    slide_id: str
    label: int
    source: Bag | Stored
    """A frozen encoder's features stay on disk: a cohort's would not fit in memory."""

    def load(self, most: int | None = None, at_random: bool = False) -> Bag:
        return self.source if isinstance(self.source, Bag) else sampled(self.source, most, at_random)


def sampled(stored: Stored, most: int | None, at_random: bool = False) -> Bag:
    """With `most`, a sample of the tiles: drawn anew, or spread evenly."""
    if most is None or (count := len(stored)) <= most:
        return stored.bag()
    some = torch.randperm(count)[:most].sort().values.numpy() if at_random else np.arange(most) * count // most
    return stored.bag(some)


def commonest_features(cohort: TrainingCohort) -> ImportedFeatures:
    """The kind that most of the manifest's files hold, in every fold alike. The odd ones fail by name."""
    kinds: Counter[ImportedFeatures] = Counter()
    problem = "fill in that column"
    for path in cohort.feature_files:
        try:
            kinds[ImportedFeatures.like(FeatureFile.at(path))] += 1
        except SlideError as error:  # Its slide fails later, by name.
            problem = str(error)
    if not kinds:
        raise UserError(f"{cohort.manifest}: no labelled slide has features that can be read: {problem}")
    ((commonest, _),) = kinds.most_common(1)
    # Where the commonest files state nothing, two others could still differ from each other.
    alike = [kind for kind, _ in kinds.most_common() if not commonest.difference(kind)]
    return next((kind for kind in alike if kind.encoder), commonest)


def slide_features(
    tiles: CohortTiles, encoder: TileEncoder | None, role: str, fold: int | None = None
) -> list[SlideFeatures]:
    """From their files, or else by the tile network that this fold has just trained, from the tile cache."""

    def encode(batch: Sequence[dict[str, Any]]) -> Bag:
        assert encoder
        pixels = to_device(torch.stack([tiles.load(record)["image"] for record in batch]), encoder.device)
        return encoder.encode_batch(np.array([[record["col"], record["row"]] for record in batch]), pixels)

    def bag_of(own: SlideTiles) -> Bag:
        assert encoder
        records, size = own.records(), encoder.batch_size
        batches = (records[start : start + size] for start in range(0, len(records), size))
        return Bag.joined(on_threads(encode, batches, encoder.device))

    def features_of(own: SlideTiles) -> SlideFeatures:
        return SlideFeatures(own.entry.slide_id, own.entry.label(tiles.cohort.task), own.features or bag_of(own))

    slides = tiles.in_role(role, fold)
    return [*map(features_of, slides)] if tiles.imported else ranks.rejoin([*map(features_of, ranks.my_share(slides))])


def standardized(head: SlideHead, slides: Sequence[SlideFeatures], device: torch.device) -> SlideHead:
    return head.standardize_for(slide.load(STANDARDIZING_TILES).features[:, 0] for slide in slides).to(device)


class HeadDataset(Dataset):
    """One item a slide, in the form that `head` takes. An attention head gets at most `most` tiles of each."""

    def __init__(
        self, slides: Sequence[SlideFeatures], head: SlideHead, most: int | None = None, at_random: bool = False
    ) -> None:
        super().__init__(slides)
        self.head, self.by_slide = head, isinstance(head, AttentionPool)
        self.most, self.at_random = most if self.by_slide else None, at_random

    @property
    def labels(self) -> list[int]:
        """One for each unit of the loss: a slide under attention, else a tile."""
        return [slide.label for slide in self.data for _ in range(1 if self.by_slide else len(slide.load().cells))]

    def _transform(self, index: int) -> dict[str, Any]:
        slide = self.data[index]
        bag = slide.load(self.most, self.at_random)
        image, label = self.head.example(torch.tensor(bag.cells), bag.features[:, 0], slide.label)
        return {"slide_id": slide.slide_id, "image": image, "label": label}


def padded(items: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A batch of slides. An attention head passes over the rows of NaN that fill up the smaller ones."""
    images = pad_sequence([item["image"] for item in items], batch_first=True, padding_value=torch.nan)
    return default_collate([{key: item[key] for key in ("slide_id", "label")} for item in items]) | {"image": images}
