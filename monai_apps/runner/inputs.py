"""What a result is made from, and whether an earlier one still holds."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from monai_apps.base.digests import digest, file_version
from monai_apps.cohort.entry import SlideEntry, cached_scan_digest
from monai_apps.results.record import Record
from monai_apps.runner.identity import path_of
from monai_apps.runner.job import Job
from monai_apps.slides.slide import files_of

SCAN_FIELDS = ("slide", "features")


@dataclass(frozen=True)
class SlideInputs:
    """The files that a job reads of one slide, as they are now."""

    entry: SlideEntry
    job: Job

    @cached_property
    def files(self) -> dict[str, Path]:
        """By the names of the entry's fields."""
        return {name: file for name in self.job.reads if (file := getattr(self.entry, name))}

    @cached_property
    def missing(self) -> list[str]:
        return [name for name, file in self.files.items() if not os.path.exists(file)]  # noqa: PTH110 (never raises)

    @cached_property
    def stamps(self) -> dict[str, list[int]]:
        stamps = {}
        for name in SCAN_FIELDS:
            for file in files_of(self.files[name]) if name in self.files else []:
                with suppress(OSError):
                    status = file.stat()
                    stamps[os.path.realpath(file)] = [status.st_size, status.st_mtime_ns]
        return stamps

    @cached_property
    def digests(self) -> dict[str, Any]:
        """These go by the files' contents, so they stay the same when a slide is moved or copied."""
        entry = self.entry
        digests: dict[str, Any] = {
            name: cached_scan_digest(file, file_version(file)) for name, file in self.files.items()
        }
        if "annotation" in digests:
            digests["annotation"] = digest(entry.outline_digest, entry.stain_in_annotation)
        # A DICOM series is one scan, however many of its levels have come.
        digests["sizes"] = digest(sorted(size for size, _ in self.stamps.values()))
        return digests | {"mpp": entry.given_mpp, "scene": entry.scene, "set_aside": str(entry.set_aside or "")}

    def of(self, model: str) -> dict[str, Any]:
        """Return a record's `inputs`."""
        return dict.fromkeys(self.job.reads) | self.digests | self.job.settings(self.entry, model)

    def is_remnant_of(self, record: Record) -> bool:
        """Return whether this is what is left of a scored DICOM series, whose files are being cleared away."""
        sizes = Counter(size for size, _ in self.stamps.values())
        sizes_before = Counter(size for size, _ in record.stamps.values())
        has_same_features = self.digests.get("features") == record.inputs.get("features")
        return bool(record.scan) and record.scan == self.entry.scan and has_same_features and sizes < sizes_before

    def holds(self, record: Record, out: Path) -> bool:
        """Return whether a result need not be made again, or cannot be and is the one that is asked for."""
        if self.is_remnant_of(record):
            return self.agrees_with(record, unknown=["sizes"])
        if self.missing:
            unknown = [*self.missing, "sizes", *(["mpp"] if self.entry.mpp is None else [])]
            return all(self.was_at(record, name, out) for name in self.missing) and self.agrees_with(record, unknown)
        # A large file's digest is of samples, which can miss a repair. So a file that was written to is done again.
        was_written_to = any(record.stamps.get(path, stamp) != stamp for path, stamp in self.stamps.items())
        has_same_inputs = record.inputs == self.of(record.model) and not was_written_to
        return (has_same_inputs or self.job.holds_since_release(record, self.entry)) and has_files(record, out)

    def was_at(self, record: Record, name: str, out: Path) -> bool:
        """Return whether a missing file is the one that a result was made from, as far as its path can tell."""
        if name == "slide":
            return record.slide_path in ("", path_of(self.entry))
        before = record.source.file(name, out) if record.source else None
        return before is not None and os.path.realpath(before) == os.path.realpath(self.files[name])

    def agrees_with(self, record: Record, unknown: list[str]) -> bool:
        """Return whether the inputs are the record's, wherever both are known."""
        wanted = self.of(record.model)
        compared = (record.inputs.keys() & wanted.keys()) - {"code", *unknown}
        return bool(compared) and all(wanted[key] == record.inputs[key] for key in compared)


def has_files(record: Record, out: Path) -> bool:
    try:
        return all((out / name).stat().st_size == size for name, size in record.files.items())
    except OSError:
        return False
