"""What MONAI's bundle tools need of a network: one module with all the weights, which TorchScript can take."""

import copy
import warnings
from typing import Any

import torch
from torch import nn


class Traced(nn.Module):
    """`ckpt_export` scripts a network, which Hugging Face's and some of timm's do not allow. A trace always works."""

    example_px: int

    def __prepare_scriptable__(self) -> nn.Module:
        example = torch.rand(2, 3, self.example_px, self.example_px, device=next(self.parameters()).device)
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            return nn.Sequential(torch.jit.trace(self, example, check_trace=False))


class Folds(nn.Module):
    """An ensemble of `count` networks like `member`. It gives the logarithms of their mean probabilities."""

    def __init__(self, member: nn.Module, count: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(copy.deepcopy(member) for _ in range(count))
        self.num_features = getattr(member, "num_features", 0)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.stack([member(inputs).softmax(1) for member in self.members]).mean(0).log()


def members_of(network: nn.Module) -> list[Any]:
    return list(network.members) if isinstance(network, Folds) else [network]


def joined_weights(folds: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Those of `Folds`, from each member's."""
    return {f"members.{place}.{key}": value for place, own in enumerate(folds) for key, value in own.items()}
