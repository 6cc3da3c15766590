"""Second stages, which see all of a slide's tile features at once: the BAP1 paper's U-Net, and attention pooling."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from monai.networks.nets import UNet
from scipy import ndimage
from torch import nn

from monai_apps.base.errors import SlideError, UserError
from monai_apps.networks.loss import OFF_TUMOR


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


def packed(cells: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """New places for the cells: each piece of tumour keeps its shape, and the pieces lie in rows, one cell apart.

    Group norm averages over the whole grid, so the glass between pieces would otherwise change every score.
    """
    if not cells.shape[1] or len(cells.unique(dim=0)) < len(cells):
        raise SlideError(
            "a U-Net takes tiles side by side: give the slide and its coordinates, or use --head attention"
        )
    places = (cells - cells.amin(0)).numpy()
    occupied = np.zeros(places.max(0) + 1, bool)
    occupied[tuple(places.T)] = True
    labels, count = ndimage.label(occupied, np.ones((3, 3)))
    piece = labels[tuple(places.T)] - 1
    boxes = np.array([[(span.start, span.stop) for span in box] for box in ndimage.find_objects(labels)])
    corners, sizes = boxes[..., 0], boxes[..., 1] - boxes[..., 0] + 1
    # The order depends on what the pieces hold, and not on where they lay.
    content = np.bincount(piece, features.detach().double().sum(1).cpu().numpy())
    width, moved = max(sizes[:, 0].max(), np.sqrt(sizes.prod(1).sum())), np.zeros((count, 2), int)
    left = top = bottom = 0
    for one in np.lexsort([content, -np.bincount(piece), -sizes[:, 1]]):
        if left + sizes[one, 0] > width:
            left, top = 0, bottom
        moved[one] = left, top
        left, bottom = left + sizes[one, 0], max(bottom, top + sizes[one, 1])
    return torch.from_numpy(places + (moved - corners)[piece])


class SlideHead(nn.Module):
    """`cells` is (n, 2) and `features` (n, in_channels), for the n tumour tiles of one slide."""

    centre: torch.Tensor
    spread: torch.Tensor

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(in_channels))
        self.register_buffer("spread", torch.ones(in_channels))

    def standardize_for(self, slides: Iterable[torch.Tensor]) -> Self:
        """A frozen encoder's features share a large offset, which would slow the head's learning."""
        moments = torch.stack([torch.stack([own.mean(0), own.square().mean(0)]) for own in slides]).double().mean(0)
        deviation = (moments[1] - moments[0].square()).clamp(min=0).sqrt()
        self.centre[:], self.spread[:] = moments[0], deviation + 0.05 * deviation.mean() + 1e-6
        return self

    def scaled(self, features: torch.Tensor) -> torch.Tensor:
        return (features.to(self.centre.device) - self.centre) / self.spread

    @abstractmethod
    def example(self, cells: torch.Tensor, features: torch.Tensor, label: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The input of `forward`, and its target."""

    @abstractmethod
    def tile_outputs(self, cells: torch.Tensor, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Each tile's logits and, if the head weighs tiles, their weights, which average 1."""

    @abstractmethod
    def logits_with(self, cells: torch.Tensor, features: torch.Tensor, tile: int, others: torch.Tensor) -> torch.Tensor:
        """The logits of one tile, were its features each row of `others` in turn."""


class RegionUNet(SlideHead):
    """(batch, features, rows, cols) to logits for each cell, for a grid of any size. Each level halves the grid."""

    def __init__(
        self, in_channels: int, channels: Sequence[int] = (32, 64, 128), groups: int = 4, num_classes: int = 2
    ) -> None:
        super().__init__(in_channels)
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
        self.head = nn.Conv2d(channels[0], num_classes, 1)

    def forward(self, grid: torch.Tensor) -> torch.Tensor:
        rows, cols = grid.shape[-2:]
        padded = F.pad(grid, (0, -cols % self.multiple, 0, -rows % self.multiple))
        return self.head(self.unet(padded))[..., :rows, :cols]

    def example(self, cells: torch.Tensor, features: torch.Tensor, label: int) -> tuple[torch.Tensor, torch.Tensor]:
        cells = packed(cells, features)
        return lay_out(cells, self.scaled(features)), lay_out(cells, torch.full((len(cells), 1), label), OFF_TUMOR)[0]

    def tile_outputs(self, cells: torch.Tensor, features: torch.Tensor) -> tuple[torch.Tensor, None]:
        cells = packed(cells, features)
        return pick_up(cells, self(lay_out(cells, self.scaled(features))[None])[0]), None

    def logits_with(self, cells: torch.Tensor, features: torch.Tensor, tile: int, others: torch.Tensor) -> torch.Tensor:
        cells = packed(cells, features)
        col, row = cells[tile].tolist()
        grids = lay_out(cells, self.scaled(features)).repeat(len(others), 1, 1, 1)
        grids[:, :, row, col] = self.scaled(others)
        return self(grids)[:, :, row, col]


class AttentionPool(SlideHead):
    """(batch, tiles, features) to a slide's log probabilities, by Ilse's gated attention.

    It pools the tiles' probabilities, not their features, so that the slide's score is the weighted mean of the map.
    """

    def __init__(self, in_channels: int, hidden: int = 128, dropout: float = 0.5, num_classes: int = 2) -> None:
        super().__init__(in_channels)
        self.embed = nn.Sequential(nn.Dropout(dropout), nn.Linear(in_channels, hidden), nn.ReLU())
        self.attend = nn.Sequential(
            nn.Linear(hidden, hidden), nn.GLU(), nn.Tanh(), nn.Linear(hidden // 2, 1, bias=False)
        )
        self.classify = nn.Linear(hidden, num_classes)

    def forward(self, bags: torch.Tensor) -> torch.Tensor:
        is_tile = ~bags[..., 0].isnan()  # Rows of NaN fill up the smaller slides of a batch.
        embedded = self.embed(bags[is_tile])
        outputs = torch.cat([self.attend(embedded), self.classify(embedded).log_softmax(1)], 1)
        laid = outputs.new_full((*is_tile.shape, outputs.shape[1]), -1e9).index_put((is_tile,), outputs)
        return (laid[..., :1].log_softmax(1) + laid[..., 1:]).logsumexp(1)

    def example(self, cells: torch.Tensor, features: torch.Tensor, label: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.scaled(features), torch.tensor(label)

    def tile_outputs(self, cells: torch.Tensor, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        embedded = self.embed(self.scaled(features))
        return self.classify(embedded), self.attend(embedded)[:, 0].softmax(0) * len(cells)

    def logits_with(self, cells: torch.Tensor, features: torch.Tensor, tile: int, others: torch.Tensor) -> torch.Tensor:
        return self.classify(self.embed(self.scaled(others)))


def slide_head(kind: str, in_channels: int, num_classes: int = 2) -> SlideHead:
    if kind not in ("attention", "unet"):
        raise UserError(f"head is {kind!r}; give attention or unet")
    return (AttentionPool if kind == "attention" else RegionUNet)(in_channels, num_classes=num_classes)
