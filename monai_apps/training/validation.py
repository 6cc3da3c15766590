"""The validation metric, and the choice of weights by it."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from ignite.engine import Engine, Events
from ignite.metrics import Metric
from torch import nn

from monai_apps.errors import UserError
from monai_apps.inference import ranks
from monai_apps.networks.loss import OFF_TUMOR
from monai_apps.stats.auc import auc, nearest_corner_threshold
from monai_apps.training.checkpoint import save_tensors


class ValidationAUC(Metric):
    """The AUC of tiles or of slide means, over all ranks. Also sets `val_loss` and `val_threshold`."""

    def __init__(self, level: str = "tile") -> None:
        if level not in ("tile", "slide"):
            raise UserError(f"the validation level is {level!r}; give tile or slide")
        self.level = level
        super().__init__()

    def reset(self) -> None:
        self.batches: list[pd.DataFrame] = []
        self.by_products: dict[str, float] = {}

    def iteration_completed(self, engine: Engine) -> None:
        state: Any = engine.state
        self.update((state.output["pred"], state.output["label"], state.batch["slide_id"]))

    def update(self, output: tuple[torch.Tensor, torch.Tensor, list[str]]) -> None:
        logits, labels = output[0].cpu().double(), output[1].cpu()
        table = pd.DataFrame(
            {
                "slide": np.repeat(output[2], labels[0].numel()),
                "label": labels.flatten().numpy(),
                "logit": (logits[:, 1] - logits[:, 0]).flatten().numpy(),
            }
        )
        self.batches.append(table[table.label != OFF_TUMOR])

    def compute(self) -> float:
        tiles = pd.concat(ranks.from_all(pd.concat(self.batches)))
        if not np.isfinite(tiles.logit).all():
            raise UserError("the network's validation scores are not finite: training diverged; lower --learning_rate")
        loss = np.logaddexp(0, tiles.logit * (1 - 2 * tiles.label)).mean()
        tiles["probability"] = torch.tensor(tiles.logit.to_numpy()).sigmoid().numpy()
        units = tiles.groupby("slide").mean() if self.level == "slide" else tiles
        labels, probabilities = units.label.to_numpy(), units.probability.to_numpy()
        self.by_products = {"val_loss": float(loss), "val_threshold": nearest_corner_threshold(labels, probabilities)}
        return auc(labels, probabilities)

    def completed(self, engine: Engine, name: str) -> None:
        super().completed(engine, name)
        engine.state.metrics.update(self.by_products)


class KeepBest:
    """Keeps the weights with the best validation AUC, ties going to the lower loss.

    Ends the run after `patience` epochs with no gain. At the end `network` holds those weights, and so does `path`.
    """

    def __init__(self, network: nn.Module, validator: Engine, path: Path, patience: int | None = None) -> None:
        self.network = network
        self.validator = validator
        self.path = path
        self.patience = patience
        self.weights: dict[str, torch.Tensor] = {}
        self.metrics: dict[str, float] = {}

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self.compare)
        engine.add_event_handler(Events.COMPLETED, self.restore)

    def compare(self, engine: Engine) -> None:
        latest = {key: float(value) for key, value in self.validator.state.metrics.items()}
        if not self.metrics or merit(latest) > merit(self.metrics):
            self.metrics = latest | {"epoch": engine.state.epoch}
            self.weights = {key: value.to("cpu", copy=True) for key, value in self.network.state_dict().items()}
        elif self.patience and engine.state.epoch - self.metrics["epoch"] >= self.patience:
            engine.terminate()

    def restore(self) -> None:
        self.network.load_state_dict(self.weights)
        save_tensors(self.weights, self.path)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "metrics": self.metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights, self.metrics = state["weights"], state["metrics"]


def merit(metrics: dict[str, float]) -> tuple[float, float]:
    return round(metrics["val_auc"], 9), -metrics["val_loss"]
