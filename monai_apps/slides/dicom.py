"""One DICOM slide is a series of files, one per level."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

MANUFACTURER = "melapath"


def tag_of(file: Path, keyword: str) -> str:
    import pydicom

    try:
        with pydicom.config.disable_value_validation():
            return str(pydicom.dcmread(file, specific_tags=[keyword])[keyword].value)
    except Exception:  # pydicom has no one error for a damaged file; opening the slide names the cause.
        return ""


def series_of(file: Path) -> str:
    return tag_of(file, "SeriesInstanceUID")


def is_dicom_result(file: Path) -> bool:
    return file.name.endswith(("_seg.dcm", "_map.dcm", "_sr.dcm")) and tag_of(file, "Manufacturer") == MANUFACTURER


def series_in(files: Iterable[Path]) -> list[list[Path]]:
    """Group files by folder and series. An unreadable file is a series of its own, so that it gets a row."""
    groups = defaultdict(list)
    for file in files:
        if not is_dicom_result(file):
            groups[file.parent, series_of(file) or file.name].append(file)
    return list(groups.values())
