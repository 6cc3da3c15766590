"""Which device scores. A GPU is taken only once a kernel has run on it."""

import os
import warnings
from functools import cache
from pathlib import Path

import torch

from monai_apps.base.errors import UserError
from monai_apps.base.parallel import DEVICE_SETTING
from monai_apps.base.progress import say

DRIVER_FILE = Path("/proc/driver/nvidia/version")
DEVICE_FILE = Path("/dev/nvidiactl")
NEEDS = "it needs NVIDIA's driver 580 or later, and a GPU from the Turing generation (T4, RTX 20) on"


def one_line(error: object) -> str:
    return " ".join(str(error).split())[:200]


@cache
def gpu_problem(index: int) -> str:
    """`is_available` is true for a GPU that this torch has no kernels for, and is false for an old driver."""
    with warnings.catch_warnings(record=True, action="always") as said:
        if not torch.cuda.is_available():
            built = "torch finds no GPU" if torch.version.cuda else "this torch is built without CUDA"
            return one_line(said[0].message) if said else built
        if index >= (count := torch.cuda.device_count()):
            return f"this machine has {count}, counted from 0"
        try:
            square = torch.ones(1, 1, 2, 2, device=torch.device("cuda", index))
            torch.conv2d(square, square).item()
        except RuntimeError as error:
            return one_line(error)
    return ""


def has_gpu() -> bool:
    """Whether there is one that is meant to be used, whether or not it can be."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and (
        DEVICE_FILE.exists() or torch.cuda.device_count() > 0
    )


def own_gpu() -> int:
    return int(os.environ.get("LOCAL_RANK", 0)) % max(1, torch.cuda.device_count())


def usable(name: torch.device | str) -> torch.device:
    """A device that was asked for is used or refused."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise UserError(f"the device is {name!r}; give cpu, cuda or cuda:N") from error
    if device.type != "cuda":
        return device
    device = torch.device("cuda", own_gpu() if device.index is None else device.index)
    if problem := gpu_problem(device.index):
        raise UserError(f"{device} cannot be used ({problem}); {NEEDS}. Or give --device cpu")
    return device


@cache
def say_once(message: str) -> None:
    say(message)


def default_device() -> torch.device:
    if asked := os.environ.get(DEVICE_SETTING):
        return usable(asked)
    if not has_gpu():
        return torch.device("cpu")
    if problem := gpu_problem(own_gpu()):
        say_once(f"The GPU cannot be used ({problem}), so this runs on the CPU, far more slowly; {NEEDS}")
        return torch.device("cpu")
    return torch.device("cuda", own_gpu())
