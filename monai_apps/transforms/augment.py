"""Augmentation of whole batches on their device, with a separate draw for every tile.

torchvision draws once per batch, MONAI's transforms take one image at a time, and Kornia's colour jitter is several
times slower on a CPU. These take square float tiles from 0 to 1, shaped (3, side, side) or (batch, 3, side, side).
"""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import Randomizable, Transform

GREY = (0.2989, 0.587, 0.114)


class PerTile(Randomizable, Transform):
    def __call__(self, data: torch.Tensor) -> torch.Tensor:
        return self.apply(data) if data.ndim == 4 else self.apply(data[None])[0]

    @abstractmethod
    def apply(self, tiles: torch.Tensor) -> torch.Tensor: ...

    def uniform(self, tiles: torch.Tensor, low: float, high: float) -> torch.Tensor:
        return tiles.new_tensor(self.R.uniform(low, high, (len(tiles), 1, 1, 1)))


class RandFlip(PerTile):
    """Mirror half the tiles left to right and, independently, half top to bottom."""

    def __init__(self, vertical: bool = True) -> None:
        self.axes = (-1, -2) if vertical else (-1,)

    def apply(self, tiles: torch.Tensor) -> torch.Tensor:
        for axis in self.axes:
            tiles = torch.where(self.uniform(tiles, 0, 1) < 0.5, tiles.flip(axis), tiles)
        return tiles


class RandQuarterTurn(PerTile):
    def apply(self, tiles: torch.Tensor) -> torch.Tensor:
        turns, turned = self.R.randint(4, size=len(tiles)), tiles.clone()
        for turn in (1, 2, 3):
            chosen = torch.as_tensor(np.flatnonzero(turns == turn), device=tiles.device)
            turned[chosen] = tiles[chosen].rot90(turn, (-2, -1))
        return turned


class RandCrop(PerTile):
    """Keep `share` of each side, at a random place."""

    def __init__(self, share: float) -> None:
        self.share = share

    def apply(self, tiles: torch.Tensor) -> torch.Tensor:
        side = round(tiles.shape[-1] * self.share)
        corners = self.R.randint(tiles.shape[-1] - side + 1, size=(len(tiles), 2))
        return torch.stack([tile[:, y : y + side, x : x + side] for tile, (x, y) in zip(tiles, corners, strict=True)])


class RandResizedCrop(PerTile):
    """Inception's crop: a random share of the area and a random aspect, enlarged to the tile's size."""

    def __init__(self, area: Sequence[float] = (0.1, 1), aspect: Sequence[float] = (0.75, 1.33)) -> None:
        self.area = area
        self.aspect = aspect

    def apply(self, tiles: torch.Tensor) -> torch.Tensor:
        count = len(tiles)
        area = self.R.uniform(self.area[0], self.area[1], count)
        aspect = np.exp(self.R.uniform(np.log(self.aspect[0]), np.log(self.aspect[1]), count))
        sides = np.sqrt([area * aspect, area / aspect]).T.clip(max=1)
        affine = np.zeros((count, 2, 3))
        affine[:, [0, 1], [0, 1]] = sides
        affine[:, :, 2] = self.R.uniform(-1, 1, (count, 2)) * (1 - sides)
        grid = F.affine_grid(tiles.new_tensor(affine), list(tiles.shape), align_corners=False)
        return F.grid_sample(tiles, grid, padding_mode="border", align_corners=False)


class RandColorJitter(PerTile):
    """Brightness, saturation, hue and contrast, in that order, each as torchvision defines it.

    `brightness`, `saturation` and `contrast` are the reach of a factor around 1. `shift` is that of a brightness that
    is added, as in TensorFlow, and `hue` is in turns.
    """

    def __init__(
        self, brightness: float = 0, saturation: float = 0, hue: float = 0, contrast: float = 0, shift: float = 0
    ) -> None:
        self.brightness, self.saturation, self.hue, self.contrast = brightness, saturation, hue, contrast
        self.shift = shift

    def apply(self, tiles: torch.Tensor) -> torch.Tensor:
        def around(centre: float, reach: float) -> torch.Tensor:
            return self.uniform(tiles, centre - reach, centre + reach)

        tiles = (tiles * around(1, self.brightness) + around(0, self.shift)).clamp_(0, 1)
        tiles = torch.lerp(grey(tiles), tiles, around(1, self.saturation)).clamp_(0, 1)
        if self.hue:
            tiles = turn_hue(tiles, around(0, self.hue))
        return torch.lerp(grey(tiles).mean((2, 3), keepdim=True), tiles, around(1, self.contrast)).clamp_(0, 1)


def grey(tiles: torch.Tensor) -> torch.Tensor:
    red, green, blue = tiles.split(1, dim=1)
    return GREY[0] * red + GREY[1] * green + GREY[2] * blue


def turn_hue(tiles: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    red, green, blue = tiles.split(1, dim=1)
    value = torch.maximum(torch.maximum(red, green), blue)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)
    sixths = torch.where(
        value == red, green - blue, torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    ) / chroma.clamp(min=1e-8)
    phase = (sixths + 6 * turns + tiles.new_tensor([5, 3, 1]).view(3, 1, 1)) % 6
    return value - chroma * torch.minimum(phase, 4 - phase).clamp_(0, 1)
