"""Stain normalisation and stain augmentation. Both are linear maps of optical density."""

import numpy as np
import torch

from monai_apps.slides.stain import STANDARD_STAINS
from monai_apps.transforms.augment import PerTile


def map_density(tiles: torch.Tensor, maps: torch.Tensor, offset: torch.Tensor | float = 0) -> torch.Tensor:
    """Tiles (n, 3, height, width) from 0 to 255, and one 3 x 3 map for all or for each."""
    density = -torch.log((tiles.float().permute(0, 2, 3, 1) + 1) / 256)
    mapped = (density.flatten(1, 2) @ maps.to(density)).view(density.shape) + offset
    return (256 * torch.exp(-mapped) - 1).clamp_(0, 255).permute(0, 3, 1, 2)


def restain(tiles: torch.Tensor, stain: np.ndarray | None) -> torch.Tensor:
    """uint8 to uint8, by a map of `slides.stain.stain_map`."""
    if stain is None:
        return tiles
    affine = torch.from_numpy(stain).to(tiles.device)
    return map_density(tiles, affine[:3], affine[3]).round_().byte()


class RandStain(PerTile):
    """Scale each stain by a factor within `strength` of 1, and turn its colour by up to half as much."""

    def __init__(self, strength: float) -> None:
        self.strength = strength

    def apply(self, tiles: torch.Tensor) -> torch.Tensor:
        if not self.strength:
            return tiles
        stains = torch.tensor(STANDARD_STAINS)
        amounts, tints = (torch.tensor(self.R.uniform(-1, 1, (len(tiles), 3, columns))) for columns in (1, 3))
        drawn = stains * (1 + self.strength * amounts) * (1 + self.strength / 2 * tints)
        return map_density(tiles * 255, stains.inverse() @ drawn) / 255
