"""From a slide's encoded tiles to each tile's probabilities, through the head if there is one."""

import copy
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import nn

from monai_apps.base.errors import SlideError
from monai_apps.networks.export import members_of
from monai_apps.networks.familiarity import Familiarities
from monai_apps.networks.pretrained import Weights
from monai_apps.results.tile_scores import INDEPENDENT, TileScores
from monai_apps.runtime.bag import Bag
from monai_apps.runtime.devices import usable
from monai_apps.stats.calibration import DECIMALS


def rounded(values: torch.Tensor) -> np.ndarray:
    """Before any comparison, so that the written numbers give the same calls."""
    return values.cpu().double().numpy().round(DECIMALS)


class TileScorer:
    def __init__(
        self, familiarity: Weights, device: torch.device | str, head: nn.Module | None = None, folds: Sequence[int] = ()
    ) -> None:
        self.familiarity = Familiarities.of(familiarity)
        self.heads = [] if head is None else members_of(head.to(usable(device)).eval())
        self.folds = list(folds)

    def only(self, place: int) -> "TileScorer":
        alone = copy.copy(self)
        alone.heads, alone.folds = self.heads[place : place + 1], [self.folds[place]]
        return alone

    @torch.no_grad()
    def __call__(self, bag: Bag, places: pd.DataFrame) -> TileScores:
        alone = bag.logits.softmax(-1)
        if places.empty:
            return TileScores(places, np.empty((0, 0)))

        def scores(probabilities: torch.Tensor, attention: torch.Tensor | None = None) -> TileScores:
            if not probabilities.isfinite().all():
                raise SlideError("the network gives no finite score; train it again")
            return TileScores(places, rounded(probabilities), None if attention is None else rounded(attention))

        variants = {INDEPENDENT: scores(alone.mean(1))} if self.heads and alone.numel() else {}
        probabilities, attentions = [] if self.heads else list(alone.unbind(1)), []
        for place, head in enumerate(self.heads):
            logits, attention = head.tile_outputs(
                torch.tensor(bag.cells), bag.features[:, place % bag.features.shape[1]]
            )
            probabilities.append(logits.softmax(-1).cpu())
            attentions += [] if attention is None else [attention.cpu()]
            if self.folds:
                name = f"fold{self.folds[place]}"
                variants[name] = scores(probabilities[-1], attention)
                variants |= {f"{name}_{INDEPENDENT}": scores(alone[:, place])} if alone.numel() else {}
        # So that the weighted mean of the probabilities is the mean of the folds' slide scores.
        weights = torch.stack(attentions) + 1e-12 if attentions else torch.ones(len(probabilities), len(places))
        mean = (weights[..., None] * torch.stack(probabilities)).sum(0) / weights.sum(0)[:, None]
        whole = scores(mean, weights.mean(0) if attentions else None)
        strangeness = rounded(self.familiarity.strangeness(bag.appearance, bag.features[:, 0]))
        return TileScores(places, whole.probabilities, whole.attention, strangeness, variants)
