"""A slide's tiles, from the reader to a device in full batches."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from monai_apps.base.parallel import map_ahead
from monai_apps.tiling.reader import TileReader
from monai_apps.transforms.batches import to_device

T = TypeVar("T")
Tiles = tuple[np.ndarray, Any]
# While one thread waits for the GPU, the others send it the next batches.
GPU_THREADS = 3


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


@contextmanager
def one_core_each() -> Iterator[int]:
    """For threads that start within it. Yields how many cores torch had."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)


def on_threads(work: Callable[..., T], batches: Iterable[object], device: torch.device) -> list[T]:
    """On a CPU each core takes whole batches, so that none waits for another within a batch."""

    def on_our_gpu(batch: object) -> T:
        with torch.cuda.device(device):  # A new thread starts on the first GPU, whatever its rank.
            return work(batch)

    if device.type == "cuda":
        return list(map_ahead(on_our_gpu, batches, GPU_THREADS))

    def alone(batch: object) -> T:
        torch.get_num_threads()  # This makes a new thread take up the setting below.
        return work(batch)

    with one_core_each() as threads:
        return list(map_ahead(alone, batches, threads))


def over_tiles(
    work: Callable[[np.ndarray, torch.Tensor], T],
    reader: TileReader,
    cells: np.ndarray,
    device: torch.device,
    batch_size: Callable[[], int],
) -> list[T]:
    """Call `work` with the cells and the tiles, on the device, of each batch."""

    def score(batch: list[Tiles]) -> T:
        own, parts = zip(*batch, strict=True)
        return work(np.concatenate(own), to_device(torch.from_numpy(np.concatenate(parts)), device).permute(0, 3, 1, 2))

    return on_threads(score, full_batches(reader.tissue_tiles(cells), batch_size), device)
