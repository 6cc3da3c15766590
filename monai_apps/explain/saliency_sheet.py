"""A sheet of tiles, each beside its evidence for and against the call, and its attribution from both baselines."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgb
from scipy.ndimage import gaussian_filter
from scipy.special import logit

from monai_apps.reports.plots import new_figure, save_figure
from monai_apps.reports.slide.heatmap import AGAINST, FOR

TILES_PER_SHEET = 20
OPACITY = 0.6
# The same for every tile and model, so that weak evidence looks weak.
FULL_COLOUR = float(logit(0.99))
TICKS = {0.01: "1%", 0.1: "10%", 0.5: "50%", 0.9: "90%", 0.99: "99%"}


@dataclass(frozen=True)
class Explained:
    label: str
    pixels: np.ndarray
    evidence_map: np.ndarray
    maps: dict[str, np.ndarray]


def evidence_colours(log_odds: np.ndarray) -> np.ndarray:
    """RGBA from 0 to 1."""
    colours = np.where(log_odds[..., None] > 0, to_rgb(FOR), to_rgb(AGAINST))
    return np.dstack([colours, OPACITY * (np.abs(log_odds) / FULL_COLOUR).clip(max=1)])


def draw_scale_bar(axes: Axes, tile_um: float) -> None:
    microns = max(length for length in (2, 5, 10, 20, 50, 100, 200, 500) if length <= tile_um / 2.5)
    axes.plot([0.05, 0.05 + microns / tile_um], [0.05] * 2, "k", linewidth=3, transform=axes.transAxes)
    box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.text(0.05, 0.09, f"{microns} µm", transform=axes.transAxes, fontsize=8, bbox=box)


def write_sheet(path: Path, title: str, note: str, finding: str, tile_um: float, tiles: Sequence[Explained]) -> None:
    """Further sheets get _2, _3 and so on."""
    for number, start in enumerate(range(0, len(tiles), TILES_PER_SHEET), 1):
        own = tiles[start : start + TILES_PER_SHEET]
        figure, grid = new_figure(len(own), 2 + 2 * len(own[0].maps), (2.4, 2.4 + 1.8 / len(own)))
        for panels, tile in zip(grid, own, strict=True):
            panels[0].imshow(tile.pixels)
            panels[0].set_ylabel(tile.label)
            draw_scale_bar(panels[0], tile_um)
            panels[1].imshow(tile.pixels.mean(-1), "gray", vmin=-60, vmax=220)
            panels[1].imshow(evidence_colours(tile.evidence_map))
            for alone, over, (baseline, values) in zip(panels[2::2], panels[3::2], tile.maps.items(), strict=True):
                size = gaussian_filter(np.abs(values), max(0.6, len(values) / 200))
                size = (size / (np.quantile(size, 0.99) or 1)).clip(max=1)
                alone.imshow(size, "inferno", vmin=0, vmax=1)
                over.imshow(tile.pixels)
                over.imshow(np.full((*size.shape, 3), (1, 0.9, 0)), alpha=0.9 * size**2)
                if tile is own[0]:
                    alone.set_title(f"Sensitivity, from {baseline}")
                    over.set_title("Overlay")
        grid[0, 1].set_title("For and against")
        for axes in grid.flat:
            axes.set(xticks=[], yticks=[])
        ramp = LinearSegmentedColormap.from_list("", [AGAINST, "white", FOR])
        scale = ScalarMappable(Normalize(-FULL_COLOUR, FULL_COLOUR), ramp)
        bar = figure.colorbar(
            scale,
            ax=grid,
            location="bottom",
            shrink=0.32,
            anchor=(0, 1),
            pad=0.1 / len(own),
            ticks=logit([*TICKS]),
            alpha=OPACITY,
        )
        bar.set_ticklabels([*TICKS.values()])
        bar.set_label(f"Blue: against. Orange: for {finding}", parse_math=False)
        sheet = path if number == 1 else path.with_stem(f"{path.stem}_{number}")
        save_figure(figure, sheet, textwrap.fill(title, 130), note)
