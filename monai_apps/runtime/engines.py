"""The ways to run a tile network, the fastest first, and the check that each must pass against float32 on the CPU."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import softmax
from torch import nn

from monai_apps.runtime.openvino_engine import MIN_TILE_PX, CompiledNetwork, compiled, converted, has_bfloat16
from monai_apps.synthetic.section import Look, Section
from monai_apps.tiling.grid import Tiling

CPU = torch.device("cpu")
TOLERANCE = 0.005
"""In a slide's probability."""
# Of features for which there is no head yet, as a share of their length.
FEATURE_TOLERANCE = 0.05
CHECKED_TILES = 16
# The largest tile that is drawn, in µm. Wider ones are enlarged.
DRAWN_UM = 256


@dataclass(frozen=True)
class Engine:
    device: torch.device
    precision: torch.dtype = torch.float32
    openvino: bool = False

    def __str__(self) -> str:
        precision = str(self.precision).removeprefix("torch.")
        return f"{precision} under {'OpenVINO' if self.openvino else 'torch'} on {self.device}"


REFERENCE = Engine(CPU)


def engines_to_try(device: torch.device, tile_px: int, converts: bool) -> list[Engine]:
    on_gpu = (
        [Engine(device, torch.float16), Engine(device)] if device.type == "cuda" else [Engine(device)] * (device != CPU)
    )
    precisions = (
        [torch.bfloat16, torch.float32][not has_bfloat16() :]
        if converts and tile_px >= MIN_TILE_PX and device == CPU
        else []
    )
    return [*on_gpu, *(Engine(CPU, precision, openvino=True) for precision in precisions), REFERENCE]


def compile_networks(
    networks: Mapping[nn.Module, nn.Module], tiles: torch.Tensor, precision: torch.dtype
) -> dict[torch.dtype, dict[nn.Module, CompiledNetwork]]:
    """In `precision` and in float32. Empty if a network does not convert. `networks` gives what each is run as."""
    engines: dict[torch.dtype, dict[nn.Module, CompiledNetwork]] = {precision: {}, torch.float32: {}}
    for network, whole in networks.items():
        if (model := converted(whole, tiles)) is None:
            return {}
        for own, by_network in engines.items():
            by_network[network] = compiled(model, own)
    return engines


def built_in_tiles(tiling: Tiling) -> torch.Tensor:
    """Drawn H&E, as uint8 (tiles, 3, px, px)."""
    random, side, tiles = np.random.default_rng(0), min(max(tiling.tile_um, 64), DRAWN_UM), []
    for number in range(CHECKED_TILES):
        look = Look(
            large_round_nuclei=bool(number % 2),
            crowded_nuclei=bool(number // 2 % 2),
            misleading_share=0,
            haematoxylin=random.uniform(0.7, 1.4),
            eosin=random.uniform(0.7, 1.6),
            melanin=random.random() ** 2,
            tint=(1, 1, 1),
        )
        drawn = np.asarray(Section((side, side), 0.5, look, random).render().resize((tiling.tile_px,) * 2))
        tiles.append((drawn + random.normal(0, 5, drawn.shape)).clip(0, 255).astype(np.uint8))
    return torch.from_numpy(np.array(tiles)).permute(0, 3, 1, 2)


def probability_shift(reference: np.ndarray, trial: np.ndarray) -> float:
    """How far a slide of these tiles would move if it were a close case. Both are (tiles, classes), as logits.

    A model may be certain of drawn tiles, and then no error would show in their own probabilities.
    """
    centre = np.median(reference, 0)
    return float(np.abs((softmax(trial - centre, -1) - softmax(reference - centre, -1)).mean(0)).max())
