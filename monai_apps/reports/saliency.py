"""A sheet of tiles, each beside its attribution map and their overlay, for both baselines."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from monai_apps.reports.plots import new_figure, save_figure

TILES_PER_SHEET = 20


@dataclass(frozen=True)
class Explained:
    label: str
    pixels: np.ndarray
    maps: dict[str, np.ndarray]


def write_sheet(path: Path, title: str, note: str, tiles: Sequence[Explained]) -> None:
    """Further sheets get _2, _3 and so on."""
    for number, start in enumerate(range(0, len(tiles), TILES_PER_SHEET), 1):
        own = tiles[start : start + TILES_PER_SHEET]
        figure, grid = new_figure(len(own), 1 + 2 * len(own[0].maps), (2.4, 2.4 + 0.8 / len(own)))
        for panels, tile in zip(grid, own, strict=True):
            panels[0].imshow(tile.pixels)
            panels[0].set_ylabel(tile.label)
            for alone, over, (baseline, values) in zip(panels[1::2], panels[2::2], tile.maps.items(), strict=True):
                size = gaussian_filter(np.abs(values), max(0.6, len(values) / 200))
                size = (size / (np.quantile(size, 0.99) or 1)).clip(max=1)
                alone.imshow(size, "inferno", vmin=0, vmax=1)
                over.imshow(tile.pixels)
                over.imshow(np.full((*size.shape, 3), (1, 0.9, 0)), alpha=0.9 * size**2)
                if tile is own[0]:
                    alone.set_title(f"{baseline.capitalize()} baseline")
                    over.set_title("Overlay")
        for axes in grid.flat:
            axes.set(xticks=[], yticks=[])
        sheet = path if number == 1 else path.with_stem(f"{path.stem}_{number}")
        save_figure(figure, sheet, textwrap.fill(f"{title}. Brighter pixels matter more.", 110), note)
