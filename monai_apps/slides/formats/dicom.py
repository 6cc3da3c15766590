"""One DICOM slide is a series of files, one per level. A PACS exports them under any name."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from monai_apps.base.digests import stamp

MANUFACTURER = "melapath"
TAGS = ("SeriesInstanceUID", "Manufacturer", "Modality")
# Reports, marks and the like, which an export holds beside the slides.
NO_IMAGE = {"SR", "KO", "PR", "SEG", "ANN", "DOC"}
# Some files are valid as both, and are read as their name says. An unfinished download is neither.
NOT_SNIFFED = {".svs", ".tif", ".tiff", ".partial", ".part", ".filepart", ".crdownload", ".tmp"}


def is_dicom(file: Path) -> bool:
    if (suffix := file.suffix.lower()) == ".dcm":
        return True
    with suppress(OSError):
        if suffix not in NOT_SNIFFED and file.is_file():
            with file.open("rb") as stream:
                return stream.read(132)[128:] == b"DICM"
    return False


@lru_cache(maxsize=100_000)
def known_tags(file: Path, version: object) -> dict[str, str]:
    import pydicom

    try:
        with pydicom.config.disable_value_validation():
            tags = pydicom.dcmread(file, specific_tags=list(TAGS), stop_before_pixels=True)
            return {keyword: str(tags.get(keyword) or "") for keyword in TAGS}
    except Exception:  # pydicom has no one error for a damaged file; opening the slide names the cause.
        return dict.fromkeys(TAGS, "")


def tag_of(file: Path, keyword: str) -> str:
    return known_tags(file, stamp(file))[keyword]


def series_of(file: Path) -> str:
    return tag_of(file, "SeriesInstanceUID")


def is_dicom_image(file: Path) -> bool:
    """Neither an export's index, nor a report, nor one of our results."""
    if not is_dicom(file) or file.name.upper() == "DICOMDIR":
        return False
    return tag_of(file, "Manufacturer") != MANUFACTURER and tag_of(file, "Modality") not in NO_IMAGE


def dicom_files(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.glob("[!.]*")) if is_dicom_image(file)]


def files_of_series(file: Path) -> list[Path]:
    series = series_of(file)
    return [other for other in dicom_files(file.parent) if series and series_of(other) == series]


def series_in(files: Iterable[Path]) -> list[list[Path]]:
    """Group files by folder and series. An unreadable file is a series of its own, so that it gets a row."""
    groups = defaultdict(list)
    for file in files:
        groups[file.parent, series_of(file) or file.name].append(file)
    return list(groups.values())
