"""The components that a trained bundle's configs name, with those of `networks` and `transforms`. They stay."""

from monai_apps.inference.bundle import open_bundle
from monai_apps.inference.decision import Decision, MeanOfTiles
from monai_apps.inference.devices import default_device
from monai_apps.inference.encoder import TileEncoder
from monai_apps.inference.imported import ImportedFeatures
from monai_apps.inference.model import SlidePredictor, TumorFinder
from monai_apps.inference.region import TumorRegion
from monai_apps.inference.scorer import TileScorer
from monai_apps.inference.segmenter import NucleusFinder, PaddedInferer
from monai_apps.inference.workflow import Metrics, NucleiEvaluator, SlideDataset, SlideEvaluator, start
from monai_apps.reports.writers import WriteDicom, WriteGeoJSON, WriteHeatMaps, WriteTileTable
from monai_apps.slides.grid import Tiling
from monai_apps.slides.normalization import NormalizeStain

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
