"""Tiles reach the device as bytes, and become a network's input there. Shapes are (..., 3, height, width)."""

from collections.abc import Callable
from typing import Any

import torch
from monai.engines import PrepareBatch
from monai.transforms import Transform


class ToUnitRange(Transform):
    """Turn uint8 into float32 from 0 to 1. The network normalises further, as its weights require."""

    def __call__(self, data: torch.Tensor) -> torch.Tensor:
        return data / 255


class CenterCrop(Transform):
    """Keep the middle `share` of each side."""

    def __init__(self, share: float) -> None:
        self.share = share

    def __call__(self, data: torch.Tensor) -> torch.Tensor:
        side = round(data.shape[-1] * self.share)
        start = (data.shape[-1] - side) // 2
        return data[..., start : start + side, start : start + side]


def to_device(images: torch.Tensor, device: torch.device | str | None) -> torch.Tensor:
    """Move a batch to the device. From pinned memory, the copy to a GPU runs while the thread goes on."""
    if torch.device(device or "cpu").type == "cuda":
        return images.pin_memory().to(device, non_blocking=True)
    return images.to(device)


class PrepareOnDevice(PrepareBatch):
    """A `prepare_batch` that applies `transform` to the whole batch after it has moved."""

    def __init__(self, transform: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.transform = transform

    def __call__(
        self,
        batchdata: dict[str, torch.Tensor],
        device: str | torch.device | None = None,
        non_blocking: bool = False,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        images = self.transform(to_device(batchdata["image"], device))
        labels = batchdata["label"].to(device)
        return images, labels
