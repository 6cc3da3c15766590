"""Finds the files of a DICOM slide. It is a series with a file for each level, which a PACS exports under any name."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from monai_apps.base.digests import file_stamp

# The manufacturer that our own DICOM results name.
MANUFACTURER = "melapath"
# Reports, marks and the like, which an export holds beside the slides.
MODALITIES_WITHOUT_IMAGE = {"SR", "KO", "PR", "SEG", "ANN", "DOC"}
# Some files are valid as both TIFF and DICOM, and are read as their name says. An unfinished download is neither.
NEVER_DICOM_SUFFIXES = {".svs", ".tif", ".tiff", ".partial", ".part", ".filepart", ".crdownload", ".tmp"}
PREAMBLE_BYTES = 128
MAGIC = b"DICM"


@dataclass(frozen=True)
class Tags:
    """The tags by which DICOM files are sorted. Each is empty if it is missing or unreadable."""

    series_uid: str = ""
    manufacturer: str = ""
    modality: str = ""


def is_dicom(file: Path) -> bool:
    """Return whether a file is DICOM, by its suffix or else by its first bytes."""
    suffix = file.suffix.lower()
    if suffix == ".dcm":
        return True
    with suppress(OSError):
        if suffix not in NEVER_DICOM_SUFFIXES and file.is_file():
            with file.open("rb") as stream:
                return stream.read(PREAMBLE_BYTES + len(MAGIC))[PREAMBLE_BYTES:] == MAGIC
    return False


def is_dicom_image(file: Path) -> bool:
    """Return whether a file is DICOM, and neither an export's index, nor a report, nor one of our results."""
    if not is_dicom(file) or file.name.upper() == "DICOMDIR":
        return False
    tags = read_tags(file)
    return tags.manufacturer != MANUFACTURER and tags.modality not in MODALITIES_WITHOUT_IMAGE


def read_tags(file: Path) -> Tags:
    """Return a file's tags. They are read again only if the file has changed."""
    return cached_tags(file, file_version=file_stamp(file))


@lru_cache(maxsize=100_000)
def cached_tags(file: Path, file_version: object) -> Tags:
    import pydicom

    keywords = ("SeriesInstanceUID", "Manufacturer", "Modality")
    try:
        with pydicom.config.disable_value_validation():
            dataset = pydicom.dcmread(file, specific_tags=list(keywords), stop_before_pixels=True)
            return Tags(
                series_uid=str(dataset.get("SeriesInstanceUID") or ""),
                manufacturer=str(dataset.get("Manufacturer") or ""),
                modality=str(dataset.get("Modality") or ""),
            )
    except Exception:  # pydicom has no one error for a damaged file. Opening the slide names the cause.
        return Tags()


def series_of(file: Path) -> str:
    """Return the UID of a file's series, or nothing if the file is unreadable."""
    return read_tags(file).series_uid


def dicom_files(folder: Path) -> list[Path]:
    """Return the DICOM images that lie directly in a folder, without any hidden files."""
    return [file for file in sorted(folder.glob("[!.]*")) if is_dicom_image(file)]


def files_of_series(file: Path) -> list[Path]:
    """Return all the files of a file's series that lie in its folder."""
    series_uid = series_of(file)
    if not series_uid:
        return []
    return [other for other in dicom_files(file.parent) if series_of(other) == series_uid]


def series_in(files: Iterable[Path]) -> list[list[Path]]:
    """Group files by folder and series. An unreadable file is a series by itself, so that it gets a row."""
    groups = defaultdict(list)
    for file in files:
        series = series_of(file) or file.name
        groups[file.parent, series].append(file)
    return list(groups.values())
