"""Which tiles go into which batch. Under torchrun each rank takes its share."""

from collections.abc import Iterator, Sized

import numpy as np

from monai_apps.base.errors import UserError
from monai_apps.runtime import ranks


class ShuffledBatches:
    """A batch sampler of full batches, in an order that depends on the seed and the epoch alone."""

    def __init__(self, dataset: Sized, batch_size: int, seed: int, tiles_per_epoch: int | None = None) -> None:
        if batch_size % ranks.count():
            cause = f"a batch_size of {batch_size} cannot be shared by {ranks.count()} ranks"
            raise UserError(cause, "give a multiple")
        self.tile_count = len(dataset)
        largest_shared_batch = self.tile_count - self.tile_count % ranks.count()
        self.batch_size = min(batch_size, largest_shared_batch)
        tiles_in_epoch = min(self.tile_count, tiles_per_epoch or self.tile_count)
        self.steps = max(1, tiles_in_epoch // self.batch_size)
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[list[int]]:
        order = np.random.default_rng([self.seed, self.epoch]).permutation(self.tile_count)
        batches = order[: self.steps * self.batch_size].reshape(self.steps, -1)
        for batch in batches:
            yield list(ranks.my_share(batch.tolist()))


def ordered_batches(dataset: Sized, batch_size: int) -> list[list[int]]:
    """Return this rank's batches for validation. Over all ranks, every tile is in exactly one.

    torch's DistributedSampler repeats some tiles, which would bend the metrics.
    """
    share = ranks.my_share(range(len(dataset)))
    return [list(share[start : start + batch_size]) for start in range(0, len(share), batch_size)]
