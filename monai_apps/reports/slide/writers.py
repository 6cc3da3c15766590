"""The writers that `inference.yaml` lists. Each is a `results.Writer`."""

import json

from monai_apps.output.files import write_csv, write_text
from monai_apps.reports.slide.geojson import tumor_document, write_geojson
from monai_apps.reports.slide.heatmap import write_heatmap
from monai_apps.results.prediction import Prediction
from monai_apps.results.tables import SlideFolder
from monai_apps.tiling.survey import Survey

NO_DICOM = "the DICOM results could not be written"


class WriteTileTable:
    def __call__(self, prediction: Prediction, survey: Survey, files: SlideFolder) -> None:
        write_csv(files.tiles, prediction.tiles.assign(note=prediction.note) if prediction.note else prediction.tiles)
        if prediction.left_out is not None and len(prediction.left_out):
            write_csv(files.left_out, prediction.left_out)


class WriteHeatMaps:
    def __call__(self, prediction: Prediction, survey: Survey, files: SlideFolder) -> None:
        write_heatmap(files.heatmap, prediction, survey)
        if "attention" in prediction.tiles:
            write_heatmap(files.attention, prediction, survey, "attention")


class WriteGeoJSON:
    def __call__(self, prediction: Prediction, survey: Survey, files: SlideFolder) -> None:
        write_geojson(files.geojson, prediction, survey.slide.bounds_origin)
        if prediction.region is not None and not prediction.region.is_empty:
            write_text(files.tumor, json.dumps(tumor_document(prediction.region, survey.slide.bounds_origin)))


class WriteDicom:
    """For DICOM slides alone."""

    def __call__(self, prediction: Prediction, survey: Survey, files: SlideFolder) -> str | None:
        if survey.slide.vendor == "dicom":
            from monai_apps.reports.slide.dicom import write_dicom  # highdicom takes a second to import.

            try:
                write_dicom(files.dicom, prediction, survey.slide)
            except (AttributeError, ValueError, TypeError, LookupError) as error:  # The source lacks what DICOM asks.
                return f"{NO_DICOM} ({error})"
        return None
