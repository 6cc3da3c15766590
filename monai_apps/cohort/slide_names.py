"""Finds the row of a table that a slide's file is named after."""

import re
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from monai_apps.cohort.identity import TCGA_PATIENT, patient_from_name
from monai_apps.cohort.inputs import FEATURE_SUFFIXES
from monai_apps.slides.formats.containers import SLIDE_SUFFIXES

TCGA_SAMPLE = re.compile(
    TCGA_PATIENT.pattern + r"-(?P<type>\d\d)[A-Z]?(-\d\d[A-Z]?-(?P<slide>DX|TS|BS|MS))?", re.IGNORECASE
)
SAMPLE_BARCODE_LENGTH = len("TCGA-AB-1234-01")
NEXT_NUMBER = re.compile(r"[\W_]+(\d+)")
DATE_OR_MAGNIFICATION = re.compile(r"[\W_]+((19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d(?!\d)|\d+x(?![a-z\d]))")


class KeyMatch(NamedTuple):
    """The key that a slide's name has, or starts with."""

    key: str | None
    is_exact: bool = False
    """Whether the key is the whole name."""
    is_doubtful: bool = False
    """Whether the name goes on with a number that may make it another case's."""


class KeyIndex:
    """The rows of a table, by the names that a slide's file may have. Keys are in lower case."""

    def __init__(self, keys: pd.Series) -> None:
        names = keys.str.casefold().map(as_file_name)
        self.rows = {str(name): group.index for name, group in keys.groupby(names) if name}
        self.templates = {template_of(name) for name in self.rows}

    def find(self, slide: Path, slide_id: str) -> KeyMatch:
        """Return the key that is the slide's name, or else its longest start that ends a word, or else its barcode."""
        name = slide_id.casefold()
        for whole_name in (slide.name.casefold(), name):
            if whole_name in self.rows:
                return KeyMatch(whole_name, is_exact=True)

        word_ends = [separator.start() for separator in re.finditer(r"[\W_]", name)]
        candidates = [name[:end] for end in reversed(word_ends)]
        if sample := TCGA_SAMPLE.search(slide.name):
            candidates.append(sample.group()[:SAMPLE_BARCODE_LENGTH].casefold())
        patient_barcode = patient_from_name(slide).casefold()
        for key in (*candidates, patient_barcode):
            if key in self.rows:
                return KeyMatch(key, is_doubtful=not patient_barcode and self.may_be_another_case(key, name))
        return KeyMatch(None)

    def may_be_another_case(self, key: str, name: str) -> bool:
        """Return whether the number that follows `key` in `name` may be part of a case's number.

        007-2 is a second slide of 007. But 21-1003 is no slide of 21, and nor is 21-3 where a row is 21-4.
        """
        rest = name.removeprefix(key)
        number = NEXT_NUMBER.match(rest)
        if not number or DATE_OR_MAGNIFICATION.match(rest):
            return False
        # A key that ends in two digits or fewer may be a year, so only one digit after it can count slides.
        final_digits = len(key) - len(key.rstrip("0123456789"))
        max_slide_number = 99 if final_digits > 2 else 9
        return int(number[1]) > max_slide_number or template_of(key + number[0]) in self.templates


def as_file_name(key: str) -> str:
    """Return a key as the name of a slide. A table may give the slide's path, or the file of its features."""
    path = Path(key.replace("\\", "/"))
    if path.suffix in FEATURE_SUFFIXES:
        return path.stem
    if path.suffix in SLIDE_SUFFIXES:
        return path.name
    return key


def template_of(name: str) -> str:
    """Return a name with 9 for each number and - for each separator, so that h21_1003 and h22-7 are both h9-9."""
    without_numbers = re.sub(r"\d+", "9", name)
    return re.sub(r"[\W_]+", "-", without_numbers)
