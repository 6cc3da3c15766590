"""A sheet of tiles, each beside its evidence for and against the call, and its attribution from both baselines."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgb
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter
from scipy.special import logit

from monai_apps.output.figures import new_figure
from monai_apps.reports.plots import save_figure
from monai_apps.reports.slide.heatmap import AGAINST, FOR

TILES_PER_SHEET = 20
OPACITY = 0.6
FULL_COLOUR_LOG_ODDS = float(logit(0.99))
"""The same for every tile and model, so that weak evidence looks weak."""
TICK_PROBABILITIES = (0.01, 0.1, 0.5, 0.9, 0.99)
SCALE_BARS_UM = (2, 5, 10, 20, 50, 100, 200, 500)
ATTRIBUTION_COLOUR = (1, 0.9, 0)


@dataclass(frozen=True)
class ExplainedTile:
    """What one row of the sheet shows of a tile."""

    label: str
    pixels: np.ndarray
    evidence_map: np.ndarray
    """The log odds of the call, at each place in the tile."""
    maps: dict[str, np.ndarray]
    """Each pixel's attribution, by the name of the baseline."""


def write_sheet(
    path: Path, title: str, note: str, finding: str, tile_um: float, tiles: Sequence[ExplainedTile]
) -> None:
    """Write a sheet with a row for each tile. If one is too few, the next get _2, _3 and so on after their name."""
    for number, start in enumerate(range(0, len(tiles), TILES_PER_SHEET), 1):
        figure = draw_sheet(tiles[start : start + TILES_PER_SHEET], finding, tile_um)
        sheet_path = path if number == 1 else path.with_stem(f"{path.stem}_{number}")
        save_figure(figure, sheet_path, textwrap.fill(title, 130), note)


def draw_sheet(tiles: Sequence[ExplainedTile], finding: str, tile_um: float) -> Figure:
    baselines = list(tiles[0].maps)
    column_titles = ["", "For and against"]
    for baseline in baselines:
        column_titles += [f"Sensitivity, from {baseline}", "Overlay"]
    panel_inches = (2.4, 2.4 + 1.8 / len(tiles))  # The rows share the height of the heading and the colour bar.
    figure, grid = new_figure(len(tiles), len(column_titles), panel_inches)
    for panels, tile in zip(grid, tiles, strict=True):
        draw_row(panels, tile, tile_um)
    for axes, column_title in zip(grid[0], column_titles, strict=True):
        axes.set_title(column_title)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[])
    draw_colour_bar(figure, grid, finding)
    return figure


def draw_row(panels: Sequence[Axes], tile: ExplainedTile, tile_um: float) -> None:
    """Draw the tile, its evidence, and then each baseline's attribution, alone and over the tile."""
    plain, evidence, *attributions = panels
    plain.imshow(tile.pixels)
    plain.set_ylabel(tile.label)
    draw_scale_bar(plain, tile_um)
    evidence.imshow(tile.pixels.mean(axis=-1), "gray", vmin=-60, vmax=220)  # Pale, so that the colours stand out.
    evidence.imshow(evidence_colours(tile.evidence_map))
    for alone, overlay, attribution in zip(attributions[::2], attributions[1::2], tile.maps.values(), strict=True):
        strength = attribution_strength(attribution)
        alone.imshow(strength, "inferno", vmin=0, vmax=1)
        overlay.imshow(tile.pixels)
        overlay.imshow(np.full((*strength.shape, 3), ATTRIBUTION_COLOUR), alpha=0.9 * strength**2)


def attribution_strength(attribution: np.ndarray) -> np.ndarray:
    """Return the attribution's smoothed size, scaled so that the top hundredth of the pixels have 1."""
    size = gaussian_filter(np.abs(attribution), sigma=max(0.6, len(attribution) / 200))
    full_strength = np.quantile(size, 0.99) or 1
    return (size / full_strength).clip(max=1)


def evidence_colours(log_odds: np.ndarray) -> np.ndarray:
    """Return RGBA from 0 to 1. The colour tells for or against, and the opacity tells how strongly."""
    colours = np.where(log_odds[..., None] > 0, to_rgb(FOR), to_rgb(AGAINST))
    strength = (np.abs(log_odds) / FULL_COLOUR_LOG_ODDS).clip(max=1)
    return np.dstack([colours, OPACITY * strength])


def draw_scale_bar(axes: Axes, tile_um: float) -> None:
    microns = max(length for length in SCALE_BARS_UM if length <= tile_um / 2.5)
    axes.plot([0.05, 0.05 + microns / tile_um], [0.05, 0.05], "k", linewidth=3, transform=axes.transAxes)
    backdrop = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.text(0.05, 0.09, f"{microns} µm", transform=axes.transAxes, fontsize=8, bbox=backdrop)


def draw_colour_bar(figure: Figure, grid: np.ndarray, finding: str) -> None:
    """Draw the key to the evidence's colours under the grid, labelled in probabilities."""
    colour_map = LinearSegmentedColormap.from_list("", [AGAINST, "white", FOR])
    bar = figure.colorbar(
        ScalarMappable(Normalize(-FULL_COLOUR_LOG_ODDS, FULL_COLOUR_LOG_ODDS), colour_map),
        ax=grid,
        location="bottom",
        shrink=0.32,
        anchor=(0, 1),
        pad=0.1 / len(grid),
        ticks=logit(TICK_PROBABILITIES),
        alpha=OPACITY,
    )
    bar.set_ticklabels([f"{probability:.0%}" for probability in TICK_PROBABILITIES])
    bar.set_label(f"Blue: against. Orange: for {finding}", parse_math=False)
