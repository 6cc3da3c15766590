"""A trained bundle, loaded: encoded tiles in, probabilities out."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.bundle import ConfigParser
from monai.inferers import Inferer
from torch import nn

from monai_apps.digests import digest
from monai_apps.errors import SlideError, UserError
from monai_apps.inference.encoder import Encoded, TileEncoder
from monai_apps.inference.feature_cache import FeatureCache
from monai_apps.inference.stored import (
    INFERENCE_CONFIG,
    TUMORNET_FOLDER,
    Trained,
    caution_of,
    read_trained,
    weights_name,
)
from monai_apps.networks.familiarity import Familiarity
from monai_apps.networks.folding import fold_batch_norm
from monai_apps.networks.foundation import FrozenEncoder
from monai_apps.networks.heads import SlideHead
from monai_apps.networks.pretrained import read_weights
from monai_apps.stats.calibration import DECIMALS
from monai_apps.stats.scores import VARIANT_PREFIX


@dataclass(frozen=True)
class Member:
    """The one network of a bundle, or one fold of an ensemble."""

    fold: int | None
    network: int
    """Its place among the encoder's networks. Folds share a frozen encoder."""
    head: SlideHead | None


class SlideModel:
    """`network` and `head` are patterns, which get their weights from `bundle_root`.

    `plain` is float32 with no fast path. Training passes `trained` before it has written it.
    """

    def __init__(
        self,
        bundle_root: str | Path,
        network: nn.Module,
        preprocessing: Callable[[torch.Tensor], torch.Tensor],
        inferer: Inferer,
        device: torch.device | str,
        head: SlideHead | None = None,
        plain: bool = False,
        trained: Trained | None = None,
    ) -> None:
        self.root = Path(bundle_root)
        self.trained = trained or read_trained(self.root)
        self.trained.verify(self.root)
        self.name = self.trained.model
        self.caution = "" if trained else caution_of(self.root, self.trained)
        self.device = torch.device(device)
        self.plain = plain
        folds: list[int | None] = [*self.trained.folds] or [None]
        frozen = isinstance(network, FrozenEncoder)
        networks = [self.loaded(network, "model", None)] if frozen else self.copies(network, "model", folds)
        if not plain:
            shape, generator = (1, 3, self.trained.tile_px, self.trained.tile_px), torch.Generator().manual_seed(0)
            example = preprocessing(torch.randint(256, shape, dtype=torch.uint8, generator=generator).to(self.device))
            networks = [fold_batch_norm(one, example) for one in networks]
        self.encoder = TileEncoder(
            networks,
            preprocessing,
            self.trained.tiling,
            device,
            self.trained.stain_normalization,
            inferer,
            plain,
        )
        heads = [None] * len(folds) if head is None else self.copies(head, "head", folds)
        self.members = [Member(fold, 0 if frozen else place, heads[place]) for place, fold in enumerate(folds)]
        self.features: FeatureCache | None = None  # Training lends its own.
        self.familiarity = Familiarity(**read_weights(self.root / weights_name("familiarity", None)))
        self.tumornet = (
            load_model(self.root / TUMORNET_FOLDER, device, plain=plain) if self.trained.has_tumornet else None
        )

    def copies(self, pattern: nn.Module, name: str, folds: list[int | None]) -> list[Any]:
        return [self.loaded(copy.deepcopy(pattern), name, fold) for fold in folds]

    def loaded(self, network: nn.Module, name: str, fold: int | None) -> nn.Module:
        path = self.root / weights_name(name, fold)
        try:
            network.load_state_dict(read_weights(path))
        except RuntimeError as error:
            raise UserError(f"{path}: not weights of this network; run the bundle's config unchanged") from error
        return network.to(self.device).eval()

    @cached_property
    def stored_identity(self) -> str:
        return digest(self.trained.identity, (self.root / INFERENCE_CONFIG).read_text(encoding="utf-8"), self.plain)

    @property
    def identity(self) -> str:
        return digest(self.stored_identity, [member.fold for member in self.members])

    @property
    def note(self) -> str:
        return self.trained.note or (self.tumornet.trained.note if self.tumornet else "")

    def only(self, fold: int | None) -> "SlideModel":
        """One fold of an ensemble; with None, the whole model."""
        if fold is None:
            return self
        alone = copy.copy(self)
        (member,) = (member for member in self.members if member.fold == fold)
        alone.members = [replace(member, network=0)]
        alone.encoder = self.encoder.with_networks([self.encoder.networks[member.network]])
        return alone

    @property
    def needs_whole_slide(self) -> bool:
        return self.members[0].head is not None

    @torch.no_grad()
    def columns(self, encoded: Encoded) -> dict[str, np.ndarray]:
        """For the tile table: col, row, `probability`, and whichever others this model has."""
        columns = self.with_heads(encoded) if self.needs_whole_slide else {"probability": alone(encoded).mean(1)}
        columns["strangeness"] = self.familiarity.strangeness(encoded.looks)
        if not columns["probability"].isfinite().all():
            raise SlideError(f"the {self.name} network gives no finite score; train it again")
        # Rounded before any comparison, so that the written numbers give the same calls.
        rounded = {name: values.double().numpy().round(DECIMALS) for name, values in columns.items()}
        return {"col": encoded.cells[:, 0], "row": encoded.cells[:, 1], **rounded}

    def with_heads(self, encoded: Encoded) -> dict[str, torch.Tensor]:
        cells, variants = torch.tensor(encoded.cells.copy()), {}
        probabilities, attentions = [], []
        for member in self.members:
            assert member.head is not None
            logits, attention = member.head.tile_outputs(cells, encoded.features[:, member.network])
            probabilities.append(logits.softmax(-1)[:, 1].cpu())
            attentions += [] if attention is None else [attention.cpu()]
            if member.fold is not None:
                variants[f"{VARIANT_PREFIX}fold{member.fold}"] = probabilities[-1]
                variants |= {f"attention_fold{member.fold}": weights for weights in attentions[-1:]}
                if encoded.logits.shape[-1]:
                    variants[f"{VARIANT_PREFIX}fold{member.fold}_independent"] = alone(encoded)[:, member.network]
        if encoded.logits.shape[-1]:
            variants = {f"{VARIANT_PREFIX}independent": alone(encoded).mean(1), **variants}
        if not attentions:
            return {"probability": torch.stack(probabilities).mean(0), **variants}
        # So that the weighted mean of these two columns is the mean of the folds' slide scores.
        weights = torch.stack(attentions) + 1e-12
        probability = (weights * torch.stack(probabilities)).sum(0) / weights.sum(0)
        return {"probability": probability, "attention": weights.mean(0), **variants}


