"""Cross-entropy over tiles, whether they come as a batch or as a grid."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn

OFF_TUMOR = -1
"""The label of a grid's cell that holds no tumour tile."""


class TileLoss(nn.Module):
    """The mean cross-entropy of the tiles whose label is not `OFF_TUMOR`.

    `balance` is the labels of all N training tiles. Of K classes, one with n of those tiles then weighs N / (K n).
    torch's own weighted mean divides by the batch's weights, which cancels them where a batch is one slide.
    """

    def __init__(
        self, balance: Sequence[int] | None = None, label_smoothing: float = 0, auxiliary_weight: float = 0.4
    ) -> None:
        super().__init__()
        counts = torch.ones(1) if balance is None else torch.as_tensor(balance).bincount()
        self.weights = counts.sum() / (len(counts) * counts)
        self.label_smoothing = label_smoothing
        self.auxiliary_weight = auxiliary_weight

    def forward(self, logits: torch.Tensor | tuple[torch.Tensor, torch.Tensor], labels: torch.Tensor) -> torch.Tensor:
        if isinstance(logits, tuple):  # In training, Inception v3 also gives the logits of its auxiliary classifier.
            main, auxiliary = logits
            return self(main, labels) + self.auxiliary_weight * self(auxiliary, labels)
        losses = F.cross_entropy(
            logits.float(), labels, reduction="none", ignore_index=OFF_TUMOR, label_smoothing=self.label_smoothing
        )
        self.weights = self.weights.to(labels.device)
        class_weights = self.weights.expand(logits.shape[1])
        return (losses * class_weights[labels]).sum() / (labels != OFF_TUMOR).sum()
