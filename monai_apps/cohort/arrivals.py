"""Follows the slides that are arriving in a folder or a manifest, and tells which of them are whole."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monai_apps.base.digests import digest
from monai_apps.base.errors import NoCall, NoSlides, SlideError
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.identity import MAX_ID_BYTES, UNSAFE_ID
from monai_apps.cohort.inputs import TABLE_SUFFIXES, gather_entries
from monai_apps.slides.formats.decoders import CorruptPixels, Incomplete
from monai_apps.slides.formats.dicom import is_dicom, series_of
from monai_apps.slides.slide import Slide, files_of

# A series must be quiet this many times as long as a file: its levels are sent one after another, with pauses.
DICOM_SETTLE_FACTOR = 5
# A file that looks unfinished, and has not changed for this long, is taken, and gets its failed row.
PATIENCE_SECONDS = 600
# Windows gives a copy its whole size at once, and fills it in. So this many zeros at the end mean "not yet".
EMPTY_TAIL_BYTES = 2**16
# Coarser than this, a series still lacks its finest level.
COARSEST_SCAN_MPP = 1.0
# An id leaves this much room for the digest that tells it from a namesake's.
ID_SUFFIX_BYTES = 9

Key = tuple[object, ...]
"""Stands for one slide from look to look: (file,), (folder, DICOM series), or ("row", slide_id) in a manifest.

Its text goes into the ids of namesakes, so it has to stay a plain tuple.
"""


class FileState(NamedTuple):
    """What changes when a file is written to or replaced."""

    path: str
    size: int
    modified_ns: int
    changed_ns: int


@dataclass
class Arrival:
    """One slide, and how long its files have been as they are."""

    entry: SlideEntry
    files: list[Path]
    states: list[FileState | None] | None = None
    quiet_since: float = field(default_factory=time.monotonic)
    """When the files last changed, by the monotonic clock."""
    unfinished: bool | None = None
    """Whether the files look unfinished. It is None until they have been examined in their present state."""
    taken: bool = False
    """Whether the watcher has dealt with the slide in its present state."""

    def look(self) -> None:
        """Start to wait anew if one of the files has changed."""
        states = [file_state(file) for file in self.files]
        if states != self.states:
            self.states = states
            self.quiet_since = time.monotonic()
            self.unfinished = None
            self.taken = False

    def is_ready(self, settle_seconds: float) -> bool:
        """Return whether the slide has settled and looks whole, or has been waited for long enough."""
        quiet_seconds = time.monotonic() - self.quiet_since
        is_overdue = quiet_seconds > PATIENCE_SECONDS
        if not all(map(os.path.exists, self.files)):
            # A manifest's row is owed an answer, even if its file never comes.
            return is_overdue and self.entry.manifest is not None
        if self.entry.slide.is_dir() or is_dicom(self.entry.slide):
            settle_seconds *= DICOM_SETTLE_FACTOR
        if quiet_seconds < settle_seconds:
            return False
        if self.unfinished is None:
            self.unfinished = looks_unfinished(self.entry)
        return is_overdue or not self.unfinished


class Arrivals:
    """The slides in the watched folders and manifests, and the ids that they have been given.

    `earlier` gives the slide's file, and its scan unless it failed, for each id that has results in `out`.
    `options` go to `gather_entries`.
    """

    def __init__(
        self,
        sources: Callable[[], Sequence[Path]],
        out: Path,
        earlier: Mapping[str, tuple[str, str | None]],
        **options: Any,
    ) -> None:
        self.sources = sources
        self.out = out.resolve()
        self.options = options
        self.listing: list[list[FileState | None]] | None = None
        """The state of every file in each source, at the last look."""
        self.known: dict[Key, Arrival] = {}
        self.ids: dict[Key, str] = {}
        self.scans: dict[str, str | None] = {}
        """The scan of each id that has an answer, which no other scan may replace. The ids are in lower case."""
        for slide_id, (slide, scan) in earlier.items():
            if slide:
                self.ids[key_of(Path(slide))] = slide_id
            if scan:
                self.scans[slide_id.casefold()] = scan

    def look(self) -> None:
        """Notice what has changed. A manifest that cannot be read raises `UserError`, and changes nothing."""
        listing = [list(states_under(source, skip=self.out)) for source in self.sources()]
        if listing != self.listing:
            self.known = self.find_arrivals()
            self.listing = listing
        for arrival in self.known.values():
            arrival.look()

    def ready(self, settle_seconds: float) -> list[tuple[Arrival, SlideEntry]]:
        """Return the arrivals that are ready and not yet taken, the longest waiting first.

        Each comes with its entry under the id that it is to be scored as.
        """
        ready = [key for key, arrival in self.known.items() if not arrival.taken and arrival.is_ready(settle_seconds)]
        ready.sort(key=lambda key: self.known[key].quiet_since)
        return [(self.known[key], self.assign_id(key, self.known[key].entry)) for key in ready]

    def find_arrivals(self) -> dict[Key, Arrival]:
        """Read the sources again. A slide whose entry and files are as before keeps its arrival, and so its clock."""
        # A folder may hold thousands of series, so it is read only once for all of them.
        series_in_folder = cache(files_by_key)
        arrivals = {}
        for source in self.sources():
            try:
                entries = gather_entries([source], skip=self.out, watched=True, **self.options)
            except NoSlides:
                continue
            for entry in entries:
                key = ("row", entry.slide_id) if source.suffix.lower() in TABLE_SUFFIXES else key_of(entry.slide)
                is_series = len(key) == 2 and not entry.manifest
                slide_files = series_in_folder(entry.slide.parent)[key] if is_series else files_of(entry.slide)
                files = list(dict.fromkeys([*slide_files, *entry.files]))
                previous = self.known.get(key)
                if previous and previous.files == files and is_same_entry(previous.entry, entry):
                    arrivals[key] = previous
                else:
                    arrivals[key] = Arrival(entry, files)
        return arrivals

    def assign_id(self, key: Key, entry: SlideEntry) -> SlideEntry:
        """Return the entry under an id that is no other slide's. A manifest's ids are left as they are."""
        if entry.manifest:
            return entry
        if key not in self.ids or self.belongs_to_another_scan(self.ids[key], entry):
            self.ids[key] = self.new_id(key, entry)
        return replace(entry, slide_id=self.ids[key])

    def new_id(self, key: Key, entry: SlideEntry) -> str:
        """Return the slide's default id if that is safe and free, and else that id with a digest after it."""
        default = entry.slide_id.encode()[: MAX_ID_BYTES - ID_SUFFIX_BYTES].decode(errors="ignore")
        in_use = {self.ids[other].casefold() for other in self.known if other in self.ids and other != key}
        if UNSAFE_ID.search(default) or default.casefold() in in_use or self.belongs_to_another_scan(default, entry):
            return f"{UNSAFE_ID.sub('_', default)}-{digest(str(key), entry.scan)[:6]}"
        return default

    def belongs_to_another_scan(self, slide_id: str, entry: SlideEntry) -> bool:
        return self.scans.get(slide_id.casefold(), entry.scan) != entry.scan


