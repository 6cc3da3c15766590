"""A DICOM slide's results, in its own study and frame of reference. One pixel of a mask or a map is one tile."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
import pydicom
import shapely
from pydicom.sr.codedict import codes

from monai_apps.base.version import code_version
from monai_apps.output.ownership import replacing
from monai_apps.results.prediction import Prediction
from monai_apps.slides.formats.dicom import MANUFACTURER
from monai_apps.slides.slide import Slide
from monai_apps.tasks.task import BUILT_IN, Task
from monai_apps.tiling.grid import boxes_of
from monai_apps.tiling.selection import TISSUE

SCHEME = "99MELAPATH"
FRAME = (128, 128)
LONG_STRING = 64
# DICOM lets these be empty but not absent, and some converters leave them out.
MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate"),
    *("StudyTime", "ReferringPhysicianName", "PositionReferenceIndicator"),
)


def plain(text: str) -> str:
    """The source decides the character set, and a backslash would divide a value."""
    return text.replace("µ", "u").replace("\\", "/").encode("ascii", "xmlcharrefreplace").decode()


def concept(value: str, meaning: str) -> hd.sr.CodedConcept:
    return hd.sr.CodedConcept(plain(value), SCHEME, plain(meaning)[:LONG_STRING])


def read_source(slide: Slide) -> pydicom.Dataset:
    """The header of the series' full-size level."""
    series = pydicom.dcmread(slide.path, stop_before_pixels=True).SeriesInstanceUID
    for file in [slide.path, *sorted(slide.path.parent.iterdir())]:
        if file.is_file() and pydicom.misc.is_dicom(file):
            source = pydicom.dcmread(file, stop_before_pixels=True)
            size = (source.get("TotalPixelMatrixColumns"), source.get("TotalPixelMatrixRows"))
            if source.get("SeriesInstanceUID") == series and size == slide.size:
                for keyword in MAY_BE_EMPTY:
                    setattr(source, keyword, source.get(keyword))
                return source
    raise LookupError("no file holds the full-size level")


def identity(number: int, prediction: Prediction, what: str) -> dict[str, Any]:
    use = "synthetic training data" if prediction.note else "for research use"
    name, built_in = plain(prediction.model), list(BUILT_IN)
    place = built_in.index(name) if name in built_in else len(built_in) + zlib.crc32(name.encode()) % 30
    return {
        "series_instance_uid": hd.UID(),
        "series_number": 900 + 3 * place + number,
        "sop_instance_uid": hd.UID(),
        "instance_number": 1,
        "manufacturer": MANUFACTURER,
        "manufacturer_model_name": name[:LONG_STRING],
        "software_versions": code_version(),
        "device_serial_number": "none",
        "series_description": f"{name[:20]} {what}; {use}",
    }


def placement(source: pydicom.Dataset, step: float) -> dict[str, Any]:
    """DICOM gives the centre of the first pixel, where the grid starts at the slide's corner."""
    centre = hd.spatial.ImageToReferenceTransformer.for_image(source, for_total_pixel_matrix=True)(
        np.array([[step / 2] * 2])
    )
    measures = source.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    spacing = [float(value) * step for value in measures.PixelSpacing]
    return {
        "source_images": [source],
        "pixel_measures": hd.PixelMeasuresSequence(spacing, measures.get("SliceThickness") or 0.001),
        "plane_positions": [hd.PlanePositionSequence("SLIDE", centre[0].tolist(), (1, 1))],
        "tile_pixel_array": True,
        "tile_size": FRAME,
        # Every frame states its position, which more readers understand than TILED_FULL.
        "dimension_organization_type": "TILED_SPARSE",
    }


def segmentation(mask: np.ndarray, place: dict[str, Any], prediction: Prediction) -> pydicom.Dataset:
    drawn = prediction.tumor_from == "outlines"
    segment = hd.seg.SegmentDescription(
        segment_number=1,
        segment_label="Tumor",
        segmented_property_category=codes.SCT.MorphologicallyAbnormalStructure,
        segmented_property_type=codes.SCT.Neoplasm,
        algorithm_type="SEMIAUTOMATIC" if drawn else "AUTOMATIC",
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            "tiles within outlines" if drawn else "TumorNet", codes.DCM.ArtificialIntelligence, code_version()
        ),
    )
    dataset = hd.seg.Segmentation(
        pixel_array=mask,
        segmentation_type="BINARY",
        segment_descriptions=[segment],
        omit_empty_frames=False,
        content_label="TUMOR",
        **place,
        **identity(0, prediction, "tumor mask"),
    )
    dataset.PatientOrientation = None
    return dataset


def probability_concept(task: Task, number: int) -> hd.sr.CodedConcept:
    code = f"P_{task.name}" + ("" if task.is_binary else f"_{task.classes[number]}")
    return concept(code.upper(), f"{task.name} probability of {task.classes[number]}")


