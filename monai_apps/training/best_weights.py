"""The handler that chooses an epoch by its validation metric."""

from typing import Any

import torch
from ignite.engine import Engine, Events


class KeepBest:
    """Keeps the validator's weights from the epoch with the best key metric. A tie goes to the lower loss.

    Training ends after `patience` epochs with no gain. With `last`, the last epoch is kept whatever its metric.
    """

    def __init__(self, validator: Any, patience: int | None = None, last: bool = False) -> None:
        self.validator = validator
        self.patience = patience
        self.last = last
        self.weights: dict[str, torch.Tensor] = {}
        self.metrics: dict[str, float] = {}

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self.compare)

    def compare(self, engine: Engine) -> None:
        latest = {name: float(value) for name, value in self.validator.state.metrics.items()}
        if self.last or not self.metrics or self.merit(latest) > self.merit(self.metrics):
            self.metrics = latest | {"epoch": engine.state.epoch, "chosen": not self.last}
            weights = self.validator.network.state_dict()
            self.weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        elif self.patience and engine.state.epoch - self.metrics["epoch"] >= self.patience:
            engine.terminate()

    def merit(self, metrics: dict[str, float]) -> tuple[float, float]:
        """Return what epochs are compared by. The metric is rounded, so that its last bits break no tie."""
        key_metric = metrics[self.validator.state.key_metric_name]
        return round(key_metric, 9), -metrics["val_loss"]

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "metrics": self.metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights = state["weights"]
        self.metrics = state["metrics"]
