"""A TIFF image's name, scale and colour order, from OME-XML, ImageJ's or Aperio's description, or the tags."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree
from tifffile import RESUNIT, TiffFile, TiffPage, TiffPageSeries

from monai_apps.base.errors import SlideError
from monai_apps.slides.formats.header import StatedScale

MICRONS_PER_UNIT = {
    "pm": 1e-6,
    "å": 1e-4,
    "nm": 1e-3,
    **dict.fromkeys(["μm", "um", "\\u00b5m", "micron", "microns", "micrometer"], 1),
    "mm": 1e3,
    "cm": 1e4,
    "m": 1e6,
    "in": 25_400,
    "inch": 25_400,
}
# By the value of the ResolutionUnit tag.
RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
PRIMARY_COLOURS = {"red": 0xFF0000, "green": 0x00FF00, "blue": 0x0000FF}
# A last line of a description that is this long is no name.
LONG_LINE = 40


@dataclass(frozen=True, kw_only=True)
class ImageMetadata:
    """What a TIFF says of one of its images."""

    name: str
    scale: StatedScale
    scale_is_specific: bool = False
    """Whether the scale is said of this very image. Tags are often copied from page to page."""
    rgb_order: tuple[int, ...] = ()
    """The channels that hold red, green and blue, if the file says."""


def series_with_metadata(tiff: TiffFile) -> Iterator[tuple[TiffPageSeries, ImageMetadata]]:
    """Yield every series that tifffile finds, at each of its resolutions, with what the file says of it."""
    ome_images = read_ome_xml(tiff).iterfind("{*}Image")
    description = tiff.pages.first.description
    imagej_unit = (tiff.imagej_metadata or {}).get("unit")
    for series in tiff.series:
        rgb_order: tuple[int, ...] = ()  # The coarser levels keep the order of the finest.
        for level in series.levels:
            page = level.keyframe
            metadata = ImageMetadata(
                name=name_from_description(page) if series.kind in ("generic", "uniform") else "",
                scale=scale_from_tags(page, imagej_unit),
                rgb_order=rgb_order,
            )
            is_finest = level is series
            if is_finest and series.kind == "ome":
                metadata = metadata_from_ome(series, ome_images, fallback=metadata)
                rgb_order = metadata.rgb_order
            elif is_finest and series.kind in ("qpi", "shaped"):
                metadata = replace(metadata, name=series.name)
            elif page.index == 0 and description.startswith("Aperio"):
                metadata = replace(metadata, scale=scale_from_aperio(description) or metadata.scale)
            yield level, metadata


def to_microns(value: str | float | None, unit: str) -> float | None:
    """Return a length in microns. Return None unless it is a positive number in a known unit."""
    try:
        length = float(str(value).replace(",", ".")) * MICRONS_PER_UNIT[unit.casefold()]
    except (KeyError, ValueError):
        return None
    return length if length > 0 else None


def name_from_description(page: TiffPage) -> str:
    last_line = page.description.strip().rpartition("\n")[2]
    return last_line if len(last_line) < LONG_LINE else ""


def scale_from_tags(page: TiffPage, imagej_unit: str | None) -> StatedScale:
    """Return the scale that a page's resolution tags give.

    ImageJ's unit counts only where the tags have none, since converters copy it along with the description.
    """
    if imagej_unit and page.resolutionunit == RESUNIT.NONE:
        unit = imagej_unit
    else:
        unit = RESOLUTION_UNITS.get(page.resolutionunit, "")

    def mpp(tag: str) -> float | None:
        pixels, length = page.tags.valueof(tag, (0, 1))
        # One pixel to the inch is what writers put when they know nothing.
        if not pixels or (unit == "inch" and pixels == length):
            return None
        return to_microns(length / pixels, unit)

    return StatedScale(x=mpp("XResolution"), y=mpp("YResolution"))


def scale_from_aperio(description: str) -> StatedScale | None:
    fields = dict(re.findall(r"\|(MPP|AppMag) = ([\d.,]+)", description))
    mpp = to_microns(fields.get("MPP"), "um")
    if not mpp:
        return None
    power = to_microns(fields.get("AppMag"), "um")  # It is no length, but it is written in the same way.
    return StatedScale(x=mpp, y=mpp, power=power or 0)


def read_ome_xml(tiff: TiffFile) -> Element:
    """Return the root of a file's OME-XML. It is empty if the file has none."""
    try:
        return ElementTree.fromstring(tiff.ome_metadata or "<OME/>")
    except (ParseError, ValueError) as error:
        raise SlideError(f"its OME-XML is damaged ({error})", "convert or export it again") from error


def companion_file(tiff: TiffFile) -> str:
    """Return the name of the other file that describes this one, if there is one."""
    reference = read_ome_xml(tiff).find("{*}BinaryOnly")
    return "" if reference is None else reference.get("MetadataFile", "")


def metadata_from_ome(series: TiffPageSeries, ome_images: Iterator[Element], fallback: ImageMetadata) -> ImageMetadata:
    """Return the metadata of the next OME image that has the series' size and name.

    `ome_images` is used up in step with the series, since tifffile passes over the images that have no pixels.
    """
    size = (str(series.keyframe.imagewidth), str(series.keyframe.imagelength))
    for image in ome_images:
        name = image.get("Name", "")
        for pixels in image.iterfind("{*}Pixels"):
            if (pixels.get("SizeX"), pixels.get("SizeY")) != size or name not in ("", series.name):
                continue
            x = to_microns(pixels.get("PhysicalSizeX"), pixels.get("PhysicalSizeXUnit", "um"))
            y = to_microns(pixels.get("PhysicalSizeY"), pixels.get("PhysicalSizeYUnit", "um"))
            states_scale = bool(x or y)
            return ImageMetadata(
                name=name,
                scale=StatedScale(x=x, y=y) if states_scale else fallback.scale,
                scale_is_specific=states_scale,
                rgb_order=find_rgb_order(pixels.findall("{*}Channel")),
            )
    return fallback


def find_rgb_order(channels: list[Element]) -> tuple[int, ...]:
    """Return the numbers of the red, green and blue channels, or nothing unless there is exactly one of each."""
    order = []
    for colour in PRIMARY_COLOURS:
        numbers = [number for number, channel in enumerate(channels) if holds_colour(channel, colour)]
        if len(numbers) != 1:
            return ()
        order.append(numbers[0])
    return tuple(order)


def holds_colour(channel: Element, colour: str) -> bool:
    """Return whether an OME channel holds a primary colour, by its name or else by the colour it is shown in."""
    name = channel.get("Name", "").casefold()
    if name in PRIMARY_COLOURS or name in ("r", "g", "b"):
        return name[0] == colour[0]
    rgba = int(channel.get("Color", -1))
    return (rgba >> 8) & 0xFFFFFF == PRIMARY_COLOURS[colour]
