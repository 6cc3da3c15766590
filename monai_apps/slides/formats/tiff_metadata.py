"""A TIFF image's name, scale and colour order: from OME-XML, ImageJ's or Aperio's description, or the tags."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree
from tifffile import TiffFile, TiffPage, TiffPageSeries

from monai_apps.base.errors import SlideError
from monai_apps.slides.formats.header import StatedScale

MICRONS = {"pm": 1e-6, "å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "in": 25_400, "inch": 25_400}
MICRONS |= dict.fromkeys(["μm", "um", "\\u00b5m", "micron", "microns", "micrometer"], 1)
RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
NO_UNIT = 1
PRIMARIES = {"red": 0xFF0000, "green": 0x00FF00, "blue": 0x0000FF}


@dataclass(frozen=True)
class Facts:
    name: str
    scale: StatedScale
    own_scale: bool = False
    """Whether the scale is said of this very image. Tags are often copied from page to page."""
    rgb_order: tuple[int, ...] = ()
    """The channels that hold red, green and blue, if the file says."""


def microns(value: str | float | None, unit: str) -> float | None:
    try:
        length = float(str(value).replace(",", ".")) * MICRONS[unit.casefold()]
    except (KeyError, ValueError):
        return None
    return length if length > 0 else None


def tagged_scale(page: TiffPage, unit: str | None) -> StatedScale:
    """`unit` is ImageJ's, which converters copy along with the description."""
    unit = unit if unit and page.resolutionunit == NO_UNIT else RESOLUTION_UNITS.get(page.resolutionunit, "")
    ratios = [page.tags.valueof(f"{axis}Resolution", (0, 1)) for axis in "XY"]
    # One pixel to the inch is what writers put when they know nothing.
    x, y = (microns(per / px, unit) if px and (px, unit) != (per, "inch") else None for px, per in ratios)
    return StatedScale(x, y)


def aperio_scale(description: str) -> StatedScale | None:
    stated = dict(re.findall(r"\|(MPP|AppMag) = ([\d.,]+)", description))
    mpp = microns(stated.get("MPP"), "um")
    return StatedScale(mpp, mpp, microns(stated.get("AppMag"), "um") or 0) if mpp else None


def ome_root(tiff: TiffFile) -> Element:
    try:
        return ElementTree.fromstring(tiff.ome_metadata or "<OME/>")
    except (ParseError, ValueError) as error:
        raise SlideError(f"its OME-XML is damaged ({error})", "convert or export it again") from error


def metadata_file(tiff: TiffFile) -> str:
    """The other file that describes this one, if there is one."""
    return next((part.get("MetadataFile", "") for part in ome_root(tiff).iterfind("{*}BinaryOnly")), "")


def rgb_order(channels: list[Element]) -> tuple[int, ...]:
    def holds(channel: Element, name: str) -> bool:
        if (own := channel.get("Name", "").casefold()) in (*PRIMARIES, *"rgb"):
            return own[0] == name[0]
        return int(channel.get("Color", -1)) >> 8 & 0xFFFFFF == PRIMARIES[name]

    found = [[number for number, channel in enumerate(channels) if holds(channel, name)] for name in PRIMARIES]
    return tuple(own[0] for own in found) if all(len(own) == 1 for own in found) else ()


def ome_facts(series: TiffPageSeries, images: Iterator[Element], tagged: Facts) -> Facts:
    """`images` is used up in step, since tifffile passes over those that have no pixels."""
    size = [str(series.keyframe.imagewidth), str(series.keyframe.imagelength)]
    for image in images:
        for pixels in image.iterfind("{*}Pixels"):
            name = image.get("Name", "")
            if [pixels.get(f"Size{axis}") for axis in "XY"] == size and name in ("", series.name):
                x, y = (microns(pixels.get(f"PhysicalSize{n}"), pixels.get(f"PhysicalSize{n}Unit", "um")) for n in "XY")
                scale = StatedScale(x, y) if x or y else tagged.scale
                return Facts(name, scale, bool(x or y), rgb_order(pixels.findall("{*}Channel")))
    return tagged


def facts_of(tiff: TiffFile) -> Iterator[tuple[TiffPageSeries, Facts]]:
    """Every series at every resolution that tifffile finds."""
    images, description = ome_root(tiff).iterfind("{*}Image"), tiff.pages.first.description
    unit = (tiff.imagej_metadata or {}).get("unit")
    for series in tiff.series:
        order: tuple[int, ...] = ()
        for level in series.levels:
            page = level.keyframe
            title = page.description.strip().rpartition("\n")[2] if series.kind in ("generic", "uniform") else ""
            facts = Facts(title if len(title) < 40 else "", tagged_scale(page, unit), rgb_order=order)
            if level is series and series.kind == "ome":
                order = (facts := ome_facts(series, images, facts)).rgb_order
            elif level is series and series.kind in ("qpi", "shaped"):
                facts = replace(facts, name=series.name)
            elif page.index == 0 and description.startswith("Aperio"):
                facts = replace(facts, scale=aperio_scale(description) or facts.scale)
            yield level, facts
