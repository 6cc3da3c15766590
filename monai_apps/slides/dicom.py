"""One DICOM slide is a series of files, one per level."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path


def series_in(files: Iterable[Path]) -> list[list[Path]]:
    """Group files by folder and series. An unreadable file is a series of its own, so that it gets a row."""
    import pydicom

    groups = defaultdict(list)
    for file in files:
        try:
            with pydicom.config.disable_value_validation():
                series = pydicom.dcmread(file, specific_tags=["SeriesInstanceUID"]).SeriesInstanceUID
        except Exception:  # pydicom has no one error for a damaged file; opening the slide names the cause.
            series = file.name
        groups[file.parent, series].append(file)
    return list(groups.values())
