"""Finds the colour of a slide's glass. Old mounting medium is yellow, and some scanners leave the glass grey.

Glass is a large, even area of a bright and weak colour. Colours and their differences are in grey levels, and a
colour's tint is the difference between its brightest and its darkest channel.
"""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from monai_apps.base.errors import SlideError

Colour = tuple[int, ...]
# The grey that tinted glass is raised to.
WHITE_GLASS = 243
# Glass is looked for on a picture of about this long side.
WORKING_PX = 400
# A pixel is even if its neighbours span no more than this.
MAX_EVEN_RANGE = 4
# Two colours are alike if no channel differs by more than this.
MAX_ALIKE_GAP = 8
# The least share of the picture that an even area covers, and the most such areas that are looked for.
MIN_AREA_SHARE = 0.01
MAX_AREAS = 4
# Glass that is this bright, with a weaker tint than this, suits the papers' rule for background as it is.
MIN_WHITE = 230
WHITE_TINT_BELOW = 8
DARKEST_GLASS = 140
# A stronger tint is pen, unless it is yellow.
MAX_TINT = 25
MAX_YELLOW_TINT = 70
# A colour is pink if its green is this much below its red and its blue.
PINK_MARGIN = 4
# Tissue is pink, and can be even. Glass is taken to be pink only if it is faint and most of the slide's edge.
MAX_PINK_TINT = 20
MIN_PINK_EDGE_SHARE = 0.5
# What white becomes when YCbCr is read as RGB, and RGB as YCbCr.
MISREAD_WHITES = np.array([(243, 128, 128), (255, 121, 255)])
# A slide is misread if a colour this near to one of those covers this share of its edge.
MISREAD_WITHIN = 16
MISREAD_EDGE_SHARE = 0.3


@dataclass(frozen=True)
class Glass:
    """The tints of a slide's glass. The default is white glass, which changes nothing."""

    colour: Colour | None = None
    """The colour of most of the glass around the tissue, unless it is white."""
    other_colours: tuple[Colour, ...] = ()
    """The colours of other tinted glass, as where the medium has yellowed from the coverslip's edge."""

    def whiten(self, pixels: np.ndarray) -> np.ndarray:
        """Return pixels as they would be on white glass. They are only judged so: networks see them as scanned."""
        whitened = pixels
        if self.colour:
            gains = max(WHITE_GLASS, min(self.colour)) / np.array(self.colour)
            lookup = np.outer(gains, np.arange(256)).round().clip(0, 255)
            whitened = np.asarray(Image.fromarray(pixels).point(lookup.ravel().tolist()))
        for colour in self.other_colours:
            alike = (np.abs(pixels - np.array(colour, np.int16)) <= MAX_ALIKE_GAP).all(axis=-1, keepdims=True)
            whitened = np.where(alike, np.uint8(WHITE_GLASS), whitened)
        return whitened


@dataclass(frozen=True)
class EvenArea:
    """A large part of the picture that has one colour."""

    colour: np.ndarray
    mask: np.ndarray


