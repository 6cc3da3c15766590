"""Follows the slides that are arriving in a folder or a manifest, and tells which of them are whole."""

import os
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from monai_apps.base.digests import file_version
from monai_apps.base.errors import NoCall, NoSlides, SlideError, UserError, is_disk_full
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.inputs import gather_entries
from monai_apps.cohort.watched_folder import FoundSlide, Rota, WatchedFolder
from monai_apps.slides.formats.decoders import CorruptPixels, Incomplete
from monai_apps.slides.formats.dicom import is_dicom
from monai_apps.slides.slide import Slide, files_of

# A series must be quiet this many times as long as a file: its levels are sent one after another, with pauses.
DICOM_SETTLE_FACTOR = 5
# A file that looks unfinished, and has not changed for this long, is taken, and gets its failed row.
PATIENCE_SECONDS = 600
# Windows gives a copy its whole size at once, and fills it in. So this many zeros at the end mean "not yet".
EMPTY_TAIL_BYTES = 2**16
# Coarser than this, a series still lacks its finest level.
COARSEST_SCAN_MPP = 1.0


@dataclass(eq=False)
class Arrival:
    """One slide, and how long its files have been as they are."""

    slide: FoundSlide
    versions: dict[Path, object] | None = None
    quiet_since: float = field(default_factory=time.monotonic)
    """When the files last changed, by the monotonic clock."""
    unfinished: bool | None = None
    """Whether the files look unfinished. It is None until they have been examined in their present state."""

    @property
    def entry(self) -> SlideEntry:
        return self.slide.entry

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self.quiet_since > PATIENCE_SECONDS

    def look(self) -> bool:
        """Return whether one of the files has changed, and if so start to wait anew."""
        files = [*(self.slide.series or files_of(self.entry.slide)), *self.entry.files]
        versions: dict[Path, object] = {file: file_version(file) for file in files}
        if versions == self.versions:
            return False
        self.versions = versions
        self.quiet_since = time.monotonic()
        self.unfinished = None
        return True

    def has_settled(self, settle_seconds: float) -> bool:
        if self.slide.is_gone:
            return True
        if not self.versions or None in self.versions.values():
            # A manifest's row is owed an answer, even if its file never comes.
            return self.is_overdue and self.entry.manifest is not None
        if self.slide.series or os.path.isdir(self.entry.slide) or is_dicom(self.entry.slide):  # noqa: PTH112
            settle_seconds *= DICOM_SETTLE_FACTOR
        is_quiet = time.monotonic() - self.quiet_since >= settle_seconds
        return is_quiet and (self.is_overdue or not self.unfinished)

    def is_whole(self) -> bool:
        """Return whether the slide looks whole, or has been waited for long enough."""
        if self.unfinished is None:
            self.unfinished = not self.slide.is_gone and looks_unfinished(self.entry)
        return self.is_overdue or not self.unfinished


class WatchedList:
    """The slides of a manifest, or one slide's file. They are read again when that file changes."""

    def __init__(self, path: Path, mpp: float | None, tumor_label: str | None) -> None:
        self.path = path
        self.mpp = mpp
        self.tumor_label = tumor_label
        self.version: object = ()
        self.slides: dict[str, FoundSlide] = {}
        self.rota: Rota[str] = Rota()

    def changes(self, expected: object) -> dict[str, FoundSlide | None]:
        """Return each slide that may have changed, and None for each that is gone."""
        version = file_version(self.path)
        if version == self.version:
            return {slide_id: self.slides[slide_id] for slide_id in self.rota.next_turn()}
        try:
            entries = gather_entries([self.path], mpp=self.mpp, tumor_label=self.tumor_label, quiet=True)
        except NoSlides:
            entries = []
        before = self.slides
        self.slides = {entry.slide_id: FoundSlide(entry, []) for entry in entries}
        self.version = version
        for slide_id in before.keys() - self.slides.keys():
            self.rota.remove(slide_id)
        for slide_id in self.slides:
            self.rota.add(slide_id)
        return {
            slide_id: self.slides.get(slide_id)
            for slide_id in before | self.slides
            if not is_same_slide(before.get(slide_id), self.slides.get(slide_id))
        }


