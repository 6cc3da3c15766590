"""Tile networks on a device: a slide's tiles in, logits and features out."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from monai.inferers import Inferer, SimpleInferer
from torch import nn

from monai_apps.inference.feeding import over_tiles
from monai_apps.inference.onnx_engine import MIN_TILE_PX, Engine, onnx_engine
from monai_apps.networks.classifier import TileClassifier
from monai_apps.networks.familiarity import looks_of
from monai_apps.networks.foundation import FrozenEncoder
from monai_apps.slides.grid import Tiling
from monai_apps.slides.survey import Survey
from monai_apps.slides.tiles import TileReader
from monai_apps.transforms.stain import restain

T = TypeVar("T")
# For each core. Larger batches leave the caches, and smaller ones spend their time on the weights.
CPU_BATCH_PIXELS = 4 * 299**2
GPU_BYTES_PER_PIXEL = 2000
MAX_BATCH = 256


@dataclass(frozen=True)
class Encoded:
    """`logits` and `features` are (tiles, networks, width), on the CPU. The width is 0 where a network gives none."""

    cells: np.ndarray
    logits: torch.Tensor
    features: torch.Tensor
    looks: torch.Tensor

    @classmethod
    def joined(cls, parts: Sequence["Encoded"]) -> "Encoded":
        if not parts:
            return cls(np.empty((0, 2), int), torch.empty(0, 1, 0), torch.empty(0, 1, 0), torch.empty(0, 0))
        cells, *tensors = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(np.concatenate(cells), *map(torch.cat, tensors))

    def rows(self, chosen: np.ndarray) -> "Encoded":
        return Encoded(*(values[chosen] for values in vars(self).values()))


def fitting_batch(device: torch.device, tile_px: int) -> int:
    pixels = torch.cuda.mem_get_info(device)[0] / GPU_BYTES_PER_PIXEL if device.type == "cuda" else CPU_BATCH_PIXELS
    return max(1, min(MAX_BATCH, int(pixels / tile_px**2)))


class TileEncoder:
    """`plain` turns off ONNX Runtime on a CPU, and half precision on a GPU."""

    def __init__(
        self,
        networks: Sequence[nn.Module],
        preprocessing: Callable[[torch.Tensor], torch.Tensor],
        tiling: Tiling,
        device: torch.device | str,
        stain_normalization: bool = False,
        inferer: Inferer | None = None,
        plain: bool = False,
    ) -> None:
        self.device = torch.device(device)
        self.networks = [network.to(self.device).eval() for network in networks]
        self.preprocessing = preprocessing
        self.tiling = tiling
        self.stain_normalization = stain_normalization
        self.inferer = inferer or SimpleInferer()
        self.half = self.device.type == "cuda" and not plain
        self.batch_size = fitting_batch(self.device, tiling.tile_px)
        self.engines = self.converted() if self.device.type == "cpu" and not plain else {}

    def converted(self) -> dict[nn.Module, Engine]:
        side = self.tiling.tile_px
        if side < MIN_TILE_PX or type(self.inferer) is not SimpleInferer:
            return {}
        tiles = torch.randint(256, (2, 3, side, side), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        classifiers = [network for network in self.networks if type(network) is TileClassifier]
        return {own: engine for own in classifiers if (engine := onnx_engine(own, self.preprocessing(tiles)))}

    def reader(self, survey: Survey) -> TileReader:
        return TileReader(survey.slide, self.tiling)

    def stain_map(self, survey: Survey) -> torch.Tensor | None:
        return torch.from_numpy(survey.stain_map).to(self.device) if self.stain_normalization else None

    def outputs(self, network: nn.Module, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits and features."""
        if isinstance(network, TileClassifier):
            engine = None if torch.is_grad_enabled() else self.engines.get(network)  # Saliency needs torch.
            both = engine(inputs) if engine else self.inferer(inputs, network, with_features=True)
            return both[:, :2], both[:, 2:]
        output = self.inferer(inputs, network)
        return (output[:, :0], output) if isinstance(network, FrozenEncoder) else (output, output[:, :0])

    @torch.no_grad()
    def compute(self, tiles: torch.Tensor, stain: torch.Tensor | None = None) -> list[torch.Tensor]:
        """The tensors of `Encoded`, on the device."""
        seen = restain(tiles, stain)
        inputs = self.preprocessing(seen)
        with torch.autocast(self.device.type, enabled=self.half, cache_enabled=False):
            outputs = [self.outputs(network, inputs) for network in self.networks]
        return [*(torch.stack(own, dim=1).float() for own in zip(*outputs, strict=True)), looks_of(seen)]

    def with_networks(self, networks: Sequence[nn.Module]) -> "TileEncoder":
        if list(networks) == self.networks:
            return self
        other = copy.copy(self)
        other.networks = list(networks)
        return other

    def encode(self, cells: np.ndarray, tiles: torch.Tensor, stain: torch.Tensor | None) -> Encoded:
        """`tiles` is uint8 (n, 3, px, px), on the device. `stain` is one map for all, or one for each."""
        inputs = [tiles] if stain is None else [tiles, stain.expand(len(tiles), 3, 3)]
        if len(tiles) <= self.batch_size:
            try:
                return Encoded(cells, *(output.cpu() for output in self.compute(*inputs)))
            except torch.OutOfMemoryError:
                if len(tiles) == 1:
                    raise
                self.batch_size = len(tiles) // 2
        # Outside the handler, whose traceback would keep the failed batch in memory.
        size = self.batch_size
        parts = [np.s_[start : start + size] for start in range(0, len(tiles), size)]
        return Encoded.joined(
            [self.encode(cells[part], tiles[part], None if stain is None else inputs[1][part]) for part in parts]
        )

    def over_tiles(
        self, work: Callable[[np.ndarray, torch.Tensor], T], reader: TileReader, cells: np.ndarray
    ) -> list[T]:
        return over_tiles(work, reader, cells, self.device, lambda: self.batch_size)
