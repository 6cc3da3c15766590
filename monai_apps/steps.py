"""The components that a trained bundle's configs may name, besides those of `networks` and `transforms`.

Stored bundles name them by this module, so each must stay here under its name, wherever its code moves.
"""

from monai_apps.bundle.loading import open_bundle
from monai_apps.features.imported import ImportedFeatures
from monai_apps.nuclei.network_segmenter import NucleusFinder, PaddedInferer
from monai_apps.pipeline.decision import Decision, MeanOfTiles
from monai_apps.pipeline.predictor import SlidePredictor
from monai_apps.pipeline.region import TumorRegion
from monai_apps.pipeline.scorer import TileScorer
from monai_apps.pipeline.tumor_finder import TumorFinder
from monai_apps.pipeline.workflow import Metrics, NucleiEvaluator, SlideDataset, SlideEvaluator, start
from monai_apps.reports.slide.writers import WriteDicom, WriteGeoJSON, WriteHeatMaps, WriteTileTable
from monai_apps.runtime.devices import default_device
from monai_apps.runtime.encoder import TileEncoder
from monai_apps.tiling.grid import Tiling
from monai_apps.tiling.normalization import NormalizeStain

__all__ = [
    "Decision",
    "ImportedFeatures",
    "MeanOfTiles",
    "Metrics",
    "NormalizeStain",
    "NucleiEvaluator",
    "NucleusFinder",
    "PaddedInferer",
    "SlideDataset",
    "SlideEvaluator",
    "SlidePredictor",
    "TileEncoder",
    "TileScorer",
    "Tiling",
    "TumorFinder",
    "TumorRegion",
    "WriteDicom",
    "WriteGeoJSON",
    "WriteHeatMaps",
    "WriteTileTable",
    "default_device",
    "open_bundle",
    "start",
]
