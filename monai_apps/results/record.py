"""The record of one result: what was found, for which scan, and what it was made from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from monai_apps.base.digests import digest
from monai_apps.base.errors import Status
from monai_apps.output.pictures import data_uri
from monai_apps.results.source import Source
from monai_apps.results.stored_answers import answer_from_stored
from monai_apps.tasks.answer import Answer
from monai_apps.tiling.survey import Survey


@dataclass(frozen=True)
class ScanPicture:
    """What a scan looked like. Release 0.1.0 kept nothing else by which to know it."""

    overview_digest: str
    width_um: float

    def matches(self, survey: Survey) -> bool:
        """Return whether a slide shows the same picture, at the same scale."""
        same_scale = math.isclose(self.width_um, survey.slide.width * survey.slide.mpp, rel_tol=1e-6)
        return same_scale and self.overview_digest == digest(data_uri(survey.overview.pixels, "jpeg"))


@dataclass(frozen=True, kw_only=True)
class Record:
    """What one command made of one slide, with one model. A record is written once, and never changed.

    Of a result that a release stored, little more than the content may be known.
    """

    command: str
    model: str = ""
    slide_id: str
    patient: str = ""
    status: Status
    content: dict[str, Any]
    """The result itself, as JSON: an answer, or the slide's rows in the command's tables."""
    time: float = 0
    files: dict[str, int] = field(default_factory=dict)
    """The size of each file that belongs to the result, by its path within the folder."""

    # What it was made from.
    scan: str | None = None
    slide_path: str = ""
    inputs: dict[str, Any] = field(default_factory=dict)
    """A digest or a value for each thing that shaped the result."""
    stamps: dict[str, list[int]] = field(default_factory=dict)
    """The size and the time of change of each file of the slide and of its features, by its path."""
    source: Source | None = None
    picture: ScanPicture | None = None

    # What decides whether it still holds beside a later record.
    is_rescan: bool = False
    mpp: float | None = None
    outline_digest: str = ""
    rests_on_outline: bool = False
    replaced_on: str = ""
    """The date, for an answer that had been replaced before it was converted into a record."""

    @property
    def is_result(self) -> bool:
        """A refusal to call is a result too. A failure is none."""
        return self.status != Status.FAILED

    @cached_property
    def answer(self) -> Answer:
        """The content of a record of `predict`."""
        answer = answer_from_stored(self.content["answer"])
        return replace(answer, slide_id=self.slide_id, patient=self.patient, scan=self.scan or "")

    def to_stored(self) -> dict[str, Any]:
        return {
            "command": self.command,
            "model": self.model,
            "slide_id": self.slide_id,
            "patient": self.patient,
            "status": self.status,
            "content": self.content,
            "time": self.time,
            "files": self.files,
            "scan": self.scan,
            "slide": self.slide_path,
            "inputs": self.inputs,
            "stamps": self.stamps,
            "source": self.source.to_stored() if self.source else None,
            "picture": [self.picture.overview_digest, self.picture.width_um] if self.picture else None,
            "is_rescan": self.is_rescan,
            "mpp": self.mpp,
            "outline": self.outline_digest,
            "rests_on_outline": self.rests_on_outline,
            "replaced_on": self.replaced_on,
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            command=stored["command"],
            model=stored["model"],
            slide_id=stored["slide_id"],
            patient=stored["patient"],
            status=Status(stored["status"]),
            content=stored["content"],
            time=stored["time"],
            files=stored["files"],
            scan=stored["scan"],
            slide_path=stored["slide"],
            inputs=stored["inputs"],
            stamps=stored["stamps"],
            source=Source.from_stored(stored["source"]) if stored["source"] else None,
            picture=ScanPicture(*stored["picture"]) if stored["picture"] else None,
            is_rescan=stored["is_rescan"],
            mpp=stored["mpp"],
            outline_digest=stored["outline"],
            rests_on_outline=stored["rests_on_outline"],
            replaced_on=stored["replaced_on"],
        )
