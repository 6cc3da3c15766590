"""The header of a DICOM slide, and the choice between OpenSlide and pydicom for its pixels."""

import errno
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from monai_apps.base.errors import SlideError
from monai_apps.slides.formats.decoders import Incomplete
from monai_apps.slides.formats.dicom import read_tags
from monai_apps.slides.formats.header import Header, SlideFile, make_level
from monai_apps.slides.formats.scanners import REMEDIES, read_scanner_header

if TYPE_CHECKING:
    from monai_apps.slides.formats.dicom_levels import DicomDecoder

SLIDE_MICROSCOPY = "SM"


def read_dicom_header(file: SlideFile) -> Header:
    """Return the header of the series that a file belongs to. OpenSlide reads the series wherever it can."""
    modality = read_tags(file.path).modality
    if modality not in ("", SLIDE_MICROSCOPY):
        raise SlideError(f"DICOM of the modality {modality}, and no whole-slide image", "leave it out")
    with series_alone(file.path, file.series) as path:
        return read_series_header(replace(file, path=path))


@contextmanager
def series_alone(path: Path, series: Sequence[Path]) -> Iterator[Path]:
    """Yield a link to `path`, in a folder that holds only its series.

    OpenSlide reads every file that lies beside the one that it opens, and an archive may send thousands there.
    """
    try:
        links = tempfile.TemporaryDirectory(prefix="melapath-")
    except FileNotFoundError as error:  # tempfile could write into none of the usual folders.
        raise OSError(errno.ENOSPC, "no room for temporary files") from error
    with links as folder:
        for file in {path, *series}:
            Path(folder, file.name).symlink_to(file)
        yield Path(folder, path.name)


def read_series_header(file: SlideFile) -> Header:
    try:
        series = open_dicom_decoder(file.path)
        if series.is_beyond_openslide:
            return series.header()
    except (OSError, EOFError, AttributeError, ValueError, struct.error, StopIteration) as error:
        raise Incomplete(f"a file of its series is cut short or damaged ({error!r})", REMEDIES["dicom"]) from error

    # OpenSlide takes a level's downsample from its size, which is wrong for a padded level.
    header = read_scanner_header(file)
    full_size = header.planes[0][0].size
    levels = [
        make_level(level.raster, level.size, full_size, series.spacing_ratio(level.size, full_size))
        for level in header.planes[0]
    ]
    return replace(header, planes=(tuple(levels),))


def open_dicom_decoder(path: Path) -> "DicomDecoder":
    from monai_apps.slides.formats.dicom_levels import DicomDecoder  # pydicom is slow to import.

    return DicomDecoder(path)
