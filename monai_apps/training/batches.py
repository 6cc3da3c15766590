"""Which tiles go into which batch. Under torchrun each rank takes its share."""

from collections.abc import Iterator, Sized

import numpy as np

from monai_apps.base.errors import UserError
from monai_apps.runtime import ranks


class ShuffledBatches:
    """Full batches, in an order that depends on the seed and the epoch alone."""

    def __init__(self, dataset: Sized, batch_size: int, seed: int, tiles_per_epoch: int | None = None) -> None:
        if batch_size % ranks.count():
            raise UserError(f"a batch_size of {batch_size} cannot be shared by {ranks.count()} ranks; give a multiple")
        self.tiles = len(dataset)
        self.batch_size = min(batch_size, self.tiles - self.tiles % ranks.count())
        self.steps = max(1, min(self.tiles, tiles_per_epoch or self.tiles) // self.batch_size)
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[list[int]]:
        order = np.random.default_rng([self.seed, self.epoch]).permutation(self.tiles)
        for batch in order[: self.steps * self.batch_size].reshape(self.steps, -1):
            yield list(ranks.my_share(batch.tolist()))


def ordered_batches(dataset: Sized, batch_size: int) -> list[list[int]]:
    """Every tile exactly once. torch's DistributedSampler repeats some, which would bend the metrics."""
    mine = ranks.my_share(range(len(dataset)))
    return [list(mine[start : start + batch_size]) for start in range(0, len(mine), batch_size)]
