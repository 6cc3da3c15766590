"""The components by which `bundles/mil` and the `foundation` overlays choose between an encoder and given features."""

from dataclasses import dataclass
from pathlib import Path

from monai_apps.base.errors import UserError
from monai_apps.cohort.manifest import read_manifest
from monai_apps.features.imported import ImportedFeatures
from monai_apps.networks import FrozenEncoder, NoEncoder, load_encoder
from monai_apps.tiling.grid import Tiling


@dataclass(frozen=True)
class ManifestContents:
    """Whether any row of a manifest has features, and whether any has outlines."""

    features: bool
    outlines: bool


def manifest_contents(manifest: str, dataset_dir: str = ".") -> ManifestContents:
    """Look at what a manifest holds. This opens none of its files."""
    entries = read_manifest(Path(dataset_dir) / manifest, labelled=False)
    return ManifestContents(
        features=any(entry.features for entry in entries),
        outlines=any(entry.annotation for entry in entries),
    )


def frozen_network(
    backbone: str | None, pretrained: bool | str, tiling: Tiling | None, given_features: ImportedFeatures | None
) -> FrozenEncoder | NoEncoder:
    """Load the encoder `backbone`. With the manifest's features, return the network that only passes them on."""
    if backbone and tiling:
        return load_encoder(backbone, tile_px=tiling.tile_px, pretrained=pretrained)
    if given_features and not tiling:
        return NoEncoder(given_features.width)
    cause = "a backbone needs a tiling, and the manifest's features take none"
    raise UserError(cause, "give both or neither")
