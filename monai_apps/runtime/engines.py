"""The engines that can run a tile network, and how far one may differ from float32 on the CPU."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import softmax

from monai_apps.runtime.devices import CPU
from monai_apps.runtime.openvino_engine import MIN_TILE_PX, has_bfloat16

TOLERANCE = 0.005
"""How far an engine may move a slide's probability."""
FEATURE_TOLERANCE = 0.05
"""How far an engine may move features that have no head yet, as a share of their length."""


@dataclass(frozen=True)
class Engine:
    """One way to run a network: on a device, in a precision, and under OpenVINO or torch."""

    device: torch.device
    precision: torch.dtype = torch.float32
    openvino: bool = False

    def __str__(self) -> str:
        precision = str(self.precision).removeprefix("torch.")
        library = "OpenVINO" if self.openvino else "torch"
        return f"{precision} under {library} on {self.device}"


REFERENCE = Engine(CPU)
"""The engine that all others are checked against, and the last resort."""


def engines_to_try(device: torch.device, tile_px: int, allow_openvino: bool) -> list[Engine]:
    """Return the engines for a device, the fastest first. The last is always `REFERENCE`."""
    engines = []
    if device.type == "cuda":
        engines.append(Engine(device, torch.float16))
    if device != CPU:
        engines.append(Engine(device, torch.float32))
    elif allow_openvino and tile_px >= MIN_TILE_PX:
        if has_bfloat16():
            engines.append(Engine(CPU, torch.bfloat16, openvino=True))
        engines.append(Engine(CPU, torch.float32, openvino=True))
    return [*engines, REFERENCE]


def probability_shift(reference: np.ndarray, trial: np.ndarray) -> float:
    """Return how far a slide of these tiles would move, from `reference` to `trial`, if it were a close case.

    Both hold logits, shaped (tiles, classes). They are centred first: a model may be certain of drawn tiles, and then
    no error would show in their probabilities.
    """
    centre = np.median(reference, axis=0)
    tile_shifts = softmax(trial - centre, axis=-1) - softmax(reference - centre, axis=-1)
    return float(np.abs(tile_shifts.mean(axis=0)).max())