def is_same_entry(before: SlideEntry, after: SlideEntry) -> bool:
    """Return whether two entries differ in nothing but their row, which moves when another is put above it."""
    return replace(before, row=None) == replace(after, row=None)


def key_of(slide: Path) -> Key:
    """Return a key that stays the same while a series grows, whichever of its files stands for it."""
    if is_dicom(slide) and (series := series_of(slide)):
        return (slide.resolve().parent, series)
    return (slide.resolve(),)


def files_by_key(folder: Path) -> dict[Key, list[Path]]:
    """Return the files of a folder, with those of one DICOM series together."""
    groups = defaultdict(list)
    for file in sorted(folder.glob("[!.]*")):
        groups[key_of(file)].append(file)
    return groups


def file_state(path: Path | str) -> FileState | None:
    """Return the state of a file, or None if it is gone."""
    try:
        status = os.stat(path)  # noqa: PTH116 (it is called for every file, at every look)
    except OSError:
        return None
    return FileState(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def states_under(source: Path, skip: Path) -> Iterator[FileState | None]:
    """Yield the state of a source and, if it is a folder, that of every file in it that is not hidden or in `skip`."""
    yield file_state(source)
    for folder, subfolders, files in os.walk(source):
        visible = [name for name in subfolders if not name.startswith(".")]
        # os.walk descends into those that are left in this list.
        subfolders[:] = sorted(name for name in visible if Path(folder, name).resolve() != skip)
        for name in sorted(files):
            if not name.startswith("."):
                yield file_state(f"{folder}/{name}")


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
    except (Incomplete, CorruptPixels, OSError):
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
