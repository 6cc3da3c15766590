"""One stage of a fold: a trainer, run with its best weights kept, and saved after each epoch so that it can go on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.data import list_data_collate
from monai.inferers import SimpleInferer
from torch import nn

from monai_apps.base.errors import UserError
from monai_apps.base.progress import say
from monai_apps.bundle.config import Config
from monai_apps.bundle.loading import Parts
from monai_apps.networks.pretrained import save_tensors
from monai_apps.runtime import ranks
from monai_apps.tracking.runs import Run
from monai_apps.training.handlers import Curves
from monai_apps.training.tiles import CohortTiles
from monai_apps.training.validation import KeepBest


@dataclass
class Stage:
    """`weights` is `model` or `head`: what the evaluator's network is in the trained bundle."""

    network: nn.Module
    weights: str
    trainer: Any
    evaluator: Any
    name: str = "tile"
    patience: int | None = None
    keep_last: bool = False
    """The last epoch's weights, and not the best one's, so that validation scores owe nothing to a choice."""
    saved: Mapping[str, Any] = field(default_factory=dict)
    """What else must be saved for a run to resume exactly."""

    def run(self, checkpoint: Path, kept: Path, run: Run | None, fold: int | None) -> tuple[list[dict], dict]:
        """Returns each epoch's curves, and the best epoch's metrics."""
        trainer, network = self.trainer, self.evaluator.network
        best, curves = (
            KeepBest(self.evaluator, self.patience, self.keep_last),
            Curves(self.evaluator, run, self.name, fold),
        )
        parts = {"network": self.network, "validated": network, "optimizer": trainer.optimizer, **self.saved}
        parts |= {"best": best, "curves": curves} | ({"scaler": trainer.scaler} if trainer.scaler else {})

        def save() -> None:
            position = (trainer.state.epoch, trainer.state.iteration, bool(trainer.should_terminate))
            if ranks.is_writer():
                save_tensors({name: part.state_dict() for name, part in parts.items()} | {"at": position}, checkpoint)

        def resume() -> None:
            saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
            for name in parts.keys() & saved.keys():
                parts[name].load_state_dict(saved[name])
            trainer.state.epoch, trainer.state.iteration, stopped = saved["at"]
            say(f"Resuming after epoch {trainer.state.epoch}")
            if stopped:
                trainer.terminate()

        best.attach(trainer)
        curves.attach(trainer)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, save)
        if checkpoint.is_file():
            trainer.add_event_handler(Events.STARTED, resume)
        trainer.run()
        for own in (network, self.network):  # The next stage builds on these.
            own.load_state_dict(best.weights)
        if ranks.is_writer():
            save_tensors(best.weights, kept)
        return curves.rows, best.metrics

    @torch.no_grad()
    def require_same_path(self, config: Config, tiles: CohortTiles) -> None:
        """Refuse if the trained bundle's `config` would not give a tile what validation gives it."""
        evaluator, network = self.evaluator, self.evaluator.network.eval()
        if self.weights == "head":
            same = type(evaluator.inferer) is SimpleInferer
        else:
            ours = {"network": network, "device": evaluator.state.device, "plain": True, "head_def": None}
            encoder, dataset = Parts(config | ours)["encoder"], evaluator.data_loader.dataset
            rows = (0, len(dataset) - 1)
            theirs = evaluator.prepare_batch(list_data_collate([dataset[row] for row in rows]), encoder.device)[0]
            pixels = torch.stack([tiles.load(dataset.data[row])["image"] for row in rows])
            inputs = encoder.prepare(pixels.to(encoder.device))
            pairs = [(inputs, theirs), (encoder.outputs(network, theirs)[0], evaluator.inferer(theirs, network))]
            if (outputs := pairs[1][1].shape[1]) != len(tiles.cohort.task.classes):
                raise UserError(f"network_def has {outputs} outputs; give it one for each class, which @outputs counts")
            same = all(one.shape == other.shape and torch.allclose(one, other, 1e-3, 1e-4) for one, other in pairs)
        if not same:
            raise UserError(
                "validation has a step that the trained bundle cannot repeat; change tiles through preprocessing or "
                "train#dataset#transform, and only a tile network's inferer, through validate#inferer"
            )
