"""Handlers that average weights, keep ranks alike, and record the curves."""

import time
from typing import Any

import torch.distributed as dist
from ignite.engine import Engine, Events
from timm.utils import ModelEmaV3
from torch import nn

from monai_apps.base.progress import say
from monai_apps.runtime import ranks
from monai_apps.tracking.runs import Run

SECONDS_BETWEEN_EPOCHS = 5
"""Epochs that follow one another more quickly are not all printed, and go to MLflow together."""


class WeightAverage(ModelEmaV3):
    """timm's moving average of weights and batch-norm statistics, which stands in `module`.

    With a `decay` of 0 there is no average, and `module` is a copy of the network after each epoch.
    """

    def __init__(self, network: nn.Module, decay: float) -> None:
        super().__init__(network, decay)
        # As an attribute, the network would become a part of this module and of its state.
        self.step = lambda engine: self.update(network, engine.state.iteration)

    def get_decay(self, step: int | None = None) -> float:
        """Return the decay with TensorFlow's warm-up, so that a short run does not end with its initial weights."""
        step = step or 0
        return min(self.decay, (1 + step) / (10 + step))

    def attach(self, engine: Engine) -> None:
        event = Events.ITERATION_COMPLETED if self.decay else Events.EPOCH_COMPLETED
        engine.add_event_handler(event, self.step)


class ShareBatchNorm:
    """A handler that gives every rank the first one's batch-norm statistics before validating: those are saved."""

    def attach(self, engine: Engine) -> None:
        if ranks.count() > 1:
            engine.add_event_handler(Events.STARTED, self.broadcast)

    def broadcast(self, engine: Any) -> None:
        for buffer in engine.network.buffers():
            dist.broadcast(buffer, src=0)


class Curves:
    """A handler that prints each epoch's loss and validation metrics, sends them to MLflow and keeps them."""

    def __init__(self, validator: Any, run: Run | None, stage: str = "tile", fold: int | None = None) -> None:
        self.validator = validator
        self.run = run
        self.stage = stage
        self.fold = fold
        self.rows: list[dict[str, Any]] = []
        self.unsent: dict[int, dict[str, float]] = {}
        """The metrics that MLflow has yet to get, by epoch."""
        self.learning_rate = 0.0
        self.last_line = time.monotonic()

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self.note_learning_rate)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self.record)

    def note_learning_rate(self, engine: Any) -> None:
        """Note it as the epoch starts, since the scheduler has changed it by the end."""
        self.learning_rate = float(engine.optimizer.param_groups[0]["lr"])

    def show(self, engine: Engine, text: str) -> None:
        """Print a line about the current epoch."""
        if ranks.is_writer():
            where = "" if self.fold is None else f"Fold {self.fold}, {self.stage} stage, "
            say(f"{where}epoch {engine.state.epoch} of {engine.state.max_epochs}: {text}")
        self.last_line = time.monotonic()

    def record(self, engine: Engine) -> None:
        """Keep, send and print the figures of the epoch that has ended."""
        epoch = engine.state.epoch
        validation = self.validator.state.metrics
        key_metric = self.validator.state.key_metric_name
        train_loss = sum(ranks.all_gather(engine.state.metrics["train_loss"])) / ranks.count()
        score = validation[key_metric]
        values = {
            "train_loss": train_loss,
            "val_loss": validation["val_loss"],
            key_metric: score,
            "learning_rate": self.learning_rate,
        }
        position = {"fold": self.fold, "stage": self.stage, "epoch": epoch, "step": engine.state.iteration}
        self.rows.append(position | values)
        prefix = "" if self.stage == "tile" else f"{self.stage}_"
        self.unsent[epoch] = {prefix + name: value for name, value in values.items()}
        is_last = epoch == engine.state.max_epochs or engine.should_terminate
        if is_last or time.monotonic() - self.last_line > SECONDS_BETWEEN_EPOCHS:
            if self.run:
                self.run.log_steps(self.unsent)
            self.unsent = {}
            metric_name = key_metric.removeprefix("val_").upper()
            self.show(engine, f"loss {train_loss:.3f}, validation {metric_name} {score:.3f}")

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "unsent": self.unsent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows = state["rows"]
        self.unsent = state.get("unsent", {})  # A checkpoint of release 0.2.0 has none.
