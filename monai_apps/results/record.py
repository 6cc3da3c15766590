"""The record of one answer: what was said, of which scan, and what it was made from."""

import math
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from monai_apps.base.digests import digest
from monai_apps.cohort.entry import SlideEntry
from monai_apps.output.pictures import data_uri
from monai_apps.results.stored_answers import answer_from_stored, answer_to_stored
from monai_apps.tasks.answer import Answer
from monai_apps.tiling.selection import TumorSource
from monai_apps.tiling.survey import Survey

RECORDS = ".answers.json"
"""In a slide's folder, the record of each model's answer."""
REPORT = "report.html"
SOURCE_FILES = ("slide", "features", "annotation", "ihc_annotation", "manifest")
SOURCE_SETTINGS = ("tumor_label", "mpp", "fallback_mpp", "scene")


def stored_report(path: Path) -> str:
    """Return a report that was written earlier. It is empty if there is none that can be read."""
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace")
    return ""


def follow_move(path: Path, old_out: str, out: Path) -> Path:
    """Return where a file is now, if it was moved together with the results folder that lay at `old_out`."""
    beside_results = Path(os.path.normpath(out.absolute() / os.path.relpath(path, old_out)))
    return beside_results if not path.exists() and beside_results.exists() else path


@dataclass(frozen=True, kw_only=True)
class Source:
    """A slide as it was given to `predict`, so that the viewer can open it and score it again."""

    files: dict[str, str]
    settings: dict[str, Any]
    """Both are by the names of `SlideEntry`'s fields."""
    out: str
    """Where the results folder lay."""
    drawn: bool
    """Whether a person's drawing took the place of the slide's own outline."""
    time: float

    @classmethod
    def from_entry(cls, entry: SlideEntry, out: Path, drawn: bool, earlier: Iterable["Record"]) -> Self:
        files = {}
        for name in SOURCE_FILES:
            if file := getattr(entry, name):
                files[name] = os.path.abspath(file)  # noqa: PTH100 (a link must stay a link)
        settings = {name: getattr(entry, name) for name in SOURCE_SETTINGS}

        slide_folder = (out / entry.slide_id).resolve()
        if drawn and entry.annotation and entry.annotation.resolve().parent == slide_folder:
            # The drawing itself was given as the outline. If it is withdrawn, the outline from before must come back.
            del files["annotation"]
            sources = [record.source for record in earlier if record.source and "annotation" in record.source.files]
            if sources:
                files["annotation"] = str(sources[0].file("annotation", out))
                settings["tumor_label"] = sources[0].settings["tumor_label"]
        return cls(files=files, settings=settings, out=str(out.absolute()), drawn=drawn, time=time.time())

    def file(self, name: str, out: Path) -> Path:
        return follow_move(Path(self.files[name]), self.out, out)

    def entry(self, answer: Answer, out: Path) -> SlideEntry:
        """Return the slide as it was given, with its files where they lie now."""
        files: dict[str, Any] = {name: self.file(name, out) for name in self.files}
        return SlideEntry(slide_id=answer.slide_id, patient=answer.patient, **files, **self.settings)


@dataclass(frozen=True)
class ScanPicture:
    """What a scan looked like. It tells a scan that was saved again, with other bytes, from another scan."""

    overview_digest: str
    width_um: float

    @classmethod
    def from_survey(cls, survey: Survey) -> Self:
        return cls(digest(data_uri(survey.overview.pixels, "jpeg")), survey.slide.width * survey.slide.mpp)

    def matches(self, survey: Survey) -> bool:
        """Return whether a slide shows the same picture, at the same scale."""
        other = self.from_survey(survey)
        same_scale = math.isclose(self.width_um, other.width_um, rel_tol=1e-6)
        return same_scale and self.overview_digest == other.overview_digest


@dataclass(frozen=True, kw_only=True)
class Record:
    """One model's answer for one slide. Of release 0.1.0's, or if the slide's folder is gone, little else is known."""

    answer: Answer
    model_facts: dict[str, Any] = field(default_factory=dict)
    """What the slide's page says about the model."""
    inputs_digest: str = ""
    """A digest of everything that shaped the answer."""
    slide_path: str = ""
    scan: str | None = None
    outline_digest: str = ""
    picture: ScanPicture | None = None
    source: Source | None = None

    @classmethod
    def from_answer(
        cls,
        answer: Answer,
        entry: SlideEntry,
        model_facts: dict[str, Any],
        inputs_digest: str,
        source: Source | None = None,
    ) -> Self:
        return cls(
            answer=answer,
            model_facts=model_facts,
            inputs_digest=inputs_digest,
            slide_path=str(entry.slide.resolve()),
            scan=entry.scan,
            outline_digest=entry.outline_digest,
            source=source,
        )

    def shows(self, survey: Survey) -> bool:
        """Return whether the answer was given for a slide that looked like this one."""
        return self.picture is not None and self.picture.matches(survey)

    def still_holds(self, entry: SlideEntry, survey: Survey | None) -> bool:
        """Return whether the answer still stands, now that its slide is given to another model as `entry`."""
        if not self.inputs_digest:
            return survey is not None and self.shows(survey)
        same_scan = entry.scan in (None, self.scan)
        same_scale = survey is None or self.answer.mpp in (None, survey.slide.mpp)
        was_outlined = self.answer.tumor_from == TumorSource.OUTLINES
        has_new_outline = was_outlined and entry.outline_digest not in ("", self.outline_digest)
        return same_scan and same_scale and not has_new_outline

    def to_stored(self) -> dict[str, Any]:
        return {
            "answer": answer_to_stored(self.answer),
            "facts": self.model_facts,
            "inputs": self.inputs_digest,
            "slide": self.slide_path,
            "scan": self.scan,
            "outline": self.outline_digest,
            "picture": vars(self.picture) if self.picture else None,
            "source": vars(self.source) if self.source else None,
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            answer=answer_from_stored(stored["answer"]),
            model_facts=stored["facts"],
            inputs_digest=stored["inputs"],
            slide_path=stored["slide"],
            scan=stored["scan"],
            outline_digest=stored["outline"],
            picture=ScanPicture(**stored["picture"]) if stored["picture"] else None,
            source=Source(**stored["source"]) if stored["source"] else None,
        )
