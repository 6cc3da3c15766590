"""What all of melapath's DICOM objects have in common: their series, their codes and their text."""

import zlib
from enum import IntEnum
from typing import Any

import highdicom as hd

from monai_apps.base.version import code_version
from monai_apps.slides.formats.dicom import MANUFACTURER
from monai_apps.tasks.answer import Answer
from monai_apps.tasks.catalog import BUILT_IN
from monai_apps.tasks.wording import Measure

CODING_SCHEME = "99MELAPATH"
MAX_TEXT_LENGTH = 64
"""That of DICOM's long string."""
FIRST_SERIES_NUMBER = 900
PLACES_FOR_OTHER_MODELS = 30


class ResultSeries(IntEnum):
    """Each model has three series, which are numbered in this order."""

    MASK = 0
    MAP = 1
    REPORT = 2


def dicom_text(text: str) -> str:
    """Return text in ASCII, since the slide decides the character set. A backslash would divide the value."""
    return text.replace("µ", "u").replace("\\", "/").encode("ascii", "xmlcharrefreplace").decode()


def concept(code: str, meaning: str) -> hd.sr.CodedConcept:
    return hd.sr.CodedConcept(dicom_text(code), CODING_SCHEME, dicom_text(meaning)[:MAX_TEXT_LENGTH])


def measure_concept(answer: Answer, measure: Measure) -> hd.sr.CodedConcept:
    return concept(measure.dicom_code, f"{answer.model} {measure.legend}")


def series_number(series: ResultSeries, model: str) -> int:
    """Return the same number for the same model each time. The built-in models come first."""
    if model in BUILT_IN:
        place = list(BUILT_IN).index(model)
    else:
        place = len(BUILT_IN) + zlib.crc32(model.encode()) % PLACES_FOR_OTHER_MODELS
    return FIRST_SERIES_NUMBER + len(ResultSeries) * place + series


def series_arguments(series: ResultSeries, answer: Answer, content: str) -> dict[str, Any]:
    """Return highdicom's arguments for a new series of one instance."""
    model = dicom_text(answer.model)
    use = "synthetic training data" if answer.note else "for research use"
    return {
        "series_instance_uid": hd.UID(),
        "series_number": series_number(series, model),
        "sop_instance_uid": hd.UID(),
        "instance_number": 1,
        "manufacturer": MANUFACTURER,
        "manufacturer_model_name": model[:MAX_TEXT_LENGTH],
        "software_versions": code_version(),
        "device_serial_number": "none",
        "series_description": f"{model[:20]} {content}; {use}",
    }
