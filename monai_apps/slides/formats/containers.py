"""Which decoder reads a file, and what its header says. This code runs in the helpers of `isolation`."""

import struct
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import openslide
import tifffile
from packaging.version import Version
from PIL import Image, UnidentifiedImageError

from monai_apps.base.errors import SlideError
from monai_apps.slides.formats.decoders import (
    MAX_PLAIN_PIXELS,
    CorruptPixels,
    CuCimDecoder,
    Decoder,
    Incomplete,
    OpenSlideDecoder,
    PictureDecoder,
    bits_remark,
    is_deep_png,
)
from monai_apps.slides.formats.dicom import is_dicom, tag_of
from monai_apps.slides.formats.header import Header, Level, StatedScale, level_of
from monai_apps.slides.formats.tiff import SAVE_TILED
from monai_apps.slides.formats.tiff_images import TiffDecoder, require_whole_file
from monai_apps.slides.formats.tiff_metadata import microns

if TYPE_CHECKING:
    from monai_apps.slides.formats.dicom_levels import DicomDecoder

# Before it, some DICOM comes out in wrong colours.
OLDEST_OPENSLIDE = "4.0.1"
# JPEG and Aperio's two kinds of JPEG 2000. cuCIM 26.10 crashes on deflate with a predictor.
CUCIM_COMPRESSIONS = {7, 33003, 33005}
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
TO_OME = "convert it to OME-TIFF with bioformats2raw, then raw2ometiff --rgb"
FROM_VIEWER = "export it as SVS, DICOM or OME-TIFF from its maker's viewer"
ISYNTAX = ("Philips iSyntax", "convert it to OME-TIFF with isyntax2raw, then raw2ometiff --rgb")
UNREAD = {
    ".vsi": ("Olympus VSI", TO_OME),
    ".czi": ("this kind of Zeiss CZI", TO_OME),
    ".lif": ("Leica LIF", TO_OME),
    ".nd2": ("Nikon ND2", TO_OME),
    ".isyntax": ISYNTAX,
    ".i2syntax": (ISYNTAX[0], FROM_VIEWER),
    ".kfb": ("KFBio KFB", FROM_VIEWER),
    ".sdpc": ("Sqray SDPC", FROM_VIEWER),
}
# These are TIFFs too, but their first page may be anything, and their tiles may overlap.
VENDORS_TIFFS = {".bif", ".scn", ".ndpi", ".avs"}
IN_SEVERAL_FILES = {".mrxs", ".vms", ".vmu"}
REFUSED = {
    "ventana": f"export it from Roche's viewer as DICOM, or {TO_OME}",
    "dicom": "export the whole series again",
    "mirax": "copy it again, with the folder of the same name",
}


def dicom_decoder(path: Path) -> "DicomDecoder":
    from monai_apps.slides.formats.dicom_levels import DicomDecoder  # pydicom is slow to import.

    return DicomDecoder(path)


DECODERS: dict[str, Callable[[Path], Decoder]] = {
    "openslide": OpenSlideDecoder,
    "cucim": CuCimDecoder,
    "tifffile": TiffDecoder,
    "pydicom": dicom_decoder,
    "pillow": PictureDecoder,
}


def open_decoder(path: Path, name: str) -> Decoder:
    status = path.stat()
    return cached_decoder(path, name, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=4)  # The slides being surveyed, scored and reported on.
def cached_decoder(path: Path, name: str, version: tuple[int, ...]) -> Decoder:
    return DECODERS[name](path)


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in TIFF_STARTS


def read_header(path: Path, scene: int | None) -> Header:
    if Version(found := openslide.__library_version__) < Version(OLDEST_OPENSLIDE):
        raise SlideError(f"OpenSlide is {found}, and {OLDEST_OPENSLIDE} is needed", "run pip install -U openslide-bin")
    vendor, suffix = openslide.OpenSlide.detect_format(path), path.suffix.lower()
    if suffix in UNREAD and vendor != "zeiss":
        raise SlideError(f"{UNREAD[suffix][0]} is not read", UNREAD[suffix][1])
    if vendor in (None, "generic-tiff", "aperio") and is_tiff(path) and not is_dicom(path):
        require_whole_file(path)
        if vendor != "aperio" and (vendor or suffix not in VENDORS_TIFFS):
            return tiff_header(path, scene)
    if (scene or 1) > 1:
        raise SlideError(f"it has no scene {scene}, since it is read as one picture", "empty the scene column")
    if is_dicom(path):
        return dicom_header(path)
    return plain_header(path) if vendor is None else openslide_header(path)


def tiff_header(path: Path, scene: int | None) -> Header:
    decoder = TiffDecoder(path)
    header = decoder.header(scene)
    in_order = [level.raster for level in header.planes[0]] == list(range(len(decoder.rasters)))
    return with_cucim(header, path, decoder) if in_order else header


