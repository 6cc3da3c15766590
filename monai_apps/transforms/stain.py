"""Stain normalisation and stain augmentation. Both are maps of optical density."""

import numpy as np
import torch

from monai_apps.tiling.stain import STANDARD_GLASS, STANDARD_STAINS, density_of
from monai_apps.transforms.augment import PerTile

# Between these densities above the glass, the map fades in. It would magnify a faint cast of the glass tenfold.
CLEAR, STAINED = 0.03, 0.1


def map_density(tiles: torch.Tensor, maps: torch.Tensor, glass: torch.Tensor | None = None) -> torch.Tensor:
    """Tiles (n, 3, height, width) from 0 to 255, and one 3 x 3 map for all or for each. `glass` is a density."""
    density = -torch.log((tiles.float().permute(0, 2, 3, 1) + 1) / 256) - (0 if glass is None else glass)
    mapped = (density.flatten(1, 2) @ maps.to(density)).view(density.shape)
    if glass is not None:
        stained = ((density.amax(-1, keepdim=True) - CLEAR) / (STAINED - CLEAR)).clamp_(0, 1)
        mapped = torch.lerp(density, mapped, stained) + float(density_of(STANDARD_GLASS))
    return (256 * torch.exp(-mapped) - 1).clamp_(0, 255).permute(0, 3, 1, 2)


def restain(tiles: torch.Tensor, stain: np.ndarray | None) -> torch.Tensor:
    """uint8 to uint8, by a map of `slides.stain.stain_map`."""
    if stain is None:
        return tiles
    rows = torch.from_numpy(stain).to(tiles.device)
    return map_density(tiles, rows[:3], *rows[3:]).round_().byte()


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
