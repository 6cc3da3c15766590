"""Tile networks on a device: a slide's tiles in, logits and features out."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from monai.inferers import Inferer, SimpleInferer
from monai.utils import convert_to_tensor
from torch import nn

from monai_apps.errors import UserError
from monai_apps.inference.feeding import over_tiles
from monai_apps.inference.onnx_engine import MIN_TILE_PX, onnx_engine
from monai_apps.networks.classifier import TileClassifier, WithFeatures
from monai_apps.networks.export import members_of
from monai_apps.networks.familiarity import looks_of
from monai_apps.networks.folding import fold_batch_norm
from monai_apps.networks.foundation import FrozenEncoder
from monai_apps.slides.grid import Tiling
from monai_apps.slides.selection import Tiles
from monai_apps.slides.tiles import TileReader
from monai_apps.transforms.stain import restain

# For each core. Larger batches leave the caches, and smaller ones spend their time on the weights.
CPU_BATCH_PIXELS = 4 * 299**2
GPU_BYTES_PER_PIXEL = 2000
MAX_BATCH = 256


@dataclass(frozen=True)
class Bag:
    """One slide's encoded tiles, on the CPU. `logits` and `features` are (tiles, networks, width), which may be 0."""

    cells: np.ndarray
    logits: torch.Tensor
    features: torch.Tensor
    looks: torch.Tensor
    remark: str = ""
    left_out: pd.DataFrame | None = None

    @classmethod
    def joined(cls, parts: Sequence["Bag"]) -> "Bag":
        """Row by row."""
        if not parts:
            return cls(np.empty((0, 2), int), torch.empty(0, 1, 0), torch.empty(0, 1, 0), torch.empty(0, 0))
        cells, logits, features, looks, *_ = zip(*(vars(part).values() for part in parts), strict=True)
        whole = cls(np.concatenate(cells), torch.cat(logits), torch.cat(features), torch.cat(looks))
        return whole.rows(np.lexsort(whole.cells.T))

    def rows(self, chosen: np.ndarray) -> "Bag":
        return Bag(self.cells[chosen], self.logits[chosen], self.features[chosen], self.looks[chosen])


def fitting_batch(device: torch.device, tile_px: int) -> int:
    pixels = torch.cuda.mem_get_info(device)[0] / GPU_BYTES_PER_PIXEL if device.type == "cuda" else CPU_BATCH_PIXELS
    return max(1, min(MAX_BATCH, int(pixels / tile_px**2)))


class TileEncoder:
    """`tile_transform` takes {"image": one tile}, as a dataset's does, and `preprocessing` a batch on the device.

    Features are kept only `with_features`: a large slide's fill the memory. `plain` is float32 with no fast path.
    """

    def __init__(
        self,
        network: nn.Module,
        tiling: Tiling,
        device: torch.device | str,
        preprocessing: Callable[[torch.Tensor], torch.Tensor],
        tile_transform: Callable[[Any], Any] | None = None,
        inferer: Inferer | None = None,
        with_features: bool = False,
        plain: bool = False,
    ) -> None:
        self.device, self.tiling, self.with_features = torch.device(device), tiling, with_features
        self.preprocessing, self.tile_transform, self.inferer = (
            preprocessing,
            tile_transform,
            inferer or SimpleInferer(),
        )
        self.half = self.device.type == "cuda" and not plain
        self.batch_size = fitting_batch(self.device, tiling.tile_px)
        shape, generator = (2, 3, tiling.tile_px, tiling.tile_px), torch.Generator().manual_seed(0)
        noise = torch.randint(256, shape, dtype=torch.uint8, generator=generator).to(self.device)
        self.example = self.prepare(noise)
        if not all(torch.equal(self.example, self.prepare(noise)) for _ in range(4)):
            raise UserError("a step of the preprocessing is random, so answers would vary; move it to the augmentation")
        self.networks = [one.eval() for one in members_of(network.to(self.device))]
        if not plain:
            self.networks = [fold_batch_norm(one, self.example[:1]) for one in self.networks]
        converts = self.device.type == "cpu" and not plain and tiling.tile_px >= MIN_TILE_PX
        classifiers = [
            one for one in self.networks if type(one) is TileClassifier and type(self.inferer) is SimpleInferer
        ]
        self.engines = {one: onnx_engine(self.wanted_of(one), self.example) for one in classifiers if converts}

    def only(self, place: int) -> "TileEncoder":
        """For one fold. Folds share a frozen encoder."""
        alone = copy.copy(self)
        alone.networks = [self.networks[place % len(self.networks)]]
        return alone

    def prepare(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.tile_transform:
            tiles = [self.tile_transform({"image": tile.clone()})["image"] for tile in pixels.cpu()]
            pixels = convert_to_tensor(torch.stack(list(map(convert_to_tensor, tiles))), device=self.device)
        return convert_to_tensor(self.preprocessing(pixels))

    def wanted_of(self, network: nn.Module) -> nn.Module:
        return WithFeatures(network) if self.with_features and isinstance(network, TileClassifier) else network

    def outputs(self, network: Any, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits and features."""
        engine = None if torch.is_grad_enabled() else self.engines.get(network)  # Saliency needs torch.
        both = engine(inputs) if engine else self.inferer(inputs, self.wanted_of(network))
        classes = 0 if isinstance(network, FrozenEncoder) else getattr(network, "num_classes", both.shape[1])
        return both[:, :classes], both[:, classes:]

    @torch.no_grad()
    def encode_batch(self, cells: np.ndarray, pixels: torch.Tensor) -> Bag:
        """`pixels` is uint8 (n, 3, px, px), on the device."""
        if len(pixels) <= self.batch_size:
            try:
                inputs = self.prepare(pixels)
                with torch.autocast(self.device.type, enabled=self.half, cache_enabled=False):
                    outputs = [self.outputs(network, inputs) for network in self.networks]
                logits, features = (torch.stack(own, dim=1).float().cpu() for own in zip(*outputs, strict=True))
                return Bag(cells, logits, features, looks_of(pixels).cpu())
            except torch.OutOfMemoryError:
                if len(pixels) == 1:
                    raise
                self.batch_size = len(pixels) // 2
        # Outside the handler, whose traceback would keep the failed batch in memory.
        parts = [np.s_[start : start + self.batch_size] for start in range(0, len(pixels), self.batch_size)]
        return Bag.joined([self.encode_batch(cells[part], pixels[part]) for part in parts])

    def encode(self, tiles: Tiles) -> Bag:
        reader = TileReader.of(tiles.survey, self.tiling)

        def encode(cells: np.ndarray, pixels: torch.Tensor) -> Bag:
            return self.encode_batch(cells, restain(pixels, tiles.stain))

        bag = Bag.joined(over_tiles(encode, reader, tiles.cells, self.device, lambda: self.batch_size))
        return replace(bag, remark=reader.remark, left_out=reader.left_out)
