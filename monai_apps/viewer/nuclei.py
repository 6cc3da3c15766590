"""Where the viewer finds the nuclei that `melapath nuclei` has measured."""

from functools import cached_property
from pathlib import Path

from monai_apps.cohort.entry import SlideEntry
from monai_apps.nuclei.object_files import GEOJSON_FILE
from monai_apps.results.record_folder import RecordFolder


class MeasuredNuclei:
    def __init__(self, out: Path) -> None:
        self.out = out

    @cached_property
    def records(self) -> RecordFolder:
        from monai_apps.nuclei.folder import NUCLEI  # Its statistics take a second to import.

        return RecordFolder(self.out, NUCLEI)

    def file_of(self, entry: SlideEntry) -> Path | None:
        """Return the file of a slide's nuclei, if they were measured on this very scan, under any id."""
        if not any(self.out.glob(f"*/{GEOJSON_FILE}")):
            return None
        self.records.read_if_changed()
        for record in reversed(self.records.results_for_scan(entry.scan)):
            file = self.out / record.slide_id / GEOJSON_FILE
            if record.command == self.records.layout.command and file.is_file():
                return file
        return None
