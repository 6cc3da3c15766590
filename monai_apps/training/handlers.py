"""Handlers that average weights, keep ranks alike, and record the curves."""

import time
from typing import Any

import torch.distributed as dist
from ignite.engine import Engine, Events
from timm.utils import ModelEmaV3
from torch import nn

from monai_apps.base.progress import SECONDS_BETWEEN_LINES, say
from monai_apps.runtime import ranks
from monai_apps.tracking.runs import Run

SECONDS_BETWEEN_EPOCHS = 5


class WeightAverage(ModelEmaV3):
    """timm's moving average of weights and batch-norm statistics, in `module`. A `decay` of 0 is none."""

    def __init__(self, network: nn.Module, decay: float) -> None:
        super().__init__(network, decay)
        self.step = lambda engine: self.update(network, engine.state.iteration)

    def get_decay(self, step: int | None = None) -> float:
        """TensorFlow's warm-up, so that a short run does not end with its initial weights."""
        return min(self.decay, (1 + (step or 0)) / (10 + (step or 0)))

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED if self.decay else Events.EPOCH_COMPLETED, self.step)


class ShareBatchNorm:
    """Before validating, give every rank the first one's batch-norm statistics: those are the ones saved."""

    def attach(self, engine: Any) -> None:
        if ranks.count() > 1:
            engine.add_event_handler(Events.STARTED, lambda: [dist.broadcast(b, 0) for b in engine.network.buffers()])


class Curves:
    """Each epoch's loss and validation metrics: printed, sent to MLflow, and kept for `eval/`."""

    def __init__(self, validator: Engine, run: Run | None, stage: str = "tile", fold: int | None = None) -> None:
        self.validator = validator
        self.run = run
        self.stage = stage
        self.fold = fold
        self.rows: list[dict[str, Any]] = []
        self.last_line = time.monotonic()

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self.note_learning_rate)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.show_step)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self.record)

    def note_learning_rate(self, engine: Any) -> None:
        self.learning_rate = float(engine.optimizer.param_groups[0]["lr"])

    def show(self, engine: Engine, text: str) -> None:
        if ranks.is_writer():
            where = "" if self.fold is None else f"Fold {self.fold}, {self.stage} stage, "
            say(f"{where}epoch {engine.state.epoch} of {engine.state.max_epochs}: {text}")
        self.last_line = time.monotonic()

    def show_step(self, engine: Any) -> None:
        if time.monotonic() - self.last_line > SECONDS_BETWEEN_LINES:
            self.show(engine, f"step {len(engine.losses)} of {engine.state.epoch_length}")

    def record(self, engine: Engine) -> None:
        key = "val_f1" if "val_f1" in self.validator.state.metrics else "val_auc"
        values = {
            "train_loss": sum(ranks.from_all(engine.state.metrics["train_loss"])) / ranks.count(),
            "val_loss": self.validator.state.metrics["val_loss"],
            key: self.validator.state.metrics[key],
            "learning_rate": self.learning_rate,
        }
        epoch = engine.state.epoch
        self.rows.append({"fold": self.fold, "stage": self.stage, "epoch": epoch, "step": engine.state.iteration})
        self.rows[-1] |= values
        if self.run:
            prefix = "" if self.stage == "tile" else f"{self.stage}_"
            self.run.log(metrics={prefix + key: value for key, value in values.items()}, step=epoch)
        is_last = epoch == engine.state.max_epochs or engine.should_terminate
        if is_last or time.monotonic() - self.last_line > SECONDS_BETWEEN_EPOCHS:
            self.show(engine, f"loss {values['train_loss']:.3f}, validation {key[4:].upper()} {values[key]:.3f}")

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows = state["rows"]
