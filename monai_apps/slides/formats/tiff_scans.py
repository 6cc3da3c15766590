"""Tells which of a TIFF's images are scans, which are their levels, and which only show the glass slide."""

import re
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from monai_apps.slides.formats.decoders import CorruptPixels
from monai_apps.slides.formats.tiff_images import TiffImage

NAME_OF_NO_SCAN = re.compile(r"(?i)(^|[\W_])(label|macro|overview|thumbnail|preview)([ _]image| \d+x\d+)?\W*$")
# An image is an overview if its pixels are wider than this many microns, and this many times wider than a scan's.
OVERVIEW_MPP = 2.0
OVERVIEW_RATIO = 3
# So is one that is no longer than this, and lacks the scale or the tiles that a scan beside it has.
OVERVIEW_PX = 2048
# An unmarked level is at least this many times smaller than its scan.
MIN_SHRINK = 1.2
# An unmarked level is compared with its scan in this many windows of this side.
WINDOW_COUNT = 16
WINDOW_PX = 32
# Two windows are unlike if they differ by more grey levels than this.
MAX_DIFFERENCE = 20


@dataclass(eq=False)
class Scan:
    """An image at its full size, with the smaller copies that make up its pyramid."""

    image: TiffImage
    levels: list[TiffImage] = field(default_factory=list)


def group_into_scans(images: list[TiffImage]) -> list[Scan]:
    """Return the scans in the file's order. An image that could be a level of several joins the one that it follows."""
    candidates = [image for image in images if not NAME_OF_NO_SCAN.search(image.metadata.name)] or images
    largest_first = sorted(candidates, key=lambda image: (len(image.position), -np.prod(image.size)))
    scans: list[Scan] = []
    for image in largest_first:
        possible_scans = [scan for scan in scans if is_level_of(image, scan.image)]
        if possible_scans:
            earlier_scans = [scan for scan in possible_scans if scan.image.position <= image.position]
            nearest = max(earlier_scans or possible_scans, key=lambda scan: scan.image.position)
            nearest.levels.append(image)
        elif not image.is_subifd:
            scans.append(Scan(image))
    return sorted(scans, key=lambda scan: scan.image.position)


def is_level_of(image: TiffImage, full: TiffImage) -> bool:
    """Return whether an image is a smaller copy of `full`. `tiling.level_check` later compares their pixels."""
    shrink = max(full.size) / max(image.size)
    has_same_shape = np.abs(np.divide(full.size, shrink) - image.size).max() < 2
    is_marked_as_level = image.is_reduced and (has_same_shape or image.may_be_padded.all())
    if image.is_subifd or is_marked_as_level:
        return shrink > 1
    if spacing_ratio(image, full):
        return True
    return bool(shrink >= MIN_SHRINK and has_same_shape and shows_same_picture(image, full))


def spacing_ratio(image: TiffImage, full: TiffImage) -> float | None:
    """Return how many times coarser than `full` an image is stated to be, if that fits its size, padded or not.

    Many writers repeat the full image's resolution on every level.
    """
    mpp = image.metadata.scale.x
    full_mpp = full.metadata.scale.x
    if not mpp or not full_mpp:
        return None
    ratio = mpp / full_mpp
    slack_px = np.where(image.may_be_padded, image.first_page.segment_size, 1.5)
    fits = np.abs(np.divide(full.size, ratio) - image.size) < slack_px
    return ratio if ratio >= MIN_SHRINK and fits.all() else None


def shows_same_picture(image: TiffImage, full: TiffImage) -> bool:
    """Compare two images' pixels. Nothing else tells an unmarked level from a smaller scene of the same shape."""
    side = min(WINDOW_PX, *image.size)
    shrink = np.divide(full.size, image.size)
    corners = np.random.default_rng(0).integers(np.subtract(image.size, side - 1), size=(WINDOW_COUNT, 2))
    unlike_count = 0
    for x, y in corners:
        window = np.array([x, y, side, side])
        window_in_full = (window * np.tile(shrink, 2)).astype(int)
        try:
            difference = quadrant_colours(image, window) - quadrant_colours(full, window_in_full)
        except CorruptPixels:
            continue
        if np.abs(difference).mean() > MAX_DIFFERENCE:
            unlike_count += 1
    return unlike_count < 2


def quadrant_colours(image: TiffImage, window: np.ndarray) -> np.ndarray:
    """Return the mean colour of each quarter of a window, which is (x, y, width, height)."""
    pixels = image.planes[0].read(*window.tolist())
    return np.asarray(Image.fromarray(pixels).resize((2, 2), Image.Resampling.BOX), int)


def is_overview(image: TiffImage, scans: list[Scan]) -> bool:
    """Return whether an image that has passed for a scan is only an overview, beside the file's other scans."""
    others = [scan.image for scan in scans]
    if image.is_reduced and not all(other.is_reduced for other in others):
        return True
    if image.mpp and image.mpp > OVERVIEW_MPP:
        return any(other.mpp and image.mpp >= OVERVIEW_RATIO * other.mpp for other in others)
    if max(image.size) > OVERVIEW_PX:
        return False
    if not image.mpp and any(other.mpp for other in others):
        return True
    return not image.is_tiled and not image.metadata.scale_is_specific and any(other.is_tiled for other in others)
