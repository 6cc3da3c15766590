"""MONAI's trainer, with one optimiser step per batch however many passes the batch takes."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import IterationEvents, SupervisedTrainer
from monai.transforms import Compose
from torch.nn.parallel import DistributedDataParallel

from monai_apps.base.errors import UserError
from monai_apps.runtime import ranks

# Reading the loss makes the CPU wait for the GPU, so it is not read at every step.
STEPS_BETWEEN_CHECKS = 20


class TileTrainer(SupervisedTrainer):
    """A batch goes through the network `tiles_per_pass` at a time. `max_steps` ends the run after a validation.

    Every epoch seeds all randomness anew from `seed`, so that a resumed run repeats the unbroken one.
    """

    def __init__(
        self, seed: int, tiles_per_pass: int | None = None, max_steps: int | None = None, **arguments: Any
    ) -> None:
        handlers = arguments.pop("train_handlers", [])
        super().__init__(decollate=False, optim_set_to_none=True, **arguments)
        self.seed = seed
        self.tiles_per_pass = tiles_per_pass
        self.max_steps = max_steps
        self.losses: list[torch.Tensor] = []
        self.add_event_handler(Events.EPOCH_STARTED, self.begin_epoch)
        self.add_event_handler(Events.ITERATION_COMPLETED(every=STEPS_BETWEEN_CHECKS), self.check_loss)
        self.add_event_handler(Events.EPOCH_COMPLETED, self.check_loss)
        if max_steps:
            # Not the method itself: ignite would pass it the engine, as a flag that skips the validation.
            self.add_event_handler(Events.ITERATION_COMPLETED(once=max_steps), lambda: self.terminate_epoch())
            self.add_event_handler(Events.EPOCH_COMPLETED, self.stop_at_max_steps)
        self._register_handlers(handlers)

    def begin_epoch(self) -> None:
        self.losses = []
        seed = int(np.random.SeedSequence([self.seed, self.state.epoch, ranks.rank()]).generate_state(1)[0])
        torch.manual_seed(seed)
        for number, owner in enumerate([self.prepare_batch, getattr(self.data_loader, "dataset", None)]):
            if isinstance(transform := getattr(owner, "transform", None), Compose):
                transform.set_random_state(seed ^ number)
        if hasattr(batches := getattr(self.data_loader, "batch_sampler", None), "set_epoch"):
            batches.set_epoch(self.state.epoch)  # type: ignore[union-attr]

    def stop_at_max_steps(self) -> None:
        if self.max_steps and self.state.iteration >= self.max_steps:
            self.terminate()

    def check_loss(self) -> None:
        self.state.metrics["train_loss"] = loss = torch.stack(self.losses).mean().item()
        if not math.isfinite(loss):
            raise UserError(
                f"the loss became {loss} by step {self.state.iteration} (epoch {self.state.epoch}): training diverged "
                f"at a learning rate of {self.optimizer.param_groups[0]['lr']:g}; lower --learning_rate"
            )

    def _iteration(self, engine: Any, batchdata: dict[str, torch.Tensor]) -> dict[str, Any]:
        size = len(batchdata["label"])
        passes = math.ceil(size / (self.tiles_per_pass or size))
        parts = {key: batchdata[key].tensor_split(passes) for key in ("image", "label")}
        self.network.train()
        self.optimizer.zero_grad()
        total = torch.zeros((), device=self.state.device)
        for number in range(1, passes + 1):
            images, labels = self.prepare_batch({key: own[number - 1] for key, own in parts.items()}, self.state.device)
            unfinished = isinstance(self.network, DistributedDataParallel) and number < passes
            with self.network.no_sync() if unfinished else nullcontext():  # type: ignore[operator]
                with torch.autocast(self.state.device.type, enabled=self.amp):
                    loss = self.loss_function(self.inferer(images, self.network), labels) * len(labels) / size
                (self.scaler.scale(loss) if self.scaler else loss).backward()
            total += loss.detach()
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        self.losses.append(total)
        self.state.output = {"loss": total}
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output
