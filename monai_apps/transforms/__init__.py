"""The MONAI transforms and datasets that all bundles share."""

from monai_apps.transforms.augment import RandColorJitter, RandCrop, RandFlip, RandQuarterTurn, RandResizedCrop
from monai_apps.transforms.batches import CenterCrop, PrepareOnDevice, ToUnitRange
from monai_apps.transforms.cache import TileCache
from monai_apps.transforms.nuclei import ToInsideAndEdged
from monai_apps.transforms.stain import RandStain
from monai_apps.transforms.wsi import ListTilesd, LoadTiled, WSITileDataset, without_random

__all__ = [
    "CenterCrop",
    "ListTilesd",
    "LoadTiled",
    "PrepareOnDevice",
    "RandColorJitter",
    "RandCrop",
    "RandFlip",
    "RandQuarterTurn",
    "RandResizedCrop",
    "RandStain",
    "TileCache",
    "ToInsideAndEdged",
    "ToUnitRange",
    "WSITileDataset",
    "without_random",
]