def find_glass(overview: np.ndarray) -> Glass:
    """Return the glass of a slide's overview. Raise `SlideError` if it shows that the colours were misread."""
    shrink = max(2, max(overview.shape) // WORKING_PX)
    picture = np.asarray(Image.fromarray(overview).reduce(shrink), np.int16)
    scanned = scanned_part(picture)
    glass_areas = []
    for area in find_even_areas(picture):
        share_of_edge = max(edge_share(area.mask), edge_share(area.mask[scanned]))
        if share_of_edge > MISREAD_EDGE_SHARE and is_misread_white(area.colour):
            raise SlideError(
                "its glass is pink, as when a file's header names another colour space than its pixels have",
                "convert or export the slide again",
            )
        if is_white(area.colour) or is_tinted_glass(area.colour, share_of_edge):
            glass_areas.append(area)
    if all(is_white(area.colour) for area in glass_areas):
        return Glass()

    main_area, *other_areas = sort_by_contact_with_tissue(glass_areas)
    other_colours = tuple(round_colour(area.colour) for area in other_areas if not is_white(area.colour))
    main_colour = None if is_white(main_area.colour) else round_colour(main_area.colour)
    return Glass(main_colour, other_colours)


def find_even_areas(picture: np.ndarray) -> list[EvenArea]:
    """Return the large even areas of an int16 picture, starting with the commonest colour."""
    channels = np.moveaxis(picture, -1, 0).copy()  # NumPy is slow along a last axis of three.
    local_ranges = [dilate(channel) + dilate(-channel) for channel in channels]  # The maximum less the minimum.
    unassigned = np.all([local_range <= MAX_EVEN_RANGE for local_range in local_ranges], axis=0)
    areas: list[EvenArea] = []
    while unassigned.mean() >= MIN_AREA_SHARE and len(areas) < MAX_AREAS:
        colour = commonest_colour(picture[unassigned])
        gaps = np.abs(channels - colour[:, None, None].astype(np.float32))
        mask = unassigned & (gaps <= MAX_ALIKE_GAP).all(axis=0)
        if mask.mean() < MIN_AREA_SHARE:
            break
        areas.append(EvenArea(colour=np.median(picture[mask], axis=0), mask=mask))
        unassigned &= ~mask
    return areas


def commonest_colour(colours: np.ndarray) -> np.ndarray:
    """Return the median colour of the fullest bin, with 32 bins along each channel."""
    bins = (colours // MAX_ALIKE_GAP) @ (32 * 32, 32, 1)
    return np.median(colours[bins == np.bincount(bins).argmax()], axis=0)


def sort_by_contact_with_tissue(glass_areas: list[EvenArea]) -> list[EvenArea]:
    """Put first the area that has the most pixels near tissue and, among equals, the largest."""
    all_glass = np.any([area.mask for area in glass_areas], axis=0)
    tissue = ~dilate(all_glass, reach=2)
    near_tissue = dilate(tissue, reach=8)
    return sorted(glass_areas, key=lambda area: (-(area.mask & near_tissue).sum(), -area.mask.sum()))


def is_white(colour: np.ndarray) -> bool:
    return bool(colour.min() >= MIN_WHITE and np.ptp(colour) < WHITE_TINT_BELOW)


def is_tinted_glass(colour: np.ndarray, share_of_edge: float) -> bool:
    """Return whether an even colour is glass, and not pen or tissue, given how much of the slide's edge it covers."""
    if colour.min() < DARKEST_GLASS:
        return False
    red, green, blue = colour
    tint = np.ptp(colour)
    is_pink = min(red, blue) - green >= PINK_MARGIN
    if is_pink:
        return tint <= MAX_PINK_TINT and share_of_edge > MIN_PINK_EDGE_SHARE
    is_yellow = red >= green >= (red + blue) / 2 - PINK_MARGIN
    return tint <= (MAX_YELLOW_TINT if is_yellow else MAX_TINT)


def is_misread_white(colour: np.ndarray) -> bool:
    return np.abs(MISREAD_WHITES - colour).max(axis=1).min() <= MISREAD_WITHIN


def round_colour(colour: np.ndarray) -> Colour:
    return tuple(colour.round().astype(int).tolist())


def scanned_part(picture: np.ndarray) -> tuple[slice, slice]:
    """Return the rows and columns that lie within any margin of pure white, and a few pixels clear of its edge."""
    not_white = np.any([channel < 254 for channel in np.moveaxis(picture, -1, 0)], axis=0)
    rows, cols = np.nonzero(not_white)
    if len(rows) == 0 or min(np.ptp(rows), np.ptp(cols)) <= 8:  # Too little would be left.
        return slice(None), slice(None)
    return slice(rows.min() + 3, rows.max() - 2), slice(cols.min() + 3, cols.max() - 2)


def edge_share(mask: np.ndarray) -> float:
    """Return the share of the picture's four edges that a mask covers."""
    return float(np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean())


def dilate(values: np.ndarray, reach: int = 1) -> np.ndarray:
    """Return the greatest value within `reach` pixels of each pixel."""
    for _ in range(reach):
        padded = np.pad(values, 1, mode="edge")
        vertical = np.maximum(np.maximum(padded[:-2], padded[1:-1]), padded[2:])
        values = np.maximum(np.maximum(vertical[:, :-2], vertical[:, 1:-1]), vertical[:, 2:])
    return values
