"""Slides that a model was not fitted on."""

from dataclasses import replace
from typing import NamedTuple

from monai_apps.cohort.entry import SlideEntry

UNFITTED_SPLITS = ("calibration", "test")
"""The splits that no fold of an ensemble trains or validates on."""


class HeldOutSlide(NamedTuple):
    """A slide, and the fold of an ensemble that held it out. With None, the whole model scores it."""

    entry: SlideEntry
    fold: int | None


def without_outlines(entry: SlideEntry, has_tumornet: object) -> SlideEntry:
    """Return the slide as a hospital would have it: with no outlines, if a TumorNet can stand in for them."""
    return replace(entry, annotation=None) if has_tumornet else entry
