"""The tile classifier, the U-Net over the tile grid, and their loss."""

from monai_apps.networks.classifier import TileClassifier
from monai_apps.networks.loss import TileLoss
from monai_apps.networks.pretrained import load_pretrained
from monai_apps.networks.region import RegionUNet

__all__ = ["RegionUNet", "TileClassifier", "TileLoss", "load_pretrained"]
