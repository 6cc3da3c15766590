"""Work shared among the processes that torchrun starts. With one process, all of this does nothing."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from monai_apps.runtime.devices import default_device

T = TypeVar("T")
# A rank with small slides may wait long for one with large slides.
PATIENCE = timedelta(hours=24)


def launched() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def join() -> None:
    if launched() > 1 and not dist.is_initialized():
        if on_gpu := (device := default_device()).type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=PATIENCE)


@contextmanager
def together() -> Iterator[None]:
    """Leaving the group waits for every rank under NCCL, so a rank that has failed must exit without doing so."""
    atexit.unregister(dist.destroy_process_group)
    yield
    if dist.is_initialized():
        atexit.register(dist.destroy_process_group)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_writer() -> bool:
    return rank() == 0


def my_share(items: Sequence[T]) -> Sequence[T]:
    return items[rank() :: count()]


def from_all(value: T) -> list[T]:
    """Every rank's value, in order of rank. No rank goes on until all have come this far."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def rejoin(results: Sequence[T]) -> list[T]:
    """The results for `my_share` of every rank, in the order of the items."""
    shares = from_all(results)
    return [shares[place % count()][place // count()] for place in range(sum(map(len, shares)))]


def wait_for_all() -> None:
    from_all(None)