class Arrivals:
    """The slides in the watched folders and manifests. `earlier` are the files that an earlier start has scored."""

    def __init__(
        self,
        sources: Callable[[], Sequence[Path]],
        out: Path,
        earlier: Sequence[Path],
        mpp: float | None = None,
        tumor_label: str | None = None,
    ) -> None:
        self.sources = sources
        self.out = out
        self.earlier = earlier
        self.mpp = mpp
        self.tumor_label = tumor_label
        self.watched: dict[Path, WatchedFolder | WatchedList] = {}
        self.known: dict[Path, dict[Hashable, Arrival]] = {}
        """By their sources."""
        self.untaken: dict[Arrival, None] = {}
        """The slides that the watcher has not dealt with in their present state."""

    def look(self) -> None:
        """Notice what has changed. A manifest that cannot be read raises `UserError`, and changes nothing."""
        sources = self.sources()
        for source in self.watched.keys() - set(sources):
            del self.watched[source]
            for arrival in self.known.pop(source).values():
                self.take(arrival)
        growing = [file for arrival in self.untaken for file in arrival.versions or ()]
        for source in sources:
            if source not in self.watched:
                self.watched[source] = self.watch(source)
                self.known[source] = {}
            for key, slide in self.watched[source].changes(growing).items():
                self.update(self.known[source], key, slide)
        for arrival in self.untaken:
            arrival.look()

    def watch(self, source: Path) -> WatchedFolder | WatchedList:
        if source.is_dir():
            return WatchedFolder(source, self.out, self.earlier, self.mpp)
        if not source.exists():
            raise UserError("no such file or folder", "check the path", source)
        return WatchedList(source, self.mpp, self.tumor_label)

    def update(self, known: dict[Hashable, Arrival], key: Hashable, slide: FoundSlide | None) -> None:
        """A slide that is as it was keeps its arrival, and so its clock."""
        if key in known and not is_same_slide(known[key].slide, slide):
            self.take(known.pop(key))
        if slide is not None:
            arrival = known.setdefault(key, Arrival(slide))
            if arrival.look():
                self.untaken[arrival] = None

    def take(self, arrival: Arrival) -> None:
        self.untaken.pop(arrival, None)

    def settled(self, settle_seconds: float) -> list[Arrival]:
        """Return the slides that are not yet taken and have stopped changing, the longest waiting first."""
        settled = [arrival for arrival in self.untaken if arrival.has_settled(settle_seconds)]
        return sorted(settled, key=lambda arrival: arrival.quiet_since)


def is_same_slide(before: FoundSlide | None, after: FoundSlide | None) -> bool:
    """Return whether two slides differ in nothing but their row, which moves when another is put above it."""
    if before is None or after is None or before is after:
        return before is after
    return before._replace(entry=replace(before.entry, row=after.entry.row)) == after


def looks_unfinished(entry: SlideEntry) -> bool:
    """Return whether more of the slide may still come. A file that is whole, but wrong, is not waited for."""
    try:
        if entry.slide.is_file() and has_empty_tail(entry.slide):
            return True
        if not entry.has_pixels:
            return False
        slide = entry.survey().slide
        read_last_pixels(slide)
        return slide.vendor == "dicom" and slide.mpp > COARSEST_SCAN_MPP
    except (Incomplete, CorruptPixels, OSError) as error:
        if is_disk_full(error):
            raise
        return True
    except (SlideError, NoCall):
        return False


def has_empty_tail(file: Path) -> bool:
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - EMPTY_TAIL_BYTES))
        return not stream.read().strip(b"\0")


def read_last_pixels(slide: Slide) -> None:
    """Decode the bottom right pixel of every level, which raises an error if that part has not come yet."""
    for number, level in enumerate(slide.levels):
        corner = np.minimum(slide.size, np.multiply(level.size, level.downsample))
        box = np.hstack([corner - level.downsample, corner])
        slide.read(box[None], (1, 1), number)
