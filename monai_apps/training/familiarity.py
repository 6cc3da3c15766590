"""The step `familiarity` of train.yaml: learn what the training tiles are like, from a sample of them."""

import torch

from monai_apps.base.parallel import map_ahead
from monai_apps.networks.familiarity import Familiarities, Familiarity, FeatureFamiliarity, appearance_of
from monai_apps.stats.signature import EncoderSignature
from monai_apps.training.features import sample_of_tiles
from monai_apps.training.tiles import CohortTiles, SlideTiles
from monai_apps.transforms.stain import RandStain

# Familiarity is fitted on about this many tiles of each split, spread evenly over its slides within these bounds.
SAMPLED_TILES = 4000
MIN_TILES_PER_SLIDE = 2
MAX_TILES_PER_SLIDE = 32


def fit_familiarity(tiles: CohortTiles, stain_augmentation: float = 0) -> Familiarities:
    """Return what the training tiles are like, so that the model can decline a slide that is unlike them.

    The stains that augmentation has shown the network count as familiar.
    """
    fold = tiles.cohort.fits[0]
    # By their outlines: TumorNet's stray tiles would stretch the limit, and so make strange slides familiar.
    train = tiles.in_role("train", fold, as_trained=True)
    val = tiles.in_role("val", fold, as_trained=True)

    appearance = None
    if all(len(slide.tiles) for slide in (*train, *val)):  # Slides that are given as features have no pixels.
        augment = RandStain(stain_augmentation)
        augment.set_random_state(0)
        appearance = Familiarity.fit(sample_appearance(tiles, train, augment), sample_appearance(tiles, val, augment))
    if not tiles.imported:
        return Familiarities(appearance)
    train_features = sample_features(train)
    val_features = sample_features(val)
    signature = EncoderSignature.fit(train_features.numpy(), val_features.numpy())
    return Familiarities(appearance, FeatureFamiliarity.fit(train_features, val_features), signature)


def tiles_per_slide(slides: list[SlideTiles]) -> int:
    return max(MIN_TILES_PER_SLIDE, min(MAX_TILES_PER_SLIDE, SAMPLED_TILES // len(slides)))


def sample_appearance(tiles: CohortTiles, slides: list[SlideTiles], augment: RandStain) -> torch.Tensor:
    """Return the appearance of a sample of the slides' tiles, after stain augmentation."""
    records = [record for slide in slides for record in slide.records(tiles_per_slide(slides))]
    appearances = []
    for tile in map_ahead(tiles.load, records):
        batch = tile["image"][None] / 255
        appearances.append(appearance_of(255 * augment(batch)))
    return torch.cat(appearances)


def sample_features(slides: list[SlideTiles]) -> torch.Tensor:
    """Return the features of a sample of the slides' tiles."""
    count = tiles_per_slide(slides)
    return torch.cat([sample_of_tiles(slide.features, count).features[:, 0] for slide in slides if slide.features])
