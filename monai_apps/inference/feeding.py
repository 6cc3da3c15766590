"""A slide's tiles, from the reader to a device in full batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import torch

from monai_apps.parallel import map_ahead
from monai_apps.slides.resample import Request
from monai_apps.slides.tiles import TileReader, as_array
from monai_apps.transforms.batches import to_device
from monai_apps.transforms.resize import resample_windows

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

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return list(map_ahead(alone, batches, threads))
    finally:
        torch.set_num_threads(threads)


@cache
def upload_stream(device: torch.device) -> torch.cuda.Stream:
    """Tiles travel on a stream of their own, while others are scored."""
    return torch.cuda.Stream(device)


def upload(pixels: np.ndarray, pending: Request | None, device: torch.device) -> torch.Tensor:
    """One block at a time, since a whole batch of windows may take gigabytes."""
    with torch.cuda.device(device), torch.cuda.stream(upload_stream(device)):
        pinned = torch.empty(pixels.shape, dtype=torch.uint8, pin_memory=True)
        np.copyto(pinned.numpy(), pixels)
        tiles = pinned.to(device, non_blocking=True)
        return resample_windows(tiles, pending) if pending else tiles


def uploaded_batch(parts: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    stream, scoring = upload_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(stream):
        tiles = torch.cat(list(parts))
    scoring.wait_stream(stream)
    tiles.record_stream(scoring)
    return tiles


def over_tiles(
    work: Callable[[np.ndarray, torch.Tensor], T],
    reader: TileReader,
    cells: np.ndarray,
    device: torch.device,
    batch_size: Callable[[], int],
) -> list[T]:
    """Call `work` with the cells and the tiles, on the device, of each batch.

    If the reader does not resample, each block goes to the GPU as it is decoded, and is resampled there.
    """
    by_block = not reader.resample

    def score(batch: list[Tiles]) -> T:
        own, parts = zip(*batch, strict=True)
        tiles = (
            uploaded_batch(parts, device) if by_block else to_device(torch.from_numpy(np.concatenate(parts)), device)
        )
        return work(np.concatenate(own), tiles.permute(0, 3, 1, 2))

    blocks = reader.tissue_tiles(cells, partial(upload, device=device) if by_block else as_array)
    return on_threads(score, full_batches(blocks, batch_size), device)
