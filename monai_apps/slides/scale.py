"""A slide's microns per pixel: stated and plausible, or refused."""

import math

from monai_apps.base.errors import SlideError
from monai_apps.slides.formats.header import StatedScale

OVERRIDE = "give the true µm per pixel in a manifest's mpp column"
FIX = f"{OVERRIDE}, or with --mpp, which serves only slides with no usable scale"
# Light microscopes stop near 0.1; from 40 on lie the 72 to 600 dpi that image editors write by default.
PLAUSIBLE_MPP = (0.08, 40.0)
# mpp x objective power is near 10, and 4.6 on scanners that call 0.23 µm "20x". A tenfold error falls outside.
PLAUSIBLE_MPP_TIMES_POWER = (3.0, 25.0)
MAX_ANISOTROPY = 0.02


def resolve_mpp(stated: StatedScale, override: float | None, fallback: float | None) -> float:
    """`override` is about this one slide. `fallback` is about a batch, so the file's own scale comes before it."""
    if override is not None:
        return plausible(override)
    try:
        return usable_mpp(stated)
    except SlideError:
        if fallback is None:
            raise
    return plausible(fallback)


def plausible(given: float) -> float:
    low, high = PLAUSIBLE_MPP
    if not low <= given <= high:
        raise SlideError(f"an mpp of {given:g} is outside {low:g} to {high:g} µm per pixel", "correct it")
    return given


def usable_mpp(stated: StatedScale) -> float:
    low, high = PLAUSIBLE_MPP
    x, y, power = stated.x, stated.y, stated.power
    if x is None or y is None:
        one = "the file states its scale in one direction only"
        only = f"the file states a {power:g}x objective, but no µm per pixel" if power else stated.absence
        raise SlideError(f"{one if x or y else only}", FIX)
    if not low <= x <= high:
        raise SlideError(f"the file states {x:.4g} µm per pixel, which no scanner gives", FIX)
    if not math.isclose(x, y, rel_tol=MAX_ANISOTROPY):
        raise SlideError(f"the file states pixels of {x:.4g} by {y:.4g} µm, which are not square", FIX)
    if power and not PLAUSIBLE_MPP_TIMES_POWER[0] <= x * power <= PLAUSIBLE_MPP_TIMES_POWER[1]:
        raise SlideError(f"the file states {x:.4g} µm per pixel and a {power:g}x objective, which disagree", FIX)
    return x
