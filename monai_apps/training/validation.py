"""The metrics that validate a network after each epoch. Each also sets `val_loss`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from ignite.engine import Engine
from ignite.metrics import Metric

from monai_apps.base.errors import UserError
from monai_apps.networks.loss import OFF_TUMOR
from monai_apps.nuclei.matching import count_matches, f1_score
from monai_apps.nuclei.segmenter import split_nuclei
from monai_apps.runtime import ranks
from monai_apps.stats.auc import mean_auc, nearest_corner_threshold
from monai_apps.tasks.task import Task

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
UNLABELLED_PIXEL = -1


def require_finite(outputs: torch.Tensor) -> None:
    if not outputs.isfinite().all():
        raise UserError("the network's validation scores are not finite: training diverged", "lower --learning_rate")


class ValidationMetric(Metric):
    """A metric that leaves further figures, its `by_products`, among the engine's metrics."""

    def reset(self) -> None:
        self.by_products: dict[str, float] = {}

    def completed(self, engine: Engine, name: str) -> None:
        super().completed(engine, name)
        engine.state.metrics.update(self.by_products)


class ValidationAUC(ValidationMetric):
    """The AUC of tiles, or of slides' means, over all ranks. With more than two classes, it is the mean of their AUCs.

    It also sets `val_threshold`, at which TumorNet will divide its tiles.
    """

    def __init__(self, level: str = "tile") -> None:
        if level not in ("tile", "slide"):
            raise UserError(f"the validation level is {level!r}", "give tile or slide")
        self.level = level
        super().__init__()

    def reset(self) -> None:
        super().reset()
        self.batches: list[pd.DataFrame] = []

    def iteration_completed(self, engine: Engine) -> None:
        state: Any = engine.state
        self.update((state.output["pred"], state.output["label"], state.batch["slide_id"]))

    def update(self, output: tuple[torch.Tensor, torch.Tensor, list[str]]) -> None:
        """Keep a row of log probabilities for each tile. An item of the batch may be a whole grid of tiles."""
        logits, labels, slide_ids = output
        log_probabilities = logits.cpu().double().log_softmax(1).movedim(1, -1).flatten(0, -2)
        is_tile = labels.cpu().flatten() != OFF_TUMOR
        tiles_per_item = labels[0].numel()
        table = pd.DataFrame(log_probabilities.numpy(), index=np.repeat(slide_ids, tiles_per_item))
        table["label"] = labels.cpu().flatten().numpy()
        self.batches.append(table[is_tile.numpy()])

    def compute(self) -> float:
        tiles = pd.concat(ranks.all_gather(pd.concat(self.batches)))
        tile_labels = tiles.pop("label")
        log_probabilities = tiles.to_numpy()
        require_finite(torch.tensor(log_probabilities))
        of_true_class = log_probabilities[np.arange(len(tiles)), tile_labels]

        units = np.exp(tiles).assign(label=tile_labels)
        if self.level == "slide":
            units = units.groupby(level=0).mean()
        labels = units.pop("label").to_numpy()
        probabilities = units.to_numpy()
        self.by_products = {
            "val_loss": float(-of_true_class.mean()),
            "val_threshold": nearest_corner_threshold(labels == 1, probabilities[:, 1]),
        }
        return mean_auc(labels, probabilities)


class ValidationFigure(ValidationMetric):
    """A task's headline figure over slides, for a network whose outputs are its scores."""

    def __init__(self, task: Task, loss: Loss) -> None:
        self.task = task
        self.loss = loss
        super().__init__()

    def reset(self) -> None:
        super().reset()
        self.outputs: list[torch.Tensor] = []
        self.labels: list[torch.Tensor] = []

    def iteration_completed(self, engine: Engine) -> None:
        state: Any = engine.state
        self.update((state.output["pred"], state.output["label"]))

    def update(self, output: tuple[torch.Tensor, torch.Tensor]) -> None:
        self.outputs.append(output[0].cpu())
        self.labels.append(output[1].cpu())

    def compute(self) -> float:
        outputs = torch.cat(self.outputs)
        labels = torch.cat(self.labels)
        require_finite(outputs)
        self.by_products = {"val_loss": float(self.loss(outputs, labels))}
        return self.task.judge.validation_figure(labels.numpy(), outputs.numpy())


class ValidationF1(ValidationMetric):
    """The F1 score of whole nuclei, for a segmenter."""

    def reset(self) -> None:
        super().reset()
        self.counts = np.zeros(3)
        self.losses: list[float] = []

    def iteration_completed(self, engine: Engine) -> None:
        state: Any = engine.state
        self.update((state.output["pred"], state.output["label"], state.batch["nuclei"]))

    def update(self, output: tuple[torch.Tensor, ...]) -> None:
        logits, pixel_classes, true_nuclei = (part.cpu() for part in output)
        require_finite(logits)
        self.losses.append(float(F.cross_entropy(logits, pixel_classes, ignore_index=UNLABELLED_PIXEL)))
        for probabilities, truth in zip(logits.softmax(1).numpy(), true_nuclei.numpy(), strict=True):
            self.counts += list(count_matches(truth, split_nuclei(probabilities)).values())

    def compute(self) -> float:
        self.by_products = {"val_loss": float(np.mean(self.losses))}
        return float(f1_score(self.counts))
