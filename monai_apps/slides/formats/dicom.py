"""Finds the files of a DICOM slide. It is a series with a file for each level, which a PACS exports under any name."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from monai_apps.base.digests import file_version

# The manufacturer that our own DICOM results name.
MANUFACTURER = "melapath"
# Reports, marks and the like, which an export holds beside the slides.
MODALITIES_WITHOUT_IMAGE = {"SR", "KO", "PR", "SEG", "ANN", "DOC"}
# Some files are valid as both TIFF and DICOM, and are read as their name says. An unfinished download is neither.
NEVER_DICOM_SUFFIXES = {".svs", ".tif", ".tiff", ".partial", ".part", ".filepart", ".crdownload", ".tmp"}
PREAMBLE_BYTES = 128
MAGIC = b"DICM"
# In a folder of more files than this, those that are known to be of another series are not looked at again.
SMALL_FOLDER = 64
# A folder that changed this lately may change again under the same date.
DATE_RESOLUTION_NS = 3 * 10**9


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
    tags = cached_tags(file, version=file_version(file))
    series_index(file.parent).note(file.name, tags.series_uid)
    return tags


@lru_cache(maxsize=100_000)
def cached_tags(file: Path, version: object) -> Tags:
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
    candidates = [file.parent / name for name in series_index(file.parent).candidates(series_uid)]
    return [other for other in candidates if is_dicom_image(other) and series_of(other) == series_uid]


class SeriesIndex:
    """The series of the files in one folder, as far as `read_tags` has seen them. An archive may send thousands."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.version: object = None
        self.names: set[str] = set()
        self.sorted_names: set[str] = set()
        self.names_by_series: dict[str, set[str]] = defaultdict(set)

    def note(self, name: str, series_uid: str) -> None:
        if series_uid:
            self.sorted_names.add(name)
            self.names_by_series[series_uid].add(name)

    def candidates(self, series_uid: str) -> list[str]:
        """Return the names of the files that are, or may be, of a series."""
        version = file_version(self.folder)
        if version is None or version != self.version or len(self.names) <= SMALL_FOLDER:
            self.names = set(os.listdir(self.folder))  # noqa: PTH208
            is_settled = version is not None and time.time_ns() - version.changed_ns > DATE_RESOLUTION_NS
            self.version = version if is_settled else None
            self.sorted_names &= self.names  # A name that is used again may be another series'.
        names = self.names
        if len(names) > SMALL_FOLDER:
            names = (names - self.sorted_names) | (names & self.names_by_series[series_uid])
        return sorted(name for name in names if not name.startswith("."))


@lru_cache(maxsize=256)
def series_index(folder: Path) -> SeriesIndex:
    return SeriesIndex(folder)


def series_in(files: Iterable[Path]) -> list[list[Path]]:
    """Group files by folder and series. An unreadable file is a series by itself, so that it gets a row."""
    groups = defaultdict(list)
    for file in files:
        series = series_of(file) or file.name
        groups[file.parent, series].append(file)
    return list(groups.values())
