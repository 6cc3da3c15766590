"""Opens a file of outlines, whatever its format, and lays them on the slide."""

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
from monai_apps.outlines.formats import Asap, Drawing, GeoJson, Halo, ImageScope
from monai_apps.outlines.masks import MASK_SUFFIXES, read_mask
from monai_apps.outlines.strokes import joined
from monai_apps.slides.isolation import isolated
from monai_apps.slides.slide import Slide

MAX_FILE_MB = 100
EXPORT_AGAIN = "export it again from QuPath, ImageScope, ASAP or HALO"
WITHOUT_DETECTIONS = "export the annotations without detections"
TEXT_SUFFIXES = {".json", ".geojson", ".xml", ".annotations"}
UNREAD = {
    ".ndpa": (
        "NDP.view's outlines (NDPA), which count from the middle of the glass; "
        "import them into QuPath with an NDPA script, and export GeoJSON"
    ),
    ".qpdata": "QuPath's own data; open it there, and use File > Export objects as GeoJSON",
    ".qpproj": "a QuPath project; open it there, and use File > Export objects as GeoJSON",
}
# Programs write 0.25 for a scanner's 0.2527, and mean the same pixels.
SAME_SCALE = 0.03


def read_outlines(path: Path, slide: Slide | None = None, join: bool = True) -> Drawing:
    """In level-0 pixels of `slide`, with lines joined where they close."""
    suffix = path.suffix.lower()
    try:
        with path.open("rb"):
            if suffix in UNREAD:
                raise SlideError(f"{path.name} holds {UNREAD[suffix]}")
        if suffix in MASK_SUFFIXES:
            assert slide
            return read_mask_apart(path, slide)
        drawing = parsed(path, unpacked(path))
        drawing = replace(drawing, outlines=joined(drawing.outlines)) if join else drawing
    except DefusedXmlException as error:
        raise SlideError(f"{path.name} declares XML entities, which are not expanded; {EXPORT_AGAIN}") from error
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise SlideError(f"{path.name} cannot be unpacked ({error}); {EXPORT_AGAIN}") from error
    except (ParseError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RuntimeError) as error:
        cause = f"no {error}" if isinstance(error, KeyError) else error
        raise SlideError(f"{path.name} cannot be read as outlines ({cause}); {EXPORT_AGAIN}") from error
    except OSError as error:
        raise SlideError(f"{path}: {error.strerror}; check the path, which is relative to the manifest") from error
    return placed(drawing, path, slide) if slide else drawing


def read_mask_apart(path: Path, slide: Slide) -> Drawing:
    try:
        return isolated(read_mask, path, slide.size, slide.bounds)
    except SlideError as error:
        raise SlideError(f"the mask {path.name}: {error}") from error


def unpacked(path: Path) -> bytes:
    limit, suffix = int(MAX_FILE_MB * 1e6), path.suffix.lower()
    if path.stat().st_size > limit:
        raise SlideError(f"{path.name} is over {MAX_FILE_MB} MB; {WITHOUT_DETECTIONS}")
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive, archive.open(only_member(archive, path)) as file:
            data = file.read(limit + 1)
    else:
        with (gzip.open if suffix == ".gz" else open)(path, "rb") as file:
            data = file.read(limit + 1)
    if len(data) > limit:
        raise SlideError(f"{path.name} unpacks to over {MAX_FILE_MB} MB; {WITHOUT_DETECTIONS}")
    return data


def only_member(archive: zipfile.ZipFile, path: Path) -> zipfile.ZipInfo:
    names = {member: PurePath(member.filename) for member in archive.infolist()}
    found = [one for one, name in names.items() if name.suffix.lower() in TEXT_SUFFIXES and name.name[0] != "."]
    if len(found) != 1:
        held = some([member.filename for member in found or names]) or "nothing"
        raise SlideError(f"{path.name} holds {held}, and not one file of outlines; unpack it, and name this slide's")
    # Python unpacks the other kinds without a bound.
    if found[0].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise SlideError(f"{path.name} is packed with a method other than deflate; unpack it, and name the file in it")
    return found[0]


def parsed(path: Path, data: bytes) -> Drawing:
    start = data[:1024].lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n")[:1]
    if start in (b"[", b"{"):
        return GeoJson().read(json.loads(data))
    if start != b"<":
        raise ValueError("it is neither GeoJSON nor XML" if start else "it is empty")
    root = ElementTree.fromstring(data)
    if root.tag == "annotations" and root.find("ndpviewstate") is not None:
        raise SlideError(f"{path.name} holds {UNREAD['.ndpa']}")
    if root.tag not in ("Annotations", "ASAP_Annotations"):
        raise ValueError(f"its root element is <{root.tag}>")
    kind = Asap if root.tag == "ASAP_Annotations" else Halo if root.find(".//V") is not None else ImageScope
    return kind().read(root)


def placed(drawing: Drawing, path: Path, slide: Slide) -> Drawing:
    if drawing.program == ImageScope.program and slide.vendor == "leica":
        raise SlideError(
            f"{path.name} is ImageScope's, which places a Leica SCN slide otherwise than melapath does; "
            "draw the outlines in QuPath, and export GeoJSON"
        )
    if drawing.program == Halo.program and any(slide.bounds_origin):
        raise SlideError(
            f"{path.name} is HALO's, and where it counts from is unknown for a slide with an unscanned margin; "
            "draw the outlines in QuPath, and export GeoJSON"
        )
    origin = slide.bounds_origin if drawing.program == GeoJson.program else (0, 0)
    factor, remark = rescaling(drawing.mpp, path, slide)
    moved = [
        replace(one, shape=shapely.transform(one.shape, lambda xy: xy * factor + origin)) for one in drawing.outlines
    ]
    return replace(drawing, outlines=moved, remark=remarks(drawing.remark, remark))


def rescaling(stated: float | None, path: Path, slide: Slide) -> tuple[float, str]:
    """Outlines from a finer or coarser level of this scan fit it. Those from another scan have another origin too."""
    if not stated or any(own and math.isclose(stated, own, rel_tol=SAME_SCALE) for own in (slide.file_mpp, slide.mpp)):
        return 1, ""
    factor = stated / slide.mpp
    both = f"{path.name} states {stated:.4g} µm per pixel, and the slide has {slide.mpp:.4g}"
    times = max(factor, 1 / factor)
    if not math.isclose(times, round(times), rel_tol=SAME_SCALE):
        raise SlideError(f"{both}, so it was drawn on another scan; draw it on this one, or correct the scale")
    return factor, f"{both}, so the outlines were scaled by {factor:.3g}"
