"""Slides that are arriving in a folder or a manifest, and which of them are whole."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from monai_apps.base.digests import digest
from monai_apps.base.errors import NoCall, NoSlides, SlideError
from monai_apps.cohort.inputs import TABLE_SUFFIXES, gather_entries
from monai_apps.cohort.manifest import MAX_ID_BYTES, UNSAFE_ID, SlideEntry
from monai_apps.slides.formats.decoders import CorruptPixels, Incomplete
from monai_apps.slides.formats.dicom import is_dicom, series_of
from monai_apps.slides.slide import files_of

# Levels of a series are sent one after another, with pauses.
DICOM_SETTLES_LONGER = 5
# A file that looks unfinished, and has not changed for this long, is taken, and gets its failed row.
PATIENCE_SECONDS = 600
# Windows gives a copy its whole size at once, and fills it in.
EMPTY_TAIL_BYTES = 2**16
# Coarser than this, a series still lacks its finest level.
COARSEST_SCAN_MPP = 1.0
Key = tuple[object, ...]


def state_of(path: Path | str) -> tuple[object, ...] | None:
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116 (it is called for every file, at every look)
        return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def states_in(source: Path, skip: Path) -> Iterator[object]:
    yield state_of(source)
    for folder, folders, files in os.walk(source):
        folders[:] = sorted(name for name in folders if name[0] != "." and Path(folder, name).resolve() != skip)
        yield from (state_of(f"{folder}/{name}") for name in sorted(files) if name[0] != ".")


def key_of(slide: Path) -> Key:
    """The same while a series grows, whichever of its files stands for it."""
    series = is_dicom(slide) and series_of(slide)
    return (slide.resolve().parent, series) if series else (slide.resolve(),)


def has_empty_tail(file: Path) -> bool:
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - EMPTY_TAIL_BYTES))
        return not stream.read().strip(b"\0")


def looks_unfinished(entry: SlideEntry) -> bool:
    """A file that is whole, and wrong, does not wait."""
    try:
        if entry.slide.is_file() and has_empty_tail(entry.slide):
            return True
        if not entry.has_pixels:
            return False
        slide = entry.survey().slide
        for number, level in enumerate(slide.levels):
            corner = np.minimum(slide.size, np.multiply(level.size, level.downsample))
            slide.read(np.hstack([corner - level.downsample, corner])[None], (1, 1), number)
        return slide.vendor == "dicom" and slide.mpp > COARSEST_SCAN_MPP
    except (Incomplete, CorruptPixels, OSError):
        return True
    except (SlideError, NoCall):
        return False


@dataclass
class Arrival:
    entry: SlideEntry
    files: list[Path]
    state: object = None
    since: float = field(default_factory=time.monotonic)
    unfinished: bool | None = None
    taken: bool = False

    def look(self) -> None:
        if (state := [*map(state_of, self.files)]) != self.state:
            self.state, self.since, self.unfinished, self.taken = state, time.monotonic(), None, False

    def is_whole(self, settle: float) -> bool:
        quiet = time.monotonic() - self.since
        if not all(map(os.path.exists, self.files)):
            return bool(self.entry.manifest) and quiet > PATIENCE_SECONDS
        if quiet < settle * (DICOM_SETTLES_LONGER if self.entry.slide.is_dir() or is_dicom(self.entry.slide) else 1):
            return False
        if self.unfinished is None:
            self.unfinished = looks_unfinished(self.entry)
        return not self.unfinished or quiet > PATIENCE_SECONDS


class Arrivals:
    """`earlier` gives the slide's file, and its scan unless it failed, for each id that has results."""

    def __init__(
        self,
        sources: Callable[[], Sequence[Path]],
        out: Path,
        earlier: Mapping[str, tuple[str, str | None]],
        **options: object,
    ) -> None:
        self.sources, self.out, self.options = sources, out.resolve(), options
        self.listing: object = None
        self.known: dict[Key, Arrival] = {}
        self.ids = {key_of(Path(slide)): name for name, (slide, _) in earlier.items() if slide}
        self.scans: dict[str, str | None] = {name.casefold(): scan for name, (_, scan) in earlier.items() if scan}
        """Of the ids that have an answer, which no other scan may replace."""

    def look(self) -> None:
        """Raises `UserError` for a manifest that cannot be read, and leaves the slides as they were."""
        if (listing := [list(states_in(source, self.out)) for source in self.sources()]) != self.listing:
            self.known = dict(self.listed())
            self.listing = listing
        for arrival in self.known.values():
            arrival.look()

    def listed(self) -> Iterator[tuple[Key, Arrival]]:
        in_folder: dict[Path, dict[Key, list[Path]]] = {}
        for source in self.sources():
            with suppress(NoSlides):
                for entry in gather_entries([source], skip=self.out, watched=True, **self.options):  # type: ignore[arg-type]
                    key = ("row", entry.slide_id) if source.suffix.lower() in TABLE_SUFFIXES else key_of(entry.slide)
                    if len(key) == 2 and not entry.manifest:  # A series. Its folder may hold thousands of others.
                        if (folder := entry.slide.parent) not in in_folder:
                            in_folder[folder] = by_series(folder)
                        own = in_folder[folder][key]
                    else:
                        own = files_of(entry.slide)
                    files = list(dict.fromkeys([*own, *entry.files]))
                    arrival = self.known.get(key)
                    same = (
                        arrival
                        and replace(arrival.entry, row=None) == replace(entry, row=None)
                        and arrival.files == files
                    )
                    yield key, arrival if arrival and same else Arrival(entry, files)

    def named(self, key: Key, entry: SlideEntry) -> SlideEntry:
        """A manifest's ids are its own. In a folder, no other slide's id is ever taken."""
        if entry.manifest:
            return entry

        def is_free(name: str) -> bool:
            in_use = {self.ids[own].casefold() for own in self.known if own in self.ids and own != key}
            return self.scans.get(name.casefold(), entry.scan) == entry.scan and name.casefold() not in in_use

        if key not in self.ids or self.scans.get(self.ids[key].casefold(), entry.scan) != entry.scan:
            plain = entry.slide_id.encode()[: MAX_ID_BYTES - 9].decode(errors="ignore")
            other = f"{UNSAFE_ID.sub('_', plain)}-{digest(str(key), entry.scan)[:6]}"
            self.ids[key] = plain if not UNSAFE_ID.search(plain) and is_free(plain) else other
        return replace(entry, slide_id=self.ids[key])

    def whole(self, settle: float) -> list[tuple[Arrival, SlideEntry]]:
        """Those that are ready and not yet taken, the longest waiting first."""
        ready = [(key, one) for key, one in self.known.items() if not one.taken and one.is_whole(settle)]
        return [(one, self.named(key, one.entry)) for key, one in sorted(ready, key=lambda pair: pair[1].since)]


def by_series(folder: Path) -> dict[Key, list[Path]]:
    groups = defaultdict(list)
    for file in sorted(folder.glob("[!.]*")):
        groups[key_of(file)].append(file)
    return groups
