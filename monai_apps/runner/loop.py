"""The loop itself: three stages that overlap, a failure that stays with its slide, and the progress."""

import json
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from monai_apps.base.errors import NoCall, SlideError
from monai_apps.base.memory import within_memory
from monai_apps.base.parallel import map_ahead
from monai_apps.base.progress import Activity, doing
from monai_apps.cohort.entry import SlideEntry
from monai_apps.results.history import History
from monai_apps.results.record import Record
from monai_apps.runner.job import Job, Work

SECONDS_BETWEEN_TURNS = 0.1

SlideRecords = list[Record]
"""One slide's record from each of the job's models: a new one, one that still holds, or a failure."""


class Loop:
    """Takes slides through a job, and keeps nothing. `Runner` adds the output folder."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def work_through(self, entries: Sequence[SlideEntry]) -> list[SlideRecords]:
        """Return each slide's records. A slide that another run is working on waits for a later turn."""
        done: dict[int, SlideRecords] = {}

        def begin(place: int) -> tuple[int, Work | None]:
            return place, self.begin(entries[place])

        def finish(computed: tuple[int, Work]) -> None:
            place, work = computed
            done[place] = self.finish(work)
            count_slide(progress, work)

        with doing(self.job.activity, len(entries)) as progress:
            while waiting := [place for place in range(len(entries)) if place not in done]:
                with closing(map_ahead(begin, waiting, threads=1)) as begun:
                    computed = ((place, self.compute(work)) for place, work in begun if work)
                    finished = list(map_ahead(finish, computed, threads=1))
                if not finished:
                    time.sleep(SECONDS_BETWEEN_TURNS)
        return [done[place] for place in range(len(entries))]

    # The three stages. The Deploy app's operators call them too.

    def begin(self, entry: SlideEntry) -> Work | None:
        """Return a slide's work, prepared. There is none while another run has the slide."""
        work = Work(entry=entry, entry_before_correction=entry, history=History(""), to_do=list(self.job.models))
        self.job.prepare(work)
        return work

    def compute(self, work: Work) -> Work:
        for model in work.to_do:
            try:
                with within_memory(work.entry.slide.name):
                    work.outcomes[model] = self.job.compute(work, model)
            except (SlideError, NoCall) as error:
                self.drop_files(work, model)
                work.outcomes[model] = self.job.declined(work, model, error)
        return work

    def finish(self, work: Work) -> SlideRecords:
        return [self.record_of(work, model) for model in self.job.models]

    def drop_files(self, work: Work, model: str) -> None:
        """Remove what a model has written for an outcome that is not kept."""

    def record_of(self, work: Work, model: str) -> Record:
        outcome = work.outcomes[model]
        return Record(
            command=self.job.layout.command,
            model=model,
            slide_id=work.entry.slide_id,
            patient=work.entry.patient,
            status=outcome.status,
            content=as_json(outcome.content),
            time=time.time(),
            scan=work.entry.scan,
            mpp=outcome.mpp,
            rests_on_outline=outcome.rests_on_outline,
        )


def count_slide(progress: Activity, work: Work) -> None:
    if work.to_do:
        progress.advance()
    else:
        progress.skip()


def as_json(content: dict[str, Any]) -> dict[str, Any]:
    """Return the content as a later run will read it, with plain numbers for NumPy's."""
    return json.loads(json.dumps(content, default=lambda number: number.item()))


def exit_status(slides: Sequence[SlideRecords]) -> int:
    """Return 1 if a slide failed, and otherwise 0."""
    return int(not all(record.is_result for records in slides for record in records))