def alone(encoded: Encoded) -> torch.Tensor:
    """Each network's probability for each tile, with no regard to its neighbours."""
    return encoded.logits.softmax(-1)[..., 1]


def sharing_tumornet(models: Sequence[SlideModel]) -> list[SlideModel]:
    """A biomarker that holds no TumorNet of its own uses the one among `models`."""
    by_name = {model.name: copy.copy(model) for model in models}
    if len(by_name) < len(models):
        raise UserError("two models of one kind would write the same files; run them into separate folders")
    for model in by_name.values():
        if model.name != "tumornet" and model.tumornet is None:
            model.tumornet = by_name.get("tumornet")
    return list(by_name.values())


def load_model(root: Path, device: torch.device | str | None = None, **options: Any) -> SlideModel:
    """Build `slide_model` from the trained bundle's own inference.yaml. `options` go to `SlideModel`."""
    if "trained" not in options:
        read_trained(root)
    if not (root / INFERENCE_CONFIG).is_file():
        raise UserError(f"{root / INFERENCE_CONFIG}: missing; copy the trained bundle again")
    parser = ConfigParser(ConfigParser.load_config_file(root / INFERENCE_CONFIG))
    parser.update({f"slide_model#{key}": value for key, value in options.items()})
    parser.update({"bundle_root": root} | ({"device": device} if device else {}))
    try:
        return parser.get_parsed_content("slide_model")
    except RuntimeError as error:
        raise (error.__cause__ if isinstance(error.__cause__, UserError) else error) from None
