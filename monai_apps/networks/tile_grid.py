"""A slide's tiles laid out as a picture with one pixel for each, for a convolutional head."""

import numpy as np
import torch
from scipy import ndimage

from monai_apps.base.errors import SlideError


def lay_out(cells: torch.Tensor, values: torch.Tensor, fill: float = 0) -> torch.Tensor:
    """Return the rows of `values` at their cells' (col, row), as (channels, rows, cols) over the cells' bounds."""
    col, row = (cells - cells.amin(0)).T
    grid = values.new_full((values.shape[1], int(row.max()) + 1, int(col.max()) + 1), fill)
    grid[:, row, col] = values.T
    return grid


def pick_up(cells: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    """Return a row of values for each cell. This is the inverse of `lay_out`."""
    col, row = (cells - cells.amin(0)).T
    return grid[:, row, col].T


def pack_pieces(cells: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """Return new places for the cells. Each piece of tumour keeps its shape, and the pieces lie one cell apart.

    Group norm averages over the whole grid, so the glass between the pieces would otherwise change every score.
    """
    has_places = cells.shape[1] > 0
    if not has_places or len(cells.unique(dim=0)) < len(cells):
        remedy = "give the slide and its coordinates, or use --head attention"
        raise SlideError("a U-Net takes tiles side by side", remedy)
    places = (cells - cells.amin(0)).numpy()
    occupied = np.zeros(places.max(0) + 1, bool)
    occupied[tuple(places.T)] = True
    labels, _ = ndimage.label(occupied, np.ones((3, 3)))
    piece_of_cell = labels[tuple(places.T)] - 1

    spans = ndimage.find_objects(labels)
    corners = np.array([(cols.start, rows.start) for cols, rows in spans])
    ends = np.array([(cols.stop, rows.stop) for cols, rows in spans])
    sizes = ends - corners + 1  # With the gap to the next piece.

    # The tallest piece comes first. Ties are broken by what the pieces hold, and not by where they lay.
    content = np.bincount(piece_of_cell, features.detach().double().sum(1).cpu().numpy())
    order = np.lexsort([content, -np.bincount(piece_of_cell), -sizes[:, 1]])
    shifts = corners_in_rows(sizes, order) - corners
    return torch.from_numpy(places + shifts[piece_of_cell])


def corners_in_rows(sizes: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the corner of each rectangle, when they are set in `order` into rows that fill about a square."""
    row_width = max(sizes[:, 0].max(), np.sqrt(sizes.prod(1).sum()))
    corners = np.zeros_like(sizes)
    left = top = bottom = 0
    for piece in order:
        width, height = sizes[piece]
        if left + width > row_width:
            left = 0
            top = bottom
        corners[piece] = left, top
        left += width
        bottom = max(bottom, top + height)
    return corners
