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

    With `auxiliary_head`, Inception v3 also gives its auxiliary logits while training; other backbones have none.
    `leaky` and `xavier` are the BRAF paper's settings for VGG16 and ResNet-18. Other arguments go to timm.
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
        self.name, self.num_classes = backbone, num_classes
        self.auxiliary_head = auxiliary_head and backbone.split(".")[0] == "inception_v3"
        self.options: dict[str, Any] = options | ({"aux_logits": True} if self.auxiliary_head else {})
        try:
            created: Any = timm.create_model(backbone, num_classes=num_classes, **self.options)
        except RuntimeError as error:
            nearest = difflib.get_close_matches(backbone, timm.list_models(), 1, 0)[0]
            raise UserError(f"backbone '{backbone}': {error}; give a timm name, such as {nearest}") from error
        self.backbone = created
        self.example_px = options.get("img_size", created.pretrained_cfg["input_size"][-1])
        self.num_features: int = created.head_hidden_size
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(created.pretrained_cfg[name]).view(3, 1, 1))
        for module in list(self.backbone.modules()):
            if xavier and isinstance(module, nn.Conv2d):
                nn.init.xavier_normal_(module.weight)
            for name, child in module.named_children():
                if leaky and isinstance(child, nn.ReLU):
                    setattr(module, name, nn.LeakyReLU(inplace=True))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, tiles: torch.Tensor, with_features: bool = False) -> Any:
        """With `with_features`, each row is the logits followed by the pooled features."""
        tiles = ((tiles - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        if self.auxiliary_head and self.training:
            return self.backbone(tiles)
        if self.auxiliary_head:
            maps = self.backbone.forward_postaux(self.backbone.forward_preaux(tiles))
        else:
            maps = self.backbone.forward_features(tiles)
        logits = self.backbone.forward_head(maps)
        return torch.cat([logits, self.backbone.forward_head(maps, pre_logits=True)], 1) if with_features else logits

    def is_head(self, key: str) -> bool:
        """Whether a key of the state dict belongs to a final layer, which transfer learning starts afresh."""
        heads = self.backbone.pretrained_cfg["classifier"]
        heads = [*([heads] if isinstance(heads, str) else heads), "AuxLogits.fc"]
        return key.startswith(tuple(f"backbone.{head}." for head in heads))


class WithFeatures(nn.Module):
    def __init__(self, network: TileClassifier) -> None:
        super().__init__()
        self.network, self.training = network, network.training

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        return self.network(tiles, with_features=True)
