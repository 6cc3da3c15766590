"""Stain normalisation and stain augmentation. Both are linear maps of optical density."""

import numpy as np
import torch

from monai_apps.tiling.stain import STANDARD_GLASS, STANDARD_STAINS, density_of
from monai_apps.transforms.augment import PerTile

# Between these densities above the glass, the map fades in. It would magnify a faint cast of the glass tenfold.
CLEAR_DENSITY = 0.03
STAINED_DENSITY = 0.1


def restain(tiles: torch.Tensor, stain: np.ndarray | None) -> torch.Tensor:
    """Return uint8 tiles in the standard stains, by a map from `tiling.stain.stain_map`. None changes nothing."""
    if stain is None:
        return tiles
    rows = torch.from_numpy(stain).to(tiles.device)
    glass = rows[3] if len(rows) > 3 else None
    return map_density(tiles, rows[:3], glass).round_().byte()


class RandStain(PerTile):
    """Scale each stain by a factor within `strength` of 1, and turn its colour by up to half as much."""

    def __init__(self, strength: float) -> None:
        self.strength = strength

    def apply(self, tiles: torch.Tensor) -> torch.Tensor:
        if not self.strength:
            return tiles
        standard = torch.tensor(STANDARD_STAINS)
        amounts = torch.tensor(self.R.uniform(-1, 1, (len(tiles), 3, 1)))  # One for each stain.
        tints = torch.tensor(self.R.uniform(-1, 1, (len(tiles), 3, 3)))  # One for each stain and channel.
        drawn = standard * (1 + self.strength * amounts) * (1 + self.strength / 2 * tints)
        return map_density(tiles * 255, standard.inverse() @ drawn) / 255


def map_density(tiles: torch.Tensor, maps: torch.Tensor, glass: torch.Tensor | None = None) -> torch.Tensor:
    """Multiply the densities of tiles (n, 3, height, width; 0 to 255) by one 3 x 3 map, or by one for each tile.

    `glass` is the density of the slide's glass. If it is given, the standard glass takes its place.
    """
    density = -torch.log((tiles.float().permute(0, 2, 3, 1) + 1) / 256)
    if glass is not None:
        density = density - glass
    mapped = (density.flatten(1, 2) @ maps.to(density)).view(density.shape)
    if glass is not None:
        darkest = density.amax(-1, keepdim=True)
        fade_in = ((darkest - CLEAR_DENSITY) / (STAINED_DENSITY - CLEAR_DENSITY)).clamp_(0, 1)
        mapped = torch.lerp(density, mapped, fade_in) + float(density_of(STANDARD_GLASS))
    return (256 * torch.exp(-mapped) - 1).clamp_(0, 255).permute(0, 3, 1, 2)
