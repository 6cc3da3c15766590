"""Putting one slide's work in force. This is the one place where a slide's records and files change.

The steps are in such an order that, wherever a run is killed, every file in the slide's folder belongs to a record
that stands. At worst a result lacks its files, and the next run makes them again.
"""

import glob
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from monai_apps.base.progress import say
from monai_apps.output.ownership import Output, discard_matching, replacing
from monai_apps.results.history import History
from monai_apps.results.record import Record
from monai_apps.results.record_folder import RecordFolder
from monai_apps.results.source import Source
from monai_apps.runner.identity import path_of
from monai_apps.runner.inputs import SlideInputs
from monai_apps.runner.job import Job, Work
from monai_apps.runner.loop import as_json
from monai_apps.runner.mending import with_outline_of

INCOMPLETE = {"incomplete": True}
"""Among a record's inputs, this keeps them from ever equalling those of a run."""


@dataclass(frozen=True)
class Commit:
    work: Work
    inputs: SlideInputs
    job: Job
    folder: RecordFolder

    @property
    def out(self) -> Path:
        return self.folder.out

    # The records.

    def source(self) -> Source:
        """Return how the slide was given, without any tumour that a person drew."""
        entry = self.work.entry_before_correction
        is_drawn = self.work.entry is not entry
        before = self.work.history.latest
        clinical_columns = set(self.job.clinical_columns)
        if before and before.source:
            clinical_columns.update(before.source.clinical_values)
        if is_drawn and entry.annotation and entry.annotation.resolve().parent == (self.out / entry.slide_id).resolve():
            # The drawing itself was given as the outline. If it is withdrawn, the outline from before must come back.
            entry = replace(entry, annotation=None)
            if before and before.source:
                entry = with_outline_of(entry, before.source, self.out)
        return Source.from_entry(entry, self.out, clinical_columns, is_drawn)

    def with_inputs(self, record: Record) -> Record:
        entry = self.work.entry
        before = self.work.history.latest
        # Without the slide's own file, it is still the scan that it was known to be.
        is_known_better = (
            before and before.is_result and not self.work.is_rescan and not (entry.scan and entry.has_pixels)
        )
        return replace(
            record,
            scan=before.scan if before and is_known_better and before.scan else entry.scan,
            slide_path=path_of(entry),
            inputs=as_json(self.inputs.of(record.model)),
            stamps=self.inputs.stamps,
            source=self.source(),
            outline_digest=entry.outline_digest if entry.has_pixels else "",
        )

    def completed(self, record: Record) -> Record:
        """Return a new record with its files, and with all that it was made from."""
        record = self.with_inputs(record)
        sizes = {name: (self.work.staging / name).stat().st_size for name in self.staged_files(record.model)}
        inputs = record.inputs if self.work.outcomes[record.model].is_complete else record.inputs | INCOMPLETE
        return replace(record, files=sizes, inputs=inputs, is_rescan=self.work.is_rescan)

    def restated(self) -> list[Record]:
        """Return new records for the results that still hold, if the slide has moved or its manifest has changed."""
        work = self.work
        if work.is_rescan:
            return []
        restated = []
        # This run's own models come last, since the last record tells how the slide was given.
        for record in sorted(work.history.current.values(), key=lambda old: (old.model in self.job.models, old.time)):
            model = record.model
            if model in work.to_do:
                continue
            again = replace(record, patient=work.entry.patient or record.patient, is_rescan=False)
            if model in self.job.models:
                again = replace(again, content=as_json(self.job.restated(again, work.entry)))
                if not work.is_archived and self.has_new_source(record):
                    again = self.with_inputs(again)
            if again != replace(record, is_rescan=False):
                restated.append(again)
        return restated

    def has_new_source(self, record: Record) -> bool:
        """Return whether the slide is given otherwise than its record says. A second copy of it changes nothing."""
        if record.source is None:
            return True
        before = record.source.entry(record.slide_id, record.patient, self.out)
        now = self.source().entry(record.slide_id, record.patient, self.out)
        is_still_there = before.scan == record.scan and all(file.exists() for file in before.files)
        is_given_alike = replace(before, slide=now.slide, features=now.features) == now
        return not is_still_there or not is_given_alike or record.source.drawn != self.source().drawn

    def is_accepted(self, record: Record) -> bool:
        """A failure never takes the place of a result, and the same failure is not recorded twice."""
        if record.is_result:
            return True
        before = self.work.history.current.get(record.model)
        if before is None:
            return True
        is_repeated = replace(record, time=before.time) == before
        return not before.is_result and not is_repeated

    # The files.

    def staged_files(self, model: str) -> list[str]:
        patterns = self.job.slide_files(self.work.entry.slide_id, model)
        return [name for pattern in patterns for name in glob.glob(pattern, root_dir=self.work.staging)]  # noqa: PTH207

    def drop_files(self, model: str) -> None:
        for name in self.staged_files(model):
            (self.work.staging / name).unlink()

    def put_in_force(self, new_records: Sequence[Record], output: Output) -> None:
        work = self.work
        slide_id = work.entry.slide_id
        accepted = [record for record in new_records if self.is_accepted(record)]
        for record in new_records:
            if record not in accepted:
                self.drop_files(record.model)
        records = [self.with_outline_copy(record) for record in (*self.restated(), *accepted)]
        after = work.history.extended(records)

        lapsed = [model for model in work.history.current if model not in after.current]
        models = [*lapsed, *(record.model for record in accepted)]
        outdated = [pattern for model in models for pattern in self.job.slide_files(slide_id, model)]
        if work.needs_views and self.may_show(records, after):
            self.job.write_views(work, after)
        staged = [file.relative_to(work.staging) for file in sorted(work.staging.rglob("*")) if file.is_file()]
        if self.job.page and Path(slide_id, self.job.page) in staged:
            outdated.append(glob.escape(f"{slide_id}/{self.job.page}"))
        ours = {Path(name) for record in accepted for name in record.files} | {Path(slide_id, self.job.page or "")}
        output.reserve(glob.escape(name.as_posix()) for name in staged if name in ours)

        if records:
            with self.folder.adding(records):
                discard_matching(self.out, outdated)
                for name in staged:  # A slide that has neither a folder nor a row would pass for deleted.
                    (self.out / name).parent.mkdir(parents=True, exist_ok=True)
        for name in staged:
            self.move_into_place(name, is_ours=name in ours)
        self.remove_stale_failures()
        if lapsed := [model for model in lapsed if work.history.result_of(model)]:
            say(f"{slide_id}: the scan, its scale or its outline is new, so run {', '.join(lapsed)} on it again too")

    def with_outline_copy(self, record: Record) -> Record:
        source = record.source
        outline = source.file("annotation", self.out) if source else None
        if source is None or source.outline_copy or not (record.is_result and outline and source.outline_digest):
            return record
        return replace(record, source=replace(source, outline_copy=self.folder.keep_outline(record.slide_id, outline)))

    def may_show(self, records: Sequence[Record], after: History) -> bool:
        """Return whether to write the slide's page. One that shows results is not written from an unreadable file."""
        work = self.work
        if any(record.is_result and record.model in work.to_do for record in records) or not after.has_results:
            return True
        if work.is_rescan or work.is_archived:
            return False
        return work.survey is not None or not work.entry.has_pixels

    def move_into_place(self, name: Path, is_ours: bool) -> None:
        staged = self.work.staging / name
        if is_ours:
            with replacing(self.out / name) as partial:
                shutil.move(staged, partial)
        else:  # A user's own writer has made it, and would have written it there.
            (self.out / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staged, self.out / name)

    def remove_stale_failures(self) -> None:
        """Remove the row of a damaged file, once its path holds another slide of the folder again."""
        entry = self.work.entry
        if self.work.is_archived:
            return
        for slide_id, record in self.folder.namesakes(entry.slide_id).items():
            is_stale = not record.is_result and record.slide_path == path_of(entry) and record.scan != entry.scan
            if is_stale and slide_id != entry.slide_id:
                models = self.folder.history(slide_id).current
                patterns = [pattern for model in models for pattern in self.job.slide_files(slide_id, model)]
                self.folder.remove(slide_id)
                discard_matching(self.out, [*patterns, *self.job.view_files(slide_id)])
