"""MONAI's trainer, with one optimiser step per batch however many passes the batch takes."""

import math
from contextlib import AbstractContextManager, nullcontext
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
    """A supervised trainer that sends a batch through the network `tiles_per_pass` at a time.

    `max_steps` ends the run after a validation. Every epoch seeds all randomness anew from `seed`, so that a resumed
    run repeats the unbroken one.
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
        self._register_handlers(handlers)  # After those above, so that the loss is checked before a validation.

    def begin_epoch(self) -> None:
        """Seed torch, the transforms and the order of the batches for this epoch and this rank."""
        self.losses = []
        seed_sequence = np.random.SeedSequence([self.seed, self.state.epoch, ranks.rank()])
        seed = int(seed_sequence.generate_state(1)[0])
        torch.manual_seed(seed)

        dataset = getattr(self.data_loader, "dataset", None)
        for number, holder in enumerate([self.prepare_batch, dataset]):
            transform = getattr(holder, "transform", None)
            if isinstance(transform, Compose):
                transform.set_random_state(seed ^ number)  # Each has a seed of its own.

        batch_sampler: Any = getattr(self.data_loader, "batch_sampler", None)
        if hasattr(batch_sampler, "set_epoch"):
            batch_sampler.set_epoch(self.state.epoch)

    def stop_at_max_steps(self) -> None:
        if self.max_steps and self.state.iteration >= self.max_steps:
            self.terminate()

    def check_loss(self) -> None:
        """Set `train_loss` to the epoch's mean so far, and stop a run that has diverged."""
        loss = torch.stack(self.losses).mean().item()
        self.state.metrics["train_loss"] = loss
        if not math.isfinite(loss):
            raise UserError(
                f"the loss became {loss} by step {self.state.iteration} (epoch {self.state.epoch}): training diverged "
                f"at a learning rate of {self.optimizer.param_groups[0]['lr']:g}",
                "lower --learning_rate",
            )

    def _iteration(self, engine: Any, batchdata: dict[str, torch.Tensor]) -> dict[str, Any]:
        self.network.train()
        self.optimizer.zero_grad()
        loss = self.accumulate_gradients(batchdata)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        self.losses.append(loss)
        self.state.output = {"loss": loss}
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    def accumulate_gradients(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """Run the batch forwards and backwards in as many passes as it takes, and return its loss."""
        device = self.state.device
        batch_size = len(batch["label"])
        passes = math.ceil(batch_size / (self.tiles_per_pass or batch_size))
        image_parts = batch["image"].tensor_split(passes)
        label_parts = batch["label"].tensor_split(passes)
        batch_loss = torch.zeros((), device=device)
        for number in range(passes):
            images, labels = self.prepare_batch({"image": image_parts[number], "label": label_parts[number]}, device)
            with self.gradient_sharing(is_last_pass=number == passes - 1):
                with torch.autocast(device.type, enabled=self.amp):
                    loss = self.loss_function(self.inferer(images, self.network), labels) * len(labels) / batch_size
                scaled_loss = self.scaler.scale(loss) if self.scaler else loss
                scaled_loss.backward()
            batch_loss += loss.detach()
        return batch_loss

    def gradient_sharing(self, is_last_pass: bool) -> AbstractContextManager[None]:
        """Return the context for a pass, in which ranks exchange their gradients only if it is the batch's last."""
        if isinstance(self.network, DistributedDataParallel) and not is_last_pass:
            return self.network.no_sync()
        return nullcontext()
