"""Any timm backbone as a tile classifier."""

import difflib
from typing import Any

import timm
import torch
from torch import nn

from monai_apps.base.errors import UserError
from monai_apps.networks.export import Traced


class TileClassifier(Traced):
    """Takes RGB from 0 to 1 and gives logits. It normalises its own input, so that this travels with the weights.

    Args:
        backbone: A timm name.
        auxiliary_head: Inception v3 also gives its auxiliary logits while training. Other backbones have none.
        leaky: Use leaky ReLUs. This and `xavier` are the BRAF paper's settings for VGG16 and ResNet-18.
        xavier: Draw the convolutions' first weights by Xavier's rule.
        options: These go to `timm.create_model`.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(
        self,
        backbone: str,
        num_classes: int = 2,
        auxiliary_head: bool = False,
        leaky: bool = False,
        xavier: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.name = backbone
        self.num_classes = num_classes
        architecture = backbone.split(".")[0]
        self.auxiliary_head = auxiliary_head and architecture == "inception_v3"
        self.options = dict(options)
        if self.auxiliary_head:
            self.options["aux_logits"] = True

        self.backbone = create_backbone(backbone, num_classes, self.options)
        published = self.backbone.pretrained_cfg
        self.example_px = options.get("img_size", published["input_size"][-1])
        self.num_features: int = self.backbone.head_hidden_size
        self.register_buffer("mean", torch.tensor(published["mean"]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(published["std"]).view(3, 1, 1))
        if xavier:
            draw_xavier_weights(self.backbone)
        if leaky:
            make_relus_leaky(self.backbone)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, tiles: torch.Tensor, with_features: bool = False) -> Any:
        """Return the logits. With `with_features`, each row is the logits followed by the pooled features."""
        tiles = ((tiles - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        if self.auxiliary_head and self.training:
            return self.backbone(tiles)
        if self.auxiliary_head:
            feature_maps = self.backbone.forward_postaux(self.backbone.forward_preaux(tiles))
        else:
            feature_maps = self.backbone.forward_features(tiles)
        logits = self.backbone.forward_head(feature_maps)
        if not with_features:
            return logits
        features = self.backbone.forward_head(feature_maps, pre_logits=True)
        return torch.cat([logits, features], dim=1)

    def is_final_layer(self, key: str) -> bool:
        """Return whether a key of the state dict belongs to a final layer, which transfer learning starts afresh."""
        layers = self.backbone.pretrained_cfg["classifier"]
        if isinstance(layers, str):
            layers = [layers]
        return any(key.startswith(f"backbone.{layer}.") for layer in [*layers, "AuxLogits.fc"])


class WithFeatures(nn.Module):
    """A classifier that always gives its features after its logits, for callers that pass nothing but the tiles."""

    def __init__(self, network: TileClassifier) -> None:
        super().__init__()
        self.network = network
        self.training = network.training

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        return self.network(tiles, with_features=True)


def create_backbone(name: str, num_classes: int, options: dict[str, Any]) -> Any:
    """Return an untrained timm model. The refusal of an unknown name suggests the nearest known one."""
    try:
        return timm.create_model(name, num_classes=num_classes, **options)
    except RuntimeError as error:
        nearest = difflib.get_close_matches(name, timm.list_models(), n=1, cutoff=0)[0]
        raise UserError(f"backbone '{name}': {error}", f"give a timm name, such as {nearest}") from error


def draw_xavier_weights(network: nn.Module) -> None:
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.xavier_normal_(module.weight)


def make_relus_leaky(network: nn.Module) -> None:
    for module in list(network.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.ReLU):
                setattr(module, name, nn.LeakyReLU(inplace=True))
