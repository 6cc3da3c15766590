"""Opens a file of outlines, whatever its format, and lays the outlines on the slide."""

import gzip
import json
import math
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path, PurePath
from xml.etree.ElementTree import ParseError

import shapely
from defusedxml import DefusedXmlException, ElementTree

from monai_apps.base.errors import SlideError, remarks, some
from monai_apps.outlines.asap import Asap
from monai_apps.outlines.formats import Drawing
from monai_apps.outlines.geojson import GeoJson
from monai_apps.outlines.imagescope import Halo, ImageScope
from monai_apps.outlines.masks import MASK_SUFFIXES, read_mask
from monai_apps.outlines.strokes import join_lines
from monai_apps.slides.isolation import run_isolated
from monai_apps.slides.slide import Slide

MAX_FILE_MB = 100
TEXT_SUFFIXES = {".json", ".geojson", ".xml", ".annotations"}
# Byte order marks, the zero bytes of UTF-16, and white space.
LEADING_BYTES = b"\xef\xbb\xbf\xfe\xff\0 \t\r\n"
# Programs write 0.25 for a scanner's 0.2527, and mean the same pixels.
SCALE_TOLERANCE = 0.03

EXPORT_AGAIN = "export it again from QuPath, ImageScope, ASAP or HALO"
EXPORT_WITHOUT_DETECTIONS = "export the annotations without detections"
EXPORT_FROM_QUPATH = "open it there, and use File > Export objects as GeoJSON"
DRAW_IN_QUPATH = "draw the outlines in QuPath, and export GeoJSON"
UNREAD_FORMATS = {
    ".ndpa": (
        "NDP.view's outlines (NDPA), which count from the middle of the glass",
        "import them into QuPath with an NDPA script, and export GeoJSON",
    ),
    ".qpdata": ("QuPath's own data", EXPORT_FROM_QUPATH),
    ".qpproj": ("a QuPath project", EXPORT_FROM_QUPATH),
}
"""For each suffix that is known but not read: what such a file holds, and the remedy."""


def read_outlines(path: Path, slide: Slide | None = None, join: bool = True) -> Drawing:
    """Return the outlines in a file, in level-0 pixels of `slide`.

    Without a slide, they keep the file's coordinates; a mask always needs its slide. With `join`, lines that close
    become areas.
    """
    suffix = path.suffix.lower()
    try:
        path.open("rb").close()  # A missing file is reported as such, whatever its format.
        if suffix in UNREAD_FORMATS:
            raise unread_format_error(path, suffix)
        if suffix in MASK_SUFFIXES:
            assert slide
            return read_mask_in_helper(path, slide)
        drawing = parse_drawing(path, read_unpacked(path))
        if join:
            drawing = replace(drawing, outlines=join_lines(drawing.outlines))
    except DefusedXmlException as error:
        raise SlideError(f"{path.name} declares XML entities, which are not expanded", EXPORT_AGAIN) from error
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise SlideError(f"{path.name} cannot be unpacked ({error})", EXPORT_AGAIN) from error
    except (ParseError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RuntimeError) as error:
        detail = f"no {error}" if isinstance(error, KeyError) else str(error)
        raise SlideError(f"{path.name} cannot be read as outlines ({detail})", EXPORT_AGAIN) from error
    except OSError as error:
        raise SlideError(str(error.strerror), "check the path, which is relative to the manifest", path) from error
    return place_on_slide(drawing, path, slide) if slide else drawing


def unread_format_error(path: Path, suffix: str) -> SlideError:
    contents, remedy = UNREAD_FORMATS[suffix]
    return SlideError(f"{path.name} holds {contents}", remedy)


def read_mask_in_helper(path: Path, slide: Slide) -> Drawing:
    """Read a mask in a helper process, since the decoder of a damaged picture may crash or hang."""
    try:
        return run_isolated(read_mask, path, slide.size, slide.bounds)
    except SlideError as error:
        raise SlideError.of(error.problem, f"the mask {path.name}") from error


