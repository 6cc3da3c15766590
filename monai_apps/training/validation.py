"""The validation metric, and the choice of weights by it."""

from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from ignite.metrics import Metric

from monai_apps.base.errors import UserError
from monai_apps.networks.loss import OFF_TUMOR
from monai_apps.nuclei.matching import f1_of, match
from monai_apps.nuclei.objects import split_nuclei
from monai_apps.runtime import ranks
from monai_apps.stats.auc import mean_auc, nearest_corner_threshold

DIVERGED = "the network's validation scores are not finite: training diverged; lower --learning_rate"


class ValidationAUC(Metric):
    """The (mean) AUC of tiles or of slide means, over all ranks. Also sets `val_loss` and `val_threshold`."""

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
        logs, labels = output[0].cpu().double().log_softmax(1).movedim(1, -1).flatten(0, -2), output[1].cpu()
        table = pd.DataFrame(logs.numpy()).assign(label=labels.flatten().numpy())
        self.batches.append(table.set_index(np.repeat(output[2], labels[0].numel())).query(f"label != {OFF_TUMOR}"))

    def compute(self) -> float:
        tiles = pd.concat(ranks.from_all(pd.concat(self.batches)))
        labels, logs = tiles.pop("label"), tiles.to_numpy()
        if not np.isfinite(logs).all():
            raise UserError(DIVERGED)
        units = np.exp(tiles).assign(label=labels)
        units = units.groupby(level=0).mean() if self.level == "slide" else units
        truth, probabilities = units.pop("label").to_numpy(), units.to_numpy()
        self.by_products = {
            "val_loss": float(-logs[np.arange(len(logs)), labels].mean()),
            "val_threshold": nearest_corner_threshold(truth == 1, probabilities[:, 1]),
        }
        return mean_auc(truth, probabilities)

    def completed(self, engine: Engine, name: str) -> None:
        super().completed(engine, name)
        engine.state.metrics.update(self.by_products)


class ValidationF1(Metric):
    """That of whole nuclei. Also sets `val_loss`."""

    def reset(self) -> None:
        self.counts, self.losses = np.zeros(3), []  # type: ignore[var-annotated]

    def iteration_completed(self, engine: Engine) -> None:
        state: Any = engine.state
        self.update((state.output["pred"], state.output["label"], state.batch["nuclei"]))

    def update(self, output: tuple[torch.Tensor, ...]) -> None:
        logits, classes, nuclei = (part.cpu() for part in output)
        if not logits.isfinite().all():
            raise UserError(DIVERGED)
        self.losses.append(float(F.cross_entropy(logits, classes, ignore_index=-1)))
        for maps, truth in zip(logits.softmax(1).numpy(), nuclei.numpy(), strict=True):
            self.counts += [*match(truth, split_nuclei(maps)).values()]

    def compute(self) -> float:
        return float(f1_of(self.counts))

    def completed(self, engine: Engine, name: str) -> None:
        super().completed(engine, name)
        engine.state.metrics["val_loss"] = float(np.mean(self.losses))


class KeepBest:
    """Keeps the validator's weights of the best metric, ties going to the lower loss. `patience` ends it early."""

    def __init__(self, validator: Any, patience: int | None = None, last: bool = False) -> None:
        self.validator, self.last = validator, last
        self.patience = patience
        self.weights: dict[str, torch.Tensor] = {}
        self.metrics: dict[str, float] = {}

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self.compare)

    def compare(self, engine: Engine) -> None:
        latest = {key: float(value) for key, value in self.validator.state.metrics.items()}
        if self.last or not self.metrics or merit(latest) > merit(self.metrics):
            self.metrics = latest | {"epoch": engine.state.epoch, "chosen": not self.last}
            self.weights = {
                key: value.to("cpu", copy=True) for key, value in self.validator.network.state_dict().items()
            }
        elif self.patience and engine.state.epoch - self.metrics["epoch"] >= self.patience:
            engine.terminate()

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "metrics": self.metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights, self.metrics = state["weights"], state["metrics"]


def merit(metrics: dict[str, float]) -> tuple[float, float]:
    return round(metrics.get("val_auc", metrics.get("val_f1", 0)), 9), -metrics["val_loss"]
