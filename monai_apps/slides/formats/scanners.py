"""The headers of the scanners' own formats, such as SVS, NDPI and MIRAX, as OpenSlide reads them."""

from collections import defaultdict
from dataclasses import replace

import openslide

from monai_apps.slides.formats.decoders import CONVERT_TO_OME, Incomplete, OpenSlideDecoder, prefer_cucim
from monai_apps.slides.formats.header import (
    Header,
    Level,
    Pyramid,
    Size,
    SlideFile,
    StatedScale,
    make_level,
    pyramids_by_plane,
)
from monai_apps.slides.formats.tiff_metadata import to_microns
from monai_apps.slides.formats.tiff_slide import read_tiff_header

# What to do about a file that OpenSlide refuses, by its vendor.
REMEDIES = {
    "ventana": f"export it from Roche's viewer as DICOM, or {CONVERT_TO_OME}",
    "dicom": "export the whole series again",
    "mirax": "copy it again, with the folder of the same name",
}
RESOLUTION_UNITS = {"centimeter": "cm", "inch": "inch"}


def read_scanner_header(file: SlideFile) -> Header:
    """Return the header of a file that OpenSlide reads."""
    try:
        decoder = OpenSlideDecoder(file.path)
    except openslide.OpenSlideError as error:
        if file.vendor == "aperio":  # It has a codec that OpenSlide lacks.
            return read_tiff_header(replace(file, scene=None))
        # No other decoder is tried: one that ignores a Ventana scan's overlaps would give a wrong picture.
        # Only DICOM gets here without a vendor.
        remedy = REMEDIES.get(file.vendor or "dicom", f"copy it again, or {CONVERT_TO_OME}")
        raise Incomplete(f"OpenSlide refuses it ({error})", remedy) from error
    slide = decoder.slide
    header = Header(
        decoder="openslide",
        planes=focal_planes(slide),
        scale=StatedScale(
            x=stated_mpp(slide, "X"),
            y=stated_mpp(slide, "Y"),
            power=float(slide.properties.get("openslide.objective-power", 0)),
        ),
        vendor=slide.properties["openslide.vendor"],
        bounds=scanned_area(slide),
        comment=slide.properties.get("openslide.comment", ""),
    )
    if header.vendor == "aperio" and len(header.planes) == 1:
        return prefer_cucim(header, file.path, reference=decoder)
    return header


def focal_planes(slide: openslide.OpenSlide) -> tuple[Pyramid, ...]:
    """Return a pyramid for each focal plane. OpenSlide lists Aperio's planes as levels of one size."""
    levels_by_size: dict[Size, list[Level]] = defaultdict(list)
    for number, size in enumerate(slide.level_dimensions):
        levels_by_size[size].append(make_level(number, size, full_size=slide.dimensions))
    is_aperio = slide.properties["openslide.vendor"] == "aperio"
    plane_count = len(levels_by_size[slide.dimensions]) if is_aperio else 1
    return pyramids_by_plane(levels_by_size.values(), plane_count)


def scanned_area(slide: openslide.OpenSlide) -> tuple[int, int, int, int] | None:
    """Return the x, y, width and height of the part of level 0 that was scanned, if the file states them."""
    x, y, width, height = [slide.properties.get(f"openslide.bounds-{key}") for key in ("x", "y", "width", "height")]
    if not any([x, y, width, height]):
        return None
    full_width, full_height = slide.dimensions
    return int(x or 0), int(y or 0), int(width or full_width), int(height or full_height)


def stated_mpp(slide: openslide.OpenSlide, axis: str) -> float | None:
    """Return the microns per pixel along "X" or "Y", from the vendor's metadata or else from the TIFF tags."""
    if mpp := slide.properties.get(f"openslide.mpp-{axis.lower()}"):
        return float(mpp)
    unit = RESOLUTION_UNITS.get(slide.properties.get("tiff.ResolutionUnit", ""), "")
    pixels_per_unit = float(slide.properties.get(f"tiff.{axis}Resolution", 0))
    return to_microns(1 / pixels_per_unit, unit) if pixels_per_unit else None
