"""Tile networks on a device: a slide's tiles in, logits and features out."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer, SimpleInferer
from monai.utils import convert_to_tensor
from torch import nn

from monai_apps.base.errors import UserError
from monai_apps.base.progress import say
from monai_apps.networks.classifier import TileClassifier, WithFeatures
from monai_apps.networks.export import members_of
from monai_apps.networks.familiarity import appearance_of
from monai_apps.networks.folding import fold_batch_norm
from monai_apps.networks.foundation import FrozenEncoder
from monai_apps.runtime.bag import Bag, corrected_by_halves
from monai_apps.runtime.devices import usable
from monai_apps.runtime.engines import (
    FEATURE_TOLERANCE,
    TOLERANCE,
    Engine,
    built_in_tiles,
    compile_networks,
    engines_to_try,
    probability_shift,
)
from monai_apps.runtime.feeding import on_threads, over_tiles
from monai_apps.runtime.openvino_engine import CompiledNetwork
from monai_apps.tiling.grid import Tiling, cells_of
from monai_apps.tiling.reader import TileReader
from monai_apps.tiling.selection import Tiles
from monai_apps.transforms.stain import restain

# For each core. Larger batches leave the caches, and smaller ones spend their time on the weights.
CPU_BATCH_PIXELS = 4 * 299**2
GPU_BYTES_PER_PIXEL = 2000
MAX_BATCH, ENGINE_BATCH = 256, 4
SAMPLED_TILES, ALL_EXACT_TILES = 32, 128
# The worst of four halves is about 1.5 standard errors, so the tolerance is then 2.5 of them.
SAMPLE_MARGIN = 0.6


def own_shift(reference: Bag, trial: Bag) -> float:
    """For want of a head and a calibration. Features count against their own tolerance."""
    if reference.logits.numel():
        return probability_shift(reference.logits.mean(1).numpy(), trial.logits.mean(1).numpy())
    return (
        float((trial.features - reference.features).norm() / reference.features.norm()) * TOLERANCE / FEATURE_TOLERANCE
    )


def fitting_batch(device: torch.device, tile_px: int) -> int:
    pixels = torch.cuda.mem_get_info(device)[0] / GPU_BYTES_PER_PIXEL if device.type == "cuda" else CPU_BATCH_PIXELS
    fitting = max(1, min(MAX_BATCH, int(pixels / tile_px**2)))
    return fitting - fitting % ENGINE_BATCH or fitting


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
        self.asked_for, self.tiling, self.with_features = usable(device), tiling, with_features
        self.preprocessing, self.tile_transform = preprocessing, tile_transform
        self.inferer = inferer or SimpleInferer()
        self.networks = [one.eval() for one in members_of(network)]
        converts = type(self.inferer) is SimpleInferer and {*map(type, self.networks)} <= {
            TileClassifier,
            FrozenEncoder,
        }
        self.paths = [Engine(self.asked_for)] if plain else engines_to_try(self.asked_for, tiling.tile_px, converts)
        self.engines: dict[torch.dtype, dict[nn.Module, CompiledNetwork]] = {}
        self.rejected: list[str] = []
        self.shift = 0.0
        self.take(self.paths[-1])
        shape, generator = (2, 3, tiling.tile_px, tiling.tile_px), torch.Generator().manual_seed(0)
        noise = torch.randint(256, shape, dtype=torch.uint8, generator=generator).to(self.device)
        self.example = self.prepare(noise)
        if not all(torch.equal(self.example, self.prepare(noise)) for _ in range(4)):
            raise UserError("a step of the preprocessing is random, so answers would vary; move it to the augmentation")
        self.reference = self.on_built_in_tiles() if len(self.paths) > 1 else None
        if not plain:
            self.networks = [fold_batch_norm(one, self.example[:1]) for one in self.networks]
        self.try_next_path()
        self.require(own_shift)

    def take(self, path: Engine) -> None:
        self.path, self.device, self.batch_size = path, path.device, fitting_batch(path.device, self.tiling.tile_px)
        for network in self.networks:
            network.to(path.device)
        if path.openvino and path.precision not in self.engines:
            tiles = self.example[[0] * min(ENGINE_BATCH, self.batch_size)]
            self.engines = compile_networks({one: self.wanted_of(one) for one in self.networks}, tiles, path.precision)

    def try_next_path(self) -> None:
        self.take(self.paths.pop(0))
        if self.path.openvino and not self.engines:
            self.take(self.paths[-1])
            self.paths = []
        self.trials = [self.on_built_in_tiles()] if self.paths else []
        if self.path.precision == torch.bfloat16:
            self.trials = corrected_by_halves(self.trials[0], self.on_built_in_tiles(exact=True))

    def worst_shift(self, reference: Bag, trials: Sequence[Bag]) -> float:
        side = math.isqrt(len(reference.cells) - 1) + 1
        cells = cells_of(np.ones((side, side)))[: len(reference.cells)]  # A head is given them as neighbours.
        reference, *trials = (replace(bag, cells=cells) for bag in (reference, *trials))
        return max(self.shift_of(reference, trial) if trial.is_finite else 1 for trial in trials)

    def require(self, shift_of: Callable[[Bag, Bag], float]) -> None:
        """Go on to slower paths until one agrees with float32 on the CPU. `shift_of` takes that bag first."""
        self.shift_of = shift_of
        while self.reference and self.trials:
            self.shift = self.worst_shift(self.reference, self.trials)
            if self.shift <= TOLERANCE:
                return
            self.rejected.append(f"{self.path}, which moves a close case by {self.shift:.3f} ({TOLERANCE} is allowed)")
            self.try_next_path()
            say(f"This model runs in {self.path}, and not in {self.rejected[-1]}")
        self.shift = 0

    def on_built_in_tiles(self, exact: bool = False) -> Bag:
        tiles = built_in_tiles(self.tiling)
        cells, parts = cells_of(np.ones((4, len(tiles) // 4))), np.array_split(np.arange(len(tiles)), 4)

        def encode(part: np.ndarray) -> Bag:
            return self.encode_batch(cells[part], tiles[part].to(self.device), exact, retry=False)

        return Bag.joined(on_threads(encode, parts, self.device))

    def only(self, place: int) -> "TileEncoder":
        """For one fold. Folds share a frozen encoder."""
        alone = copy.copy(self)
        alone.networks, alone.shift_of = [self.networks[place % len(self.networks)]], own_shift
        return alone

    def prepare(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.tile_transform:
            tiles = [self.tile_transform({"image": tile.clone()})["image"] for tile in pixels.cpu()]
            pixels = convert_to_tensor(torch.stack(list(map(convert_to_tensor, tiles))), device=self.device)
        return convert_to_tensor(self.preprocessing(pixels))

    def wanted_of(self, network: nn.Module) -> nn.Module:
        return WithFeatures(network) if self.with_features and isinstance(network, TileClassifier) else network

    def outputs(
        self, network: Any, inputs: torch.Tensor, precision: torch.dtype = torch.float32
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits and features."""
        if self.path.openvino and not torch.is_grad_enabled():  # Saliency needs torch.
            both = self.engines[precision][network](inputs)
        else:
            with (
                nullcontext()
                if precision == torch.float32
                else torch.autocast(self.device.type, precision, cache_enabled=False)
            ):
                both = self.inferer(inputs, self.wanted_of(network))
        classes = 0 if isinstance(network, FrozenEncoder) else getattr(network, "num_classes", both.shape[1])
        return both[:, :classes], both[:, classes:]

    @torch.no_grad()
    def encode_batch(self, cells: np.ndarray, pixels: torch.Tensor, exact: bool = False, retry: bool = True) -> Bag:
        """`pixels` is uint8 (n, 3, px, px), on the device. `exact` is float32, as is a `retry` after an overflow."""
        if len(pixels) <= self.batch_size:
            try:
                inputs, precision = self.prepare(pixels), torch.float32 if exact else self.path.precision
                outputs = [self.outputs(network, inputs, precision) for network in self.networks]
                logits, features = (torch.stack(own, dim=1).float().cpu() for own in zip(*outputs, strict=True))
                bag = Bag(cells, logits, features, appearance_of(pixels).cpu())
                overflowed = retry and precision != torch.float32 and not bag.is_finite
                return self.encode_batch(cells, pixels, exact=True) if overflowed else bag
            except torch.OutOfMemoryError:
                if len(pixels) == 1:
                    raise
                self.batch_size = len(pixels) // 2
        # Outside the handler, whose traceback would keep the failed batch in memory.
        parts = [np.s_[start : start + self.batch_size] for start in range(0, len(pixels), self.batch_size)]
        return Bag.joined([self.encode_batch(cells[part], pixels[part], exact, retry) for part in parts])

    def read(self, tiles: Tiles, exact: bool) -> Bag:
        reader = TileReader.of(tiles.survey, self.tiling)

        def encode(cells: np.ndarray, pixels: torch.Tensor) -> Bag:
            return self.encode_batch(cells, restain(pixels, tiles.stain), exact)

        bag = Bag.joined(over_tiles(encode, reader, tiles.cells, self.device, lambda: self.batch_size))
        return replace(bag, remark=reader.remark, left_out=reader.left_out)

    def encode(self, tiles: Tiles) -> Bag:
        """bfloat16 moves a slide's tiles all one way, so a sample is scored in float32 too, and the rest moved back.

        The sample grows until its halves agree on how far.
        """
        if self.path.precision != torch.bfloat16 or len(tiles.cells) <= ALL_EXACT_TILES:
            return self.read(tiles, exact=self.path.precision == torch.bfloat16)
        bag, size = self.read(tiles, exact=False), SAMPLED_TILES
        order, true = np.random.default_rng(0).permutation(len(bag.cells)), bag.rows(np.arange(0))
        while True:
            new = self.read(replace(tiles, cells=bag.cells[order[len(true.cells) : size]]), exact=True)
            rough, true = bag.rows(np.sort(order[:size])), Bag.joined([true, new])
            if size >= len(order):
                return replace(true, remark=bag.remark, left_out=bag.left_out)
            if self.worst_shift(true, corrected_by_halves(rough, true)) <= SAMPLE_MARGIN * TOLERANCE:
                return bag.correct(rough.less(true))
            size *= 2
