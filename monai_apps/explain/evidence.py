"""Which way each part of a tile points: what the model would say if the whole tile looked like that part.

The sign of a gradient method follows its baseline, and pixel by pixel it is mostly noise.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import logit

from monai_apps.pipeline.model import SlideModel, TumorFinder
from monai_apps.pipeline.region import TumorRegion
from monai_apps.runtime.feeding import on_threads
from monai_apps.tiling.grid import cells_of
from monai_apps.tiling.reader import TileReader
from monai_apps.tiling.selection import Tiles, select_tiles
from monai_apps.tiling.survey import Survey
from monai_apps.transforms.stain import restain

# Smaller parts are mostly seams.
PARTS_ACROSS, PLACES = 3, 7
NEIGHBOURS = cells_of(np.ones((4, 4)))


def against_rest(logits: torch.Tensor, finding: int) -> torch.Tensor:
    """The log odds of one class, from logits whose last axis is the classes."""
    others = [number for number in range(logits.shape[-1]) if number != finding]
    return logits[..., finding] - logits[..., others].logsumexp(-1)


def tile_as_seen(reader: TileReader, cell: np.ndarray, stain: np.ndarray | None) -> torch.Tensor:
    return restain(torch.from_numpy(reader.read(cell[None])).permute(0, 3, 1, 2), stain)[0]


@torch.no_grad()
def log_odds(model: SlideModel, tiles: torch.Tensor, finding: int) -> np.ndarray:
    """Of the tile networks or, over a frozen encoder, of the heads among neighbours that look the same."""
    bag, cells = model.pixel_encoder.encode_batch(np.zeros((len(tiles), 2), int), tiles), torch.tensor(NEIGHBOURS)
    logits = bag.logits
    if not logits.numel():
        by_heads = [
            torch.stack(
                [head.tile_outputs(cells, own.expand(len(cells), -1))[0].mean(0) for head in model.scorer.heads]
            )
            for own in bag.features[:, 0]
        ]
        logits = torch.stack(by_heads).cpu()
    zero = logit(model.threshold) if isinstance(model, TumorFinder) else 0
    return against_rest(logits, finding).mean(1).numpy() - zero


def evidence_map(model: SlideModel, tile: torch.Tensor, finding: int) -> np.ndarray:
    """For each pixel of a uint8 tile, in log odds of the class `finding`."""
    side, device = tile.shape[-1], model.pixel_encoder.device
    part = round(side / PARTS_ACROSS)
    mirrored = torch.tensor(np.pad(np.arange(part), ((side - part) // 2, (side - part + 1) // 2), "symmetric").tolist())
    starts = np.linspace(0, side - part, PLACES).round().astype(int).tolist()

    def row(top: int) -> np.ndarray:
        filled = torch.stack([tile[:, top + mirrored][:, :, left + mirrored] for left in starts])
        return log_odds(model, filled.to(device), finding)

    weights = np.array([np.pad(np.hanning(part + 2)[1:-1], (start, side - part - start)) for start in starts])
    weights /= weights.sum(0)
    return weights.T @ np.array(on_threads(row, starts, device)) @ weights


def stain_of(model: SlideModel, survey: Survey, cells: np.ndarray) -> np.ndarray | None:
    """As when `cells` were scored, without finding the tumour again."""

    def scored(tiles: Tiles) -> Tiles:
        return replace(tiles, cells=cells)

    steps = [scored if isinstance(step, TumorRegion) else step for step in model.tile_steps]
    return select_tiles(survey, model.pixel_encoder.tiling, steps).stain
