"""From numbered nuclei to what a segmenter learns."""

from typing import Any

import torch
import torch.nn.functional as F
from monai.transforms import Transform

BACKGROUND, INSIDE, EDGE = range(3)


class ToInsideAndEdged(Transform):
    """`label`, as (1, height, width), becomes a class for each pixel; -1 stays. The numbers go to `nuclei`."""

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        numbers = torch.as_tensor(data["label"]).as_subclass(torch.Tensor).float()
        highest, lowest = (sign * F.max_pool2d(sign * numbers.clamp(min=0), 3, 1, 1) for sign in (1, -1))
        classes = torch.where(numbers > 0, torch.where(highest != lowest, EDGE, INSIDE), numbers.long())
        return data | {"label": classes[0], "nuclei": numbers[0].long()}
