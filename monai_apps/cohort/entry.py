"""One slide of a cohort, with all that its manifest says of it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from monai_apps.base.digests import digest, file_digest, file_stamp, file_version
from monai_apps.base.errors import NoCall, Problem, SlideError
from monai_apps.cohort.tables import MAX_ROWS
from monai_apps.slides.reader import open_slide, scan_digest
from monai_apps.slides.slide import Slide, file_stamps
from monai_apps.tasks.task import Label, Task
from monai_apps.tiling.survey import Survey

NPY_HEADER_BYTES = 128


@dataclass(frozen=True, kw_only=True)
class SlideEntry:
    """A row of a manifest, or a slide that was found in a folder."""

    slide: Path
    """The slide's file or, if only features are given, their file."""
    slide_id: str
    features: Path | None = None
    patient: str = ""
    annotation: Path | None = None
    tumor_label: str | None = None
    mpp: float | None = None
    """The manifest's scale, which overrides the file's."""
    fallback_mpp: float | None = None
    """The command's scale, which serves a file that has no usable one."""
    scene: int | None = None
    """Which of a file's scenes to read, counted from 1."""
    split: str = ""
    site: str = ""
    ihc_slide: Path | None = None
    ihc_annotation: Path | None = None
    nuclei: Path | None = None
    labels: dict[str, Label] = field(default_factory=dict)
    """The labels that are known, by the names of their tasks."""
    covariates: dict[str, str] = field(default_factory=dict)
    """The manifest's other columns."""
    row: int | None = None
    manifest: Path | None = field(default=None, compare=False)
    set_aside: Problem | None = None
    """Why a file that was found in a folder is not scored."""
    stated: frozenset[str] = frozenset({"slide"})
    """What a person has stated: the manifest's columns, or only the file. It is empty for a file found in a folder."""

    @property
    def where(self) -> str:
        """The row or the file, for a message."""
        return str(self.slide) if self.row is None else f"row {self.row}"

    @property
    def patient_or_slide(self) -> str:
        """The unit in statistics, where a slide with no patient is a patient of its own."""
        return self.patient or f"slide {self.slide_id}"

    @property
    def clinical_values(self) -> dict[str, str]:
        """The columns that a fused model may use."""
        return self.covariates | {"site": self.site}

    def has_label(self, task: Task) -> bool:
        return task.is_labelled(self)

    def label(self, task: Task) -> Any:
        """Return the label as the task's loss takes it: for classes, the number of the class."""
        return task.encode(self.labels[task.name])

    @property
    def has_pixels(self) -> bool:
        return self.slide != self.features

    @property
    def files(self) -> list[Path]:
        """The files that a prediction reads."""
        return [file for file in dict.fromkeys([self.slide, self.features, self.annotation]) if file]

    @property
    def scan(self) -> str | None:
        """A digest of the scan, which is the same for a copy under any name. It is None if the file is missing."""
        scan = cached_scan_digest(self.slide, file_version(self.slide))
        is_later_scene = self.scene is not None and self.scene > 1
        return digest(scan, self.scene) if scan and is_later_scene else scan

    @property
    def scans(self) -> list[str]:
        """The digest of the scan, and that of its features."""
        of_features = cached_scan_digest(self.features, file_version(self.features)) if self.features else None
        return [scan for scan in dict.fromkeys([self.scan, of_features]) if scan]

    @property
    def outline_digest(self) -> str:
        """A digest of the tumour's outline. It is empty if there is none that can be read."""
        try:
            return digest(file_digest(self.annotation), self.tumor_label) if self.annotation else ""
        except OSError:  # Reading the outline fails its slide, and says why.
            return ""

    @property
    def given_mpp(self) -> float | None:
        """The scale that is used in place of the file's, if any is."""
        if self.mpp is not None or self.fallback_mpp is None:
            return self.mpp
        return None if has_scale(self.slide, self.scene, file_version(self.slide)) else self.fallback_mpp

    @property
    def stain_in_annotation(self) -> bool:
        """Whether one file outlines both the tumour and what an antibody stains."""
        return self.annotation is not None and self.annotation == self.ihc_annotation

    def fingerprint(self) -> str:
        """Return the digest by which release 0.2.0 knew a slide in a folder of features."""
        outline = file_stamp(self.annotation) if self.annotation else None
        features = file_stamp(self.features) if self.features else None
        usual = [file_stamps(self.slide), outline, self.given_mpp, self.tumor_label, str(self.set_aside or "")]
        # These count only where they are given, so that the digests in folders of features stay valid.
        optional = [value for value in (features, self.scene, self.stain_in_annotation) if value]
        return digest(*usual, *optional)

    def open(self) -> Slide:
        return open_slide(self.slide, self.mpp, self.fallback_mpp, self.scene)

    def survey(self) -> Survey:
        """Open the slide with its outlines. Raise `SlideError` or `NoCall` if it is not to be scored."""
        if self.set_aside:
            raise NoCall.of(self.set_aside)
        if not self.has_pixels:
            raise SlideError("only features are given, and this needs the slide itself", "fill in the slide column")
        return Survey(self.open(), self.annotation, self.tumor_label, self.stain_in_annotation)


@lru_cache(maxsize=MAX_ROWS)
def cached_scan_digest(file: Path, version: object) -> str | None:
    """Return a file's digest, which is computed anew only when its `version` changes."""
    scan = scan_digest(file)
    if scan and file.suffix == ".npy" and file.stat().st_size <= NPY_HEADER_BYTES:
        return None  # Two arrays with no rows are alike without being copies.
    return scan


@lru_cache(maxsize=MAX_ROWS)
def has_scale(slide: Path, scene: int | None, version: object) -> bool:
    """Return whether a slide opens with no scale given."""
    try:
        open_slide(slide, scene=scene)
    except SlideError:
        return False
    return True


def inputs_of(entries: Iterable[SlideEntry]) -> list[Path]:
    """Return the files that a command on these slides must leave as they are.

    The folder of a DICOM series is not among them, since results may lie beside the series.
    """
    named: list[Path | None] = []
    for entry in entries:
        named += [entry.manifest, *entry.files, entry.ihc_slide, entry.ihc_annotation, entry.nuclei]
    return [file for file in dict.fromkeys(named) if file and os.path.isfile(file)]  # noqa: PTH113 (it never raises)