def read_unpacked(path: Path) -> bytes:
    """Return the contents of a file, which may be packed as .zip or .gz."""
    max_bytes = int(MAX_FILE_MB * 1e6)
    if path.stat().st_size > max_bytes:
        raise SlideError(f"{path.name} is over {MAX_FILE_MB} MB", EXPORT_WITHOUT_DETECTIONS)
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive, archive.open(only_member(archive, path)) as member:
            data = member.read(max_bytes + 1)
    elif suffix == ".gz":
        with gzip.open(path, "rb") as stream:
            data = stream.read(max_bytes + 1)
    else:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise SlideError(f"{path.name} unpacks to over {MAX_FILE_MB} MB", EXPORT_WITHOUT_DETECTIONS)
    return data


def only_member(archive: zipfile.ZipFile, path: Path) -> zipfile.ZipInfo:
    """Return the one file of outlines in a zip archive. Refuse an archive that has none, or several."""
    members = archive.infolist()
    candidates = [member for member in members if is_outline_file(PurePath(member.filename))]
    if len(candidates) != 1:
        contents = some([member.filename for member in candidates or members]) or "nothing"
        raise SlideError(
            f"{path.name} holds {contents}, and not one file of outlines", "unpack it, and name this slide's"
        )
    # Python unpacks the other methods without a bound.
    if candidates[0].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise SlideError(
            f"{path.name} is packed with a method other than deflate", "unpack it, and name the file in it"
        )
    return candidates[0]


def is_outline_file(name: PurePath) -> bool:
    return name.suffix.lower() in TEXT_SUFFIXES and not name.name.startswith(".")


def parse_drawing(path: Path, data: bytes) -> Drawing:
    """Parse a file with the parser that its contents call for. Its suffix plays no part."""
    first_byte = data[:1024].lstrip(LEADING_BYTES)[:1]
    if not first_byte:
        raise ValueError("it is empty")
    if first_byte in (b"[", b"{"):
        return GeoJson().read(json.loads(data))
    if first_byte != b"<":
        raise ValueError("it is neither GeoJSON nor XML")

    root = ElementTree.fromstring(data)
    if root.tag == "annotations" and root.find("ndpviewstate") is not None:
        raise unread_format_error(path, ".ndpa")
    if root.tag == "ASAP_Annotations":
        return Asap().read(root)
    if root.tag != "Annotations":
        raise ValueError(f"its root element is <{root.tag}>")
    if root.find(f".//{Halo.vertex_tag}") is not None:
        return Halo().read(root)
    return ImageScope().read(root)


def place_on_slide(drawing: Drawing, path: Path, slide: Slide) -> Drawing:
    """Return the drawing moved from its program's coordinates to the slide's level-0 pixels."""
    if drawing.program == ImageScope.program and slide.vendor == "leica":
        raise SlideError(
            f"{path.name} is ImageScope's, which places a Leica SCN slide otherwise than melapath does", DRAW_IN_QUPATH
        )
    if drawing.program == Halo.program and any(slide.bounds_origin):
        raise SlideError(
            f"{path.name} is HALO's, and where it counts from is unknown for a slide with an unscanned margin",
            DRAW_IN_QUPATH,
        )
    # QuPath counts from the corner of the scanned area.
    origin = slide.bounds_origin if drawing.program == GeoJson.program else (0, 0)
    factor, remark = scale_factor(drawing.mpp, path, slide)
    outlines = [
        replace(outline, shape=shapely.transform(outline.shape, lambda xy: xy * factor + origin))
        for outline in drawing.outlines
    ]
    return replace(drawing, outlines=outlines, remark=remarks(drawing.remark, remark))


def scale_factor(stated_mpp: float | None, path: Path, slide: Slide) -> tuple[float, str]:
    """Return the factor from the file's pixels to the slide's, and a remark if it is not 1.

    Outlines from a finer or coarser level of this scan fit it. Those from another scan have another origin too, and
    are refused.
    """
    if not stated_mpp:
        return 1, ""
    for slide_mpp in (slide.file_mpp, slide.mpp):
        if slide_mpp and math.isclose(stated_mpp, slide_mpp, rel_tol=SCALE_TOLERANCE):
            return 1, ""
    factor = stated_mpp / slide.mpp
    mismatch = f"{path.name} states {stated_mpp:.4g} µm per pixel, and the slide has {slide.mpp:.4g}"
    downsample = max(factor, 1 / factor)
    if not math.isclose(downsample, round(downsample), rel_tol=SCALE_TOLERANCE):
        raise SlideError(f"{mismatch}, so it was drawn on another scan", "draw it on this one, or correct the scale")
    return factor, f"{mismatch}, so the outlines were scaled by {factor:.3g}"
