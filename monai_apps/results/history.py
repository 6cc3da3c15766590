"""One slide's records in the order in which they were written, and which of them stand."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from monai_apps.results.record import Record
from monai_apps.tasks.answer import Answer


class Replacement(NamedTuple):
    """A result that no longer stands, and the one that ended it. A release did not keep the latter."""

    earlier: Record
    later: Record | None


class History:
    """What one command has made of one slide. Every table and page is built from this."""

    def __init__(self, slide_id: str, records: Iterable[Record] = ()) -> None:
        self.slide_id = slide_id
        self.records = tuple(records)
        self.current: dict[str, Record] = {}
        """What stands, by the models' names. A model has a failure here only if it has no result."""
        self.replaced: list[Replacement] = []
        for record in self.records:
            if record.replaced_on:
                self.replaced.append(Replacement(record, None))
            elif (before := self.current.get(record.model)) and before.time == record.time:
                self.current[record.model] = record  # The same result, for a slide that has moved or has a new patient.
            elif record.is_result:
                self.take_result(record)
            elif not self.result_of(record.model):
                self.current[record.model] = record

    def take_result(self, later: Record) -> None:
        """Put a result in force. It ends that of its own model, and any other that no longer holds beside it."""
        for model, earlier in list(self.current.items()):
            if model != later.model and still_holds(earlier, later):
                continue
            if earlier.is_result:
                self.replaced.append(Replacement(earlier, later))
            if model != later.model:
                del self.current[model]
        self.current[later.model] = later

    def result_of(self, model: str) -> Record | None:
        record = self.current.get(model)
        return record if record and record.is_result else None

    @property
    def has_results(self) -> bool:
        return any(record.is_result for record in self.current.values())

    @cached_property
    def answers(self) -> tuple[Answer, ...]:
        """What stands, for the command `predict`."""
        return tuple(record.answer for record in self.current.values())

    @cached_property
    def latest(self) -> Record | None:
        """The last result or, if there is none, the last failure. It tells which scan the slide is, and whose."""
        records = [record for record in self.records if not record.replaced_on]
        results = [record for record in records if record.is_result]
        return (results or records)[-1] if records else None

    def extended(self, records: Iterable[Record]) -> "History":
        return History(self.slide_id, [*self.records, *records])


def still_holds(earlier: Record, later: Record) -> bool:
    """Return whether one model's record is still true of a slide, now that another model has a new result for it."""
    # A slide may be given by its features alone, so a result's scan is surely another only after a rescan.
    is_same_scan = earlier.scan == later.scan or (earlier.is_result and not later.is_rescan)
    is_same_scale = None in (earlier.mpp, later.mpp) or earlier.mpp == later.mpp
    outlines = {earlier.outline_digest, later.outline_digest} - {""}
    has_new_outline = earlier.rests_on_outline and len(outlines) > 1
    return is_same_scan and is_same_scale and not has_new_outline
