"""A slide as it was given to a command. With this the viewer opens it again, and a later run keeps what mended it."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from monai_apps.cohort.entry import SlideEntry

SOURCE_FILES = ("slide", "features", "annotation", "ihc_slide", "ihc_annotation", "nuclei", "manifest")
SOURCE_SETTINGS = ("tumor_label", "mpp", "fallback_mpp", "scene")


def follow_move(path: Path, old_out: str, out: Path) -> Path:
    """Return where a file is now, if it was moved together with the results folder that lay at `old_out`."""
    beside_results = Path(os.path.normpath(out.absolute() / os.path.relpath(path, old_out)))
    return beside_results if not os.path.exists(path) and os.path.exists(beside_results) else path  # noqa: PTH110


@dataclass(frozen=True, kw_only=True)
class Source:
    """`files` and `settings` are by the names of `SlideEntry`'s fields."""

    files: dict[str, str]
    settings: dict[str, Any]
    out: str
    """Where the results folder lay."""
    drawn: bool = False
    """Whether a person's drawing took the place of the slide's own outline."""
    was_named: bool = False
    """Whether a person named the file, which was not just found in a folder."""
    clinical_values: dict[str, str] = field(default_factory=dict)
    """Only those that a fused model takes."""
    outline_copy: str = ""
    """Where the results folder keeps a copy of the outline, as a relative path."""
    outline_digest: str = ""
    """This tells the outline from another slide's that is later saved under its name."""

    @classmethod
    def from_entry(cls, entry: SlideEntry, out: Path, clinical_columns: Collection[str], drawn: bool) -> Self:
        files = {}
        for name in SOURCE_FILES:
            if file := getattr(entry, name):
                files[name] = os.path.abspath(file)  # noqa: PTH100 (a link must stay a link)
        return cls(
            files=files,
            settings={name: getattr(entry, name) for name in SOURCE_SETTINGS},
            out=str(out.absolute()),
            drawn=drawn,
            was_named="slide" in entry.stated,
            clinical_values={name: value for name, value in entry.clinical_values.items() if name in clinical_columns},
            outline_digest=entry.outline_digest,
        )

    def file(self, name: str, out: Path) -> Path | None:
        return follow_move(Path(self.files[name]), self.out, out) if name in self.files else None

    def entry(self, slide_id: str, patient: str, out: Path) -> SlideEntry:
        """Return the slide as it was given, with its files where they are. A copy stands in for a lost outline."""
        files: dict[str, Any] = {name: self.file(name, out) for name in self.files}
        covariates = dict(self.clinical_values)
        entry = SlideEntry(
            slide_id=slide_id,
            patient=patient,
            site=covariates.pop("site", ""),
            covariates=covariates,
            stated=frozenset({"slide"} if self.was_named else ()),
            **files,
            **self.settings,
        )
        if entry.annotation is None or (entry.outline_digest and self.outline_digest in ("", entry.outline_digest)):
            return entry
        copy = out / self.outline_copy
        if not copy.is_file():
            if not entry.outline_digest:
                return entry
            # Release 0.2.0 kept no copy. The slide must not get the other outline, so its own counts as missing.
            copy = entry.annotation.with_name(f"{entry.annotation.name} (as it was)")
        ihc_annotation = copy if entry.stain_in_annotation else entry.ihc_annotation
        return replace(entry, annotation=copy, ihc_annotation=ihc_annotation)

    def to_stored(self) -> dict[str, Any]:
        return {
            "files": self.files,
            "settings": self.settings,
            "out": self.out,
            "drawn": self.drawn,
            "was_named": self.was_named,
            "clinical_values": self.clinical_values,
            "outline_copy": self.outline_copy,
            "outline_digest": self.outline_digest,
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Release 0.2.0 stored only the first four keys."""
        return cls(
            files=stored["files"],
            settings=stored["settings"],
            out=stored["out"],
            drawn=stored["drawn"],
            was_named=stored.get("was_named", "manifest" in stored["files"]),
            clinical_values=stored.get("clinical_values", {}),
            outline_copy=stored.get("outline_copy", ""),
            outline_digest=stored.get("outline_digest", ""),
        )
