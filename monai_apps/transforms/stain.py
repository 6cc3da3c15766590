"""Stain normalisation, and augmentation by stain and by pigment. All work on optical density."""

import torch
import torch.nn.functional as F

from monai_apps.slides.stain import PIGMENT, STANDARD_STAINS
from monai_apps.transforms.augment import PerTile


def map_density(tiles: torch.Tensor, maps: torch.Tensor) -> torch.Tensor:
    """Tiles (n, 3, height, width) from 0 to 255, and one 3 x 3 map for all or for each."""
    density = -torch.log((tiles.float().permute(0, 2, 3, 1) + 1) / 256)
    mapped = (density.flatten(1, 2) @ maps.to(density)).view(density.shape)
    return (256 * torch.exp(-mapped) - 1).clamp_(0, 255).permute(0, 3, 1, 2)


def restain(tiles: torch.Tensor, maps: torch.Tensor | None) -> torch.Tensor:
    """uint8 to uint8, by the maps of `slides.stain.stain_map`."""
    return tiles if maps is None else map_density(tiles, maps).round_().byte()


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


class RandMelanin(PerTile):
    """Brown pigment on half of the tiles, of any label, in clouds and granules up to a density of `strength`."""

    def __init__(self, strength: float) -> None:
        self.strength = strength

    def apply(self, tiles: torch.Tensor) -> torch.Tensor:
        if not self.strength:
            return tiles
        count, side = len(tiles), tiles.shape[-1]

        def pattern(spots: int) -> torch.Tensor:
            return F.interpolate(tiles.new_tensor(self.R.rand(count, 1, spots, spots)), side, mode="bilinear")

        amount = self.uniform(tiles, -1, 1).clamp(min=0) * self.strength
        grain = self.uniform(tiles, 0, 1)
        density = amount * (0.5 + pattern(4)) * (1 - grain + 3 * grain * pattern(min(side, self.R.randint(8, 48))) ** 2)
        colour = tiles.new_tensor(PIGMENT * self.R.uniform(0.75, 1.25, (count, 3))).view(count, 3, 1, 1)
        stained = ((0.95 - tiles.amin(1, keepdim=True)) * 10).clamp(0, 1)  # Glass holds no pigment.
        return tiles * torch.exp(-density * stained * colour)