def dicom_header(path: Path) -> Header:
    if (modality := tag_of(path, "Modality")) not in ("", "SM"):
        raise SlideError(f"DICOM of the modality {modality}, and no whole-slide image", "leave it out")
    try:
        if (series := dicom_decoder(path)).is_needed:
            return series.header()
    except (OSError, EOFError, AttributeError, ValueError, struct.error, StopIteration) as error:
        raise Incomplete(f"a file of its series is cut short or damaged ({error!r})", REFUSED["dicom"]) from error
    header = openslide_header(path)
    full = header.planes[0][0].size
    levels = [level_of(one.raster, one.size, full, series.spacing_ratio(one.size, full)) for one in header.planes[0]]
    return replace(header, planes=(tuple(levels),))


def openslide_header(path: Path) -> Header:
    try:
        reference = OpenSlideDecoder(path)
    except openslide.OpenSlideError as error:
        if (vendor := openslide.OpenSlide.detect_format(path)) == "aperio":  # A codec that OpenSlide lacks.
            return tiff_header(path, None)
        # No other decoder is tried: one that ignores a Ventana scan's overlaps would give a wrong picture.
        fix = REFUSED.get(vendor or "dicom", f"copy it again, or {TO_OME}")
        raise Incomplete(f"OpenSlide refuses it ({error})", fix) from error
    slide, properties = reference.slide, reference.slide.properties
    by_size: dict[tuple[int, int], list[Level]] = {}
    for number, size in enumerate(slide.level_dimensions):  # Aperio's focal planes come as levels of one size.
        by_size.setdefault(size, []).append(level_of(number, size, slide.dimensions))
    vendor = properties["openslide.vendor"]
    depth = len(by_size[slide.dimensions]) if vendor == "aperio" else 1
    planes = [[own[plane if len(own) == depth else 0] for own in by_size.values()] for plane in range(depth)]
    sides = [properties.get(f"openslide.bounds-{side}") for side in ("x", "y", "width", "height")]
    x, y, width, height = (int(side or whole) for side, whole in zip(sides, (0, 0, *slide.dimensions), strict=True))
    header = Header(
        decoder="openslide",
        planes=tuple(map(tuple, planes)),
        scale=StatedScale(
            openslide_mpp(slide, "X"), openslide_mpp(slide, "Y"), float(properties.get("openslide.objective-power", 0))
        ),
        vendor=vendor,
        bounds=(x, y, width, height) if any(sides) else None,
        comment=properties.get("openslide.comment", ""),
    )
    return with_cucim(header, path, reference) if vendor == "aperio" and depth == 1 else header


def openslide_mpp(slide: openslide.OpenSlide, axis: str) -> float | None:
    if mpp := slide.properties.get(f"openslide.mpp-{axis.lower()}"):
        return float(mpp)
    unit = {"centimeter": "cm", "inch": "inch"}.get(slide.properties.get("tiff.ResolutionUnit", ""), "")
    resolution = float(slide.properties.get(f"tiff.{axis}Resolution", 0))
    return microns(1 / resolution, unit) if resolution else None


def with_cucim(header: Header, path: Path, reference: Decoder) -> Header:
    """cuCIM is faster, and is used where it sees the same levels and pixels."""
    if find_spec("cucim") is None:
        return header
    with tifffile.TiffFile(path) as tiff:
        tiled = [page for page in tiff.pages if isinstance(page, tifffile.TiffPage) and page.is_tiled]
        plain = [(page.compression in CUCIM_COMPRESSIONS, page.shaped[-1], page.bitspersample) for page in tiled]
    if set(plain) != {(True, 3, 8)}:
        return header
    try:
        fast = CuCimDecoder(path)
        if fast.image.resolutions["level_dimensions"] != (sizes := tuple(level.size for level in header.planes[0])):
            return header
        width, height = sizes[0]
        sample = (0, width // 2, height // 2, min(32, width // 2), min(32, height // 2))
        same = np.abs(fast.read(*sample).astype(int) - reference.read(*sample)).max() <= 1
    except (CorruptPixels, ImportError, RuntimeError, ValueError):
        return header
    return replace(header, decoder="cucim") if same else header


def plain_header(path: Path) -> Header:
    Image.MAX_IMAGE_PIXELS = None
    try:
        with Image.open(path, formats=["PNG", "JPEG"]) as image:
            size, kind = image.size, image.format
    except UnidentifiedImageError as error:
        kind_of_error = Incomplete if is_tiff(path) or path.suffix.lower() in IN_SEVERAL_FILES else SlideError
        raise kind_of_error("not a slide in a known format, or cut short", f"copy it again, or {TO_OME}") from error
    if size[0] * size[1] > MAX_PLAIN_PIXELS:
        raise SlideError(f"a {kind} picture may have {MAX_PLAIN_PIXELS:,} pixels at most", SAVE_TILED)
    return Header(
        decoder="pillow",
        planes=((level_of(0, size, size),),),
        scale=StatedScale(absence=f"a {kind} picture states no scale that can be trusted"),
        vendor="image",
        remark=bits_remark(PictureDecoder(path).bits) if is_deep_png(path) else "",
    )
