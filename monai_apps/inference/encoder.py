"""Tile networks on a device: a slide's tiles in, logits and features out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from monai.inferers import Inferer, SimpleInferer
from torch import nn

from monai_apps.networks.classifier import TileClassifier
from monai_apps.networks.familiarity import looks_of
from monai_apps.networks.foundation import FrozenEncoder
from monai_apps.parallel import map_ahead
from monai_apps.slides.grid import Tiling
from monai_apps.slides.survey import Survey
from monai_apps.slides.tiles import TileReader
from monai_apps.transforms.batches import to_device
from monai_apps.transforms.resize import resample_windows
from monai_apps.transforms.stain import restain

T = TypeVar("T")
Tiles = tuple[np.ndarray, np.ndarray]
# For each core. Larger batches leave the caches, and smaller ones spend their time on the weights.
CPU_BATCH_PIXELS = 4 * 299**2
GPU_BYTES_PER_PIXEL = 2000
MAX_BATCH = 256
# While one thread waits for the GPU, the others gather and pin the next batches.
GPU_THREADS = 3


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


def full_batches(blocks: Iterable[Tiles], size: Callable[[], int]) -> Iterator[list[Tiles]]:
    """Views of the blocks, regrouped. They are copied together later, on the thread that scores them."""
    batch: list[Tiles] = []
    room = size()
    for cells, pixels in blocks:
        while len(cells):
            batch.append((cells[:room], pixels[:room]))
            cells, pixels, room = cells[room:], pixels[room:], room - len(batch[-1][0])
            if not room:
                yield batch
                batch, room = [], size()
    if batch:
        yield batch


class TileEncoder:
    """`plain` turns off half precision."""

    def __init__(
        self,
        networks: Sequence[nn.Module],
        preprocessing: Callable[[torch.Tensor], torch.Tensor],
        tiling: Tiling,
        device: torch.device | str,
        stain_normalization: bool = False,
        inferer: Inferer | None = None,
        plain: bool = False,
        resize_on_device: bool = False,
    ) -> None:
        self.device = torch.device(device)
        self.networks = [network.to(self.device).eval() for network in networks]
        self.preprocessing = preprocessing
        self.tiling = tiling
        self.stain_normalization = stain_normalization
        self.inferer = inferer or SimpleInferer()
        self.half = self.device.type == "cuda" and not plain
        self.resize_on_device = resize_on_device
        self.batch_size = fitting_batch(self.device, tiling.tile_px)

    def reader(self, survey: Survey) -> TileReader:
        return TileReader(survey.slide, self.tiling, resample=not self.resize_on_device)

    def stain_map(self, survey: Survey) -> torch.Tensor | None:
        return torch.from_numpy(survey.stain_map) if self.stain_normalization else None

    def outputs(self, network: nn.Module, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits and features."""
        if isinstance(network, TileClassifier):
            both = self.inferer(inputs, network, with_features=True)
            return both[:, :2], both[:, 2:]
        output = self.inferer(inputs, network)
        return (output[:, :0], output) if isinstance(network, FrozenEncoder) else (output, output[:, :0])

    @torch.no_grad()
    def encode(self, cells: np.ndarray, tiles: torch.Tensor, stain: torch.Tensor | None) -> Encoded:
        """`tiles` is uint8 (n, 3, px, px), on the device."""
        try:
            seen = restain(tiles, stain)
            inputs, looks = self.preprocessing(seen), looks_of(seen)
            with torch.autocast(self.device.type, enabled=self.half):
                outputs = [self.outputs(network, inputs) for network in self.networks]
            logits, features = (torch.stack(own, dim=1).cpu().float() for own in zip(*outputs, strict=True))
            return Encoded(cells, logits, features, looks.cpu())
        except torch.OutOfMemoryError:
            if len(tiles) == 1:
                raise
        # Outside the handler, whose traceback would keep the failed batch in memory.
        self.batch_size = half = len(tiles) // 2
        maps = (stain[:half], stain[half:]) if stain is not None and stain.ndim == 3 else (stain, stain)
        parts = zip((cells[:half], cells[half:]), (tiles[:half], tiles[half:]), maps, strict=True)
        return Encoded.joined([self.encode(*part) for part in parts])

    def on_threads(self, work: Callable[..., T], batches: Iterable[object]) -> list[T]:
        """On a CPU each core takes whole batches, which is faster than all cores sharing each batch."""

        def on_our_gpu(batch: object) -> T:
            with torch.cuda.device(self.device):  # A new thread starts on the first GPU, whatever its rank.
                return work(batch)

        if self.device.type == "cuda":
            return list(map_ahead(on_our_gpu, batches, GPU_THREADS))

        def alone(batch: object) -> T:
            torch.get_num_threads()  # This makes a new thread take up the setting below.
            return work(batch)

        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return list(map_ahead(alone, batches, threads))
        finally:
            torch.set_num_threads(threads)

    def over_tiles(
        self, work: Callable[[np.ndarray, torch.Tensor], T], reader: TileReader, cells: np.ndarray
    ) -> list[T]:
        """Call `work` with the cells and the tiles, on the device, of each batch."""

        def load(batch: list[Tiles]) -> T:
            own, pixels = (np.concatenate(parts) for parts in zip(*batch, strict=True))
            tiles = to_device(torch.from_numpy(pixels), self.device).permute(0, 3, 1, 2)
            return work(own, tiles if reader.resample else resample_windows(tiles, reader.request(own)))

        return self.on_threads(load, full_batches(reader.tissue_tiles(cells), lambda: self.batch_size))
