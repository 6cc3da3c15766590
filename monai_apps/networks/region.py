"""The BAP1 paper's second stage: a U-Net over the tiles' features, laid out as the tiles lie on the slide."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from monai.networks.nets import UNet
from torch import nn


def lay_out(cells: torch.Tensor, values: torch.Tensor, fill: float = 0) -> torch.Tensor:
    """Rows of `values` at their (col, row), as (channels, rows, cols) over the cells' bounding box."""
    col, row = (cells - cells.amin(0)).T
    grid = values.new_full((values.shape[1], int(row.max()) + 1, int(col.max()) + 1), fill)
    grid[:, row, col] = values.T
    return grid


def pick_up(cells: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    """The inverse of `lay_out`."""
    col, row = (cells - cells.amin(0)).T
    return grid[:, row, col].T


class RegionUNet(nn.Module):
    """(batch, features, rows, cols) to two logits per cell, for a grid of any size. Each level halves the grid."""

    def __init__(self, in_channels: int, channels: Sequence[int] = (32, 64, 128), groups: int = 4) -> None:
        super().__init__()
        self.multiple = 2 ** (len(channels) - 1)
        self.unet = UNet(
            spatial_dims=2,
            in_channels=in_channels,
            out_channels=channels[0],
            # The first level keeps the full grid, so that a tile's own features reach its logits.
            channels=(channels[0], *channels[1:], channels[-1]),
            strides=(1, *[2] * (len(channels) - 1)),
            num_res_units=1,
            norm=("group", {"num_groups": groups}),
        )
        self.head = nn.Conv2d(channels[0], 2, 1)

    def forward(self, grid: torch.Tensor) -> torch.Tensor:
        rows, cols = grid.shape[-2:]
        padded = F.pad(grid, (0, -cols % self.multiple, 0, -rows % self.multiple))
        return self.head(self.unet(padded))[..., :rows, :cols]
