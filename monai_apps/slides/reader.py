"""Opens a slide: its file, its scene, its scale and its sharpest focal plane."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from monai_apps.base.digests import digest, sampled_digest, stamp
from monai_apps.base.errors import SlideError, remarks
from monai_apps.slides.formats.containers import read_header
from monai_apps.slides.formats.dicom import dicom_files, is_dicom, series_in, series_of
from monai_apps.slides.isolation import isolated
from monai_apps.slides.pyramid import sharpest
from monai_apps.slides.scale import resolve_mpp
from monai_apps.slides.slide import Slide

SYNTHETIC_MARK = "melapath synthetic slide"
MAX_SIDE_PX = 1_000_000


def slide_file(path: Path) -> Path:
    try:
        if not path.is_dir():
            with path.open("rb"):
                return path
        series = series_in(dicom_files(path))
    except OSError as error:
        raise SlideError(str(error.strerror), "check the path, which is relative to the manifest", path) from error
    if len(series) != 1:
        raise SlideError(f"a folder with {len(series)} DICOM series", "name one file of the slide")
    return series[0][0]


def scan_digest(path: Path) -> str | None:
    """The same for a copy under any name. None for a file that is missing or empty."""
    try:
        path = slide_file(path)
        if is_dicom(path) and (series := series_of(path)):
            return digest(series)
        parts = sorted(path.with_suffix("").glob("*.dat")) if path.suffix.lower() == ".mrxs" else []
        sizes = [part.stat().st_size for part in parts]
        return digest(sampled_digest(path), sizes) if path.stat().st_size else None
    except (SlideError, OSError):
        return None


def open_slide(
    path: Path | str, mpp: float | None = None, fallback_mpp: float | None = None, scene: int | None = None
) -> Slide:
    """`path` is a slide file, or a folder with one DICOM series.

    `mpp` overrides the file, and `fallback_mpp` serves if the file has no usable scale. `scene` counts from 1.
    """
    path = slide_file(Path(path).absolute())
    header = isolated(read_header, path, scene)
    if (side := max(header.planes[0][0].size)) > MAX_SIDE_PX:
        raise SlideError(f"{side:,} px long, and the limit is {MAX_SIDE_PX:,}", "crop it")
    slide = Slide(
        path=path,
        mpp=resolve_mpp(header.scale, mpp, fallback_mpp),
        file_mpp=header.scale.x,
        decoder=header.decoder,
        levels=header.planes[0],
        bounds=header.bounds,
        vendor=header.vendor,
        synthetic=SYNTHETIC_MARK in header.comment,
        in_strips=header.in_strips,
        reading=header.remark,
    )
    if len(header.planes) == 1:
        return slide
    return in_focus(tuple(replace(slide, levels=levels) for levels in header.planes), stamp(path))


@lru_cache(maxsize=1024)
def in_focus(planes: tuple[Slide, ...], version: object) -> Slide:
    best = planes[number := sharpest(planes)]
    return replace(best, reading=remarks(best.reading, f"focal plane {number + 1} of {len(planes)} is the sharpest"))