def parametric_map(values: np.ndarray, place: dict[str, Any], prediction: Prediction) -> pydicom.Dataset:
    quantity = probability_concept(prediction.task, prediction.shown)
    mapping = hd.pm.RealWorldValueMapping(
        "PROBABILITY", quantity.meaning, codes.UCUM.NoUnits, (0.0, 1.0), 1, 0, quantity_definition=quantity
    )
    return hd.pm.ParametricMap(
        pixel_array=values,
        contains_recognizable_visual_features=False,
        real_world_value_mappings=[mapping],
        voi_lut_transformations=[hd.VOILUTTransformation(0.5, 1.0, voi_lut_function="LINEAR_EXACT")],
        content_label="PROBABILITY",
        **place,
        **identity(1, prediction, "probabilities"),
    )


def region_of(source: pydicom.Dataset, prediction: Prediction, slide: Slide) -> hd.sr.ImageRegion3D:
    """One polygon, so it goes round all the tumour; with none, round the scored tiles or the whole slide."""
    tiles = (
        prediction.tiles[prediction.in_tumor]
        if len(prediction.tiles) and prediction.in_tumor.any()
        else prediction.tiles
    )
    boxes = boxes_of(tiles) if len(tiles) else np.array([[0, 0, *slide.size]], float)
    corners = shapely.get_coordinates(
        shapely.multipoints(boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2)).convex_hull
    )
    to_mm = hd.spatial.ImageToReferenceTransformer.for_image(source, for_total_pixel_matrix=True)
    return hd.sr.ImageRegion3D("POLYGON", to_mm(corners), source.FrameOfReferenceUID)


def specimen_of(source: pydicom.Dataset) -> hd.sr.SubjectContext:
    specimen = source.SpecimenDescriptionSequence[0]
    own = hd.sr.SubjectContextSpecimen(specimen.SpecimenUID, specimen.SpecimenIdentifier, source.ContainerIdentifier)
    return hd.sr.SubjectContext(codes.DCM.Specimen, own)


def structured_report(source: pydicom.Dataset, prediction: Prediction, slide: Slide) -> pydicom.Dataset:
    """Slim shows a report only if it is about a specimen, and has a region in the slide's coordinates."""
    row, model, task = prediction.row(), plain(prediction.model), prediction.task
    numbers = [
        *(
            (probability_concept(task, number), row[column], codes.UCUM.NoUnits)
            for number, column in enumerate(task.columns(), task.is_binary)
        ),
        (codes.SCT.Area, row["tumor_mm2"], codes.UCUM.SquareMillimeter),
    ]
    words = [(concept("STATUS", "Status"), row["status"]), (concept(model.upper(), f"{model} call"), row["call"])]
    group = hd.sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        tracking_identifier=hd.sr.TrackingIdentifier(hd.UID(), f"melapath {model}"),
        finding_type=codes.SCT.Neoplasm if row["tumor_mm2"] else codes.SCT.Tissue,
        measurements=[hd.sr.Measurement(name, value, unit) for name, value, unit in numbers if value is not None],
        qualitative_evaluations=[
            hd.sr.QualitativeEvaluation(name, concept(word.upper(), word)) for name, word in words if word
        ],
        referenced_region=region_of(source, prediction, slide),
    )
    region = "Scored on all tissue, with no tumour marked" * (row["tumor_from"] == TISSUE)
    comments = [row["reason"], region, row["caution"], row["guarantee"], row["note"], "For research use only"]
    for comment in filter(None, comments):
        group[0].ContentSequence.append(hd.sr.TextContentItem(codes.DCM.Comment, plain(comment), "CONTAINS"))
    device = hd.sr.DeviceObserverIdentifyingAttributes(hd.UID(), "melapath", model_name=model)
    report = hd.sr.MeasurementReport(
        observation_context=hd.sr.ObservationContext(
            observer_device_context=hd.sr.ObserverContext(codes.DCM.Device, device),
            subject_context=specimen_of(source) if source.get("SpecimenDescriptionSequence") else None,
        ),
        procedure_reported=hd.sr.CodedConcept("112703", "DCM", "Whole Slide Imaging"),
        imaging_measurements=[group],
    )
    return hd.sr.Comprehensive3DSR([source], report, is_complete=True, **identity(2, prediction, "call"))


def write_dicom(paths: Mapping[str, Path], prediction: Prediction, slide: Slide) -> None:
    """`paths` has seg, map and sr. A slide with no scored tile on our grid gets only the report; unscored is NaN."""
    source = read_source(slide)
    results = {"sr": structured_report(source, prediction, slide)}
    if len(tiles := prediction.tiles) and prediction.tile_um:
        step = prediction.tile_um / slide.mpp
        values = np.full([int(side / step + 1e-6) for side in slide.size[::-1]], np.nan, np.float32)
        values[tiles.row, tiles.col] = tiles.probability
        mask = np.zeros(values.shape, np.uint8)
        mask[tiles.row, tiles.col] = prediction.in_tumor
        if prediction.tumor_from != TISSUE:
            results["seg"] = segmentation(mask, placement(source, step), prediction)
        results["map"] = parametric_map(values, placement(source, step), prediction)
    for kind, dataset in results.items():
        with replacing(paths[kind]) as partial:
            dataset.save_as(partial)
