"""From numbered nuclei to the classes that a segmenter learns."""

from typing import Any

import torch
import torch.nn.functional as F
from monai.transforms import Transform

BACKGROUND = 0
INSIDE = 1
EDGE = 2


class ToInsideAndEdged(Transform):
    """Turn `label`, a map (1, height, width) of numbered nuclei, into a class for each pixel.

    Background (0) and pixels that are to be ignored (-1) keep their values. The numbers move to the key `nuclei`.
    """

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        numbers = torch.as_tensor(data["label"]).as_subclass(torch.Tensor).float()
        # A pixel is on an edge if the 3 x 3 pixels around it do not all have one number.
        nuclei = numbers.clamp(min=0)
        highest = F.max_pool2d(nuclei, kernel_size=3, stride=1, padding=1)
        lowest = -F.max_pool2d(-nuclei, kernel_size=3, stride=1, padding=1)
        edge_or_inside = torch.where(highest != lowest, EDGE, INSIDE)
        classes = torch.where(numbers > 0, edge_or_inside, numbers.long())
        return data | {"label": classes[0], "nuclei": numbers[0].long()}
