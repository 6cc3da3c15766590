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

# How much red, green and blue count towards grey, as in torchvision.
GREY_WEIGHTS = (0.2989, 0.587, 0.114)


class PerTile(Randomizable, Transform):
    """The base of these transforms. A subclass writes `apply` for a batch, and then takes a single tile too."""

    def __call__(self, data: torch.Tensor) -> torch.Tensor:
        if data.ndim == 4:
            return self.apply(data)
        return self.apply(data[None])[0]

    @abstractmethod
    def apply(self, tiles: torch.Tensor) -> torch.Tensor:
        """Return the augmented batch."""

    def uniform(self, tiles: torch.Tensor, low: float, high: float) -> torch.Tensor:
        """Draw one number for each tile, on the tiles' device and shaped to broadcast over them."""
        return tiles.new_tensor(self.R.uniform(low, high, (len(tiles), 1, 1, 1)))


class RandFlip(PerTile):
    """Mirror half the tiles left to right and, independently, half top to bottom."""

    def __init__(self, vertical: bool = True) -> None:
        self.axes = (-1, -2) if vertical else (-1,)

    def apply(self, tiles: torch.Tensor) -> torch.Tensor:
        for axis in self.axes:
            is_flipped = self.uniform(tiles, 0, 1) < 0.5
            tiles = torch.where(is_flipped, tiles.flip(axis), tiles)
        return tiles


class RandQuarterTurn(PerTile):
    """Turn each tile by 0, 90, 180 or 270 degrees."""

    def apply(self, tiles: torch.Tensor) -> torch.Tensor:
        drawn_quarters = self.R.randint(4, size=len(tiles))
        turned = tiles.clone()
        for quarters in (1, 2, 3):
            chosen = torch.as_tensor(np.flatnonzero(drawn_quarters == quarters), device=tiles.device)
            turned[chosen] = tiles[chosen].rot90(quarters, dims=(-2, -1))
        return turned


class RandCrop(PerTile):
    """Keep `share` of each side, at a random place."""

    def __init__(self, share: float) -> None:
        self.share = share

    def apply(self, tiles: torch.Tensor) -> torch.Tensor:
        side = round(tiles.shape[-1] * self.share)
        corners = self.R.randint(tiles.shape[-1] - side + 1, size=(len(tiles), 2))
        crops = [tile[:, y : y + side, x : x + side] for tile, (x, y) in zip(tiles, corners, strict=True)]
        return torch.stack(crops)


class RandResizedCrop(PerTile):
    """Inception's crop: a random share of the area and a random aspect, enlarged to the tile's size."""

    def __init__(self, area: Sequence[float] = (0.1, 1), aspect: Sequence[float] = (0.75, 1.33)) -> None:
        self.area = area
        self.aspect = aspect

    def apply(self, tiles: torch.Tensor) -> torch.Tensor:
        count = len(tiles)
        area = self.R.uniform(self.area[0], self.area[1], count)
        aspect = np.exp(self.R.uniform(np.log(self.aspect[0]), np.log(self.aspect[1]), count))
        # Each crop's (width, height) as shares of the tile, and its centre, where the tile runs from -1 to 1.
        sides = np.sqrt([area * aspect, area / aspect]).T.clip(max=1)
        centres = self.R.uniform(-1, 1, (count, 2)) * (1 - sides)
        affine = np.zeros((count, 2, 3))
        affine[:, 0, 0] = sides[:, 0]
        affine[:, 1, 1] = sides[:, 1]
        affine[:, :, 2] = centres
        grid = F.affine_grid(tiles.new_tensor(affine), list(tiles.shape), align_corners=False)
        return F.grid_sample(tiles, grid, padding_mode="border", align_corners=False)


class RandColorJitter(PerTile):
    """Change brightness, saturation, hue and contrast, in that order, each as torchvision defines it.

    `brightness`, `saturation` and `contrast` say how far a factor may lie from 1. `shift` says how much brightness may
    be added or taken off, as in TensorFlow. `hue` is in turns of the colour wheel.
    """

    def __init__(
        self, brightness: float = 0, saturation: float = 0, hue: float = 0, contrast: float = 0, shift: float = 0
    ) -> None:
        self.brightness = brightness
        self.saturation = saturation
        self.hue = hue
        self.contrast = contrast
        self.shift = shift

    def apply(self, tiles: torch.Tensor) -> torch.Tensor:
        brightness = self.uniform(tiles, 1 - self.brightness, 1 + self.brightness)
        shift = self.uniform(tiles, -self.shift, self.shift)
        tiles = (tiles * brightness + shift).clamp_(0, 1)

        saturation = self.uniform(tiles, 1 - self.saturation, 1 + self.saturation)
        tiles = torch.lerp(to_grey(tiles), tiles, saturation).clamp_(0, 1)

        if self.hue:
            tiles = turn_hue(tiles, self.uniform(tiles, -self.hue, self.hue))

        contrast = self.uniform(tiles, 1 - self.contrast, 1 + self.contrast)
        mean_grey = to_grey(tiles).mean((2, 3), keepdim=True)
        return torch.lerp(mean_grey, tiles, contrast).clamp_(0, 1)


def to_grey(tiles: torch.Tensor) -> torch.Tensor:
    red, green, blue = tiles.split(1, dim=1)
    return GREY_WEIGHTS[0] * red + GREY_WEIGHTS[1] * green + GREY_WEIGHTS[2] * blue


def turn_hue(tiles: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """Turn each tile's hue around the colour wheel of HSV, and keep its value and chroma."""
    red, green, blue = tiles.split(1, dim=1)
    value = torch.maximum(torch.maximum(red, green), blue)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)
    # The hue counts in sixths of a turn: red is at 0, green at 2 and blue at 4.
    near_green_or_blue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(value == red, green - blue, near_green_or_blue) / chroma.clamp(min=1e-8)
    # This is the closed form of HSV to RGB, with an offset for each channel.
    channel_offsets = tiles.new_tensor([5, 3, 1]).view(3, 1, 1)
    phase = (hue + 6 * turns + channel_offsets) % 6
    return value - chroma * torch.minimum(phase, 4 - phase).clamp_(0, 1)
