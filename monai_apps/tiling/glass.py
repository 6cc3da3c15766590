"""The colour of a slide's own glass. Old mounting medium is yellow, and some scanners leave it grey."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from monai_apps.base.errors import SlideError
from monai_apps.tiling.stain import STANDARD_GLASS

Colour = tuple[int, ...]
WORKING_PX = 400
# Between neighbours in the overview, and around a colour, in grey levels.
FLAT, ALIKE = 4, 8
# Glass that is as bright and as plain as this suits the papers' rule.
WHITE_FROM, WHITE_TINT = 230, 8
# A stronger tint is pen, unless it is yellow.
DARKEST, MAX_TINT, MAX_YELLOW = 140, 25, 70
MIN_SHARE, MAX_COLOURS = 0.01, 4
# Tissue is pink, and can be even; glass is taken to be pink only if it is faint and most of the slide's edge.
PINK, MAX_PINK_TINT = 4, 20
# What white becomes when YCbCr is read as RGB, and RGB as YCbCr.
MISREAD_WHITES = np.array([(243, 128, 128), (255, 121, 255)])
MISREAD_WITHIN, MISREAD_SHARE = 16, 0.3


def is_white(colour: np.ndarray) -> bool:
    return bool(colour.min() >= WHITE_FROM and np.ptp(colour) < WHITE_TINT)


@dataclass(frozen=True)
class Glass:
    """The default is white, and changes nothing."""

    colour: Colour | None = None
    """That of most glass around the tissue, unless it is white."""
    patches: tuple[Colour, ...] = ()
    """Those of other tinted glass, as where the medium has yellowed from the coverslip's edge."""

    def whitened(self, pixels: np.ndarray) -> np.ndarray:
        """As they would be on white glass. They are only judged so: networks see them as scanned."""
        balanced = pixels
        if self.colour:
            table = np.outer(max(STANDARD_GLASS, min(self.colour)) / np.array(self.colour), np.arange(256))
            balanced = np.asarray(Image.fromarray(pixels).point(table.round().clip(0, 255).ravel().tolist()))
        for patch in self.patches:
            alike = (np.abs(pixels - np.array(patch, np.int16)) <= ALIKE).all(-1, keepdims=True)
            balanced = np.where(alike, np.uint8(STANDARD_GLASS), balanced)
        return balanced


def around(values: np.ndarray, reach: int = 1) -> np.ndarray:
    """The greatest among each pixel's neighbours."""
    for _ in range(reach):
        edged = np.pad(values, 1, "edge")
        rows = np.maximum(np.maximum(edged[:-2], edged[1:-1]), edged[2:])
        values = np.maximum(np.maximum(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])
    return values


def even_colours(small: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The colours of the large even areas, each with its area."""
    planes = np.moveaxis(small, -1, 0).copy()  # NumPy is slow along a last axis of three.
    left = np.all([around(plane) + around(-plane) <= FLAT for plane in planes], 0)
    found: list[tuple[np.ndarray, np.ndarray]] = []
    while left.mean() >= MIN_SHARE and len(found) < MAX_COLOURS:
        even = small[left]
        bins = (even // ALIKE) @ (1024, 32, 1)
        colour = np.median(even[bins == np.bincount(bins).argmax()], 0)
        area = left & (np.abs(planes - colour[:, None, None].astype(np.float32)) <= ALIKE).all(0)
        if area.mean() < MIN_SHARE:
            break
        found.append((np.median(small[area], 0), area))
        left &= ~area
    return found


def edge_share(area: np.ndarray) -> float:
    return float(np.concatenate([area[0], area[-1], area[:, 0], area[:, -1]]).mean())


def scanned_part(small: np.ndarray) -> tuple[slice, ...]:
    """Within any margin of pure white, and clear of its edge."""
    places = np.nonzero(np.any([plane < 254 for plane in np.moveaxis(small, -1, 0)], 0))
    inside = len(places[0]) and min(map(np.ptp, places)) > 8
    return tuple(slice(own.min() + 3, own.max() - 2) for own in places) if inside else np.s_[:, :]


def find_glass(overview: np.ndarray) -> Glass:
    small = np.asarray(Image.fromarray(overview).reduce(max(2, max(overview.shape) // WORKING_PX)), np.int16)
    kinds, scanned = [], scanned_part(small)
    for colour, area in even_colours(small):
        on_edge = max(edge_share(area), edge_share(area[scanned]))
        if on_edge > MISREAD_SHARE and np.abs(MISREAD_WHITES - colour).max(1).min() <= MISREAD_WITHIN:
            raise SlideError(
                "its glass is pink, as when a file's header names another colour space than its pixels have",
                "convert or export the slide again",
            )
        pink = min(colour[0], colour[2]) - colour[1] >= PINK
        yellow = colour[0] >= colour[1] >= (colour[0] + colour[2]) / 2 - PINK
        tinted = np.ptp(colour) <= (MAX_PINK_TINT if pink else MAX_YELLOW if yellow else MAX_TINT) and (
            on_edge > 0.5 or not pink
        )
        if is_white(colour) or (tinted and colour.min() >= DARKEST):
            kinds.append((colour, area))
    if all(is_white(colour) for colour, _ in kinds):
        return Glass()
    stained = ~around(np.any([area for _, area in kinds], 0), 2)
    near = around(stained, 8)
    own, *others = (colour for colour, area in sorted(kinds, key=lambda k: (-(k[1] & near).sum(), -k[1].sum())))
    tints = [tuple(colour.round().astype(int).tolist()) for colour in (own, *others) if not is_white(colour)]
    return Glass(None, tuple(tints)) if is_white(own) else Glass(tints[0], tuple(tints[1:]))
