"""The results folder that is being viewed: its slides, and where their files are now."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from monai_apps.base.digests import file_stamp
from monai_apps.base.errors import NoCall, SlideError, Status, UserError
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.manifest import read_manifest
from monai_apps.results.corrections import drawings_in
from monai_apps.results.folder import STUDY_RECORD, ResultsFolder
from monai_apps.results.record import Record
from monai_apps.results.tables import PREDICTIONS

NAME_THE_SLIDES = "start the viewer again with --slides FOLDER, naming the folder or the manifest of the slides"


class ViewedResults:
    """A results folder in the viewer. `given` are slides that the user named, as they have moved or have no results."""

    def __init__(self, out: Path, given: Sequence[SlideEntry]) -> None:
        if (out / STUDY_RECORD).is_file():
            raise UserError("a study, whose slides have their results in its folds", f"view {out}/folds/*/results", out)
        if not given and not (out / PREDICTIONS).is_file():
            remedy = (
                "name the folder that melapath predict wrote or, to draw on slides that have no results, add --slides"
            )
            raise UserError(f"no {PREDICTIONS} here", remedy, out)
        self.out = out.absolute()
        self.given_by_id = {entry.slide_id: entry for entry in given}
        self.given_by_file_name = {entry.slide.name: entry for entry in given}
        self.confirmed: set[str] = set()
        """The given slides that have been found to look like their results."""
        self.ever_listed: set[str] = set()
        self.last_opened = (file_stamp(out / PREDICTIONS), ResultsFolder(self.out))
        begun_by_drawing = any(drawing.unscored for drawing in drawings_in(out).values())
        self.is_for_drawing = not self.folder.listed or begun_by_drawing

    @property
    def folder(self) -> ResultsFolder:
        """The folder as it is now, since `predict` may be adding to it."""
        opened_stamp, folder = self.last_opened
        current_stamp = file_stamp(self.out / PREDICTIONS)
        if current_stamp != opened_stamp:
            folder = ResultsFolder(self.out)
            self.last_opened = (current_stamp, folder)
        return folder

    @property
    def slide_ids(self) -> list[str]:
        return [*self.folder.listed, *self.unscored]

    @property
    def unscored(self) -> dict[str, SlideEntry]:
        """The given slides that have no results. They are listed only in a folder that is for drawing."""
        if not self.is_for_drawing:
            return {}
        listed = self.folder.listed
        return {slide_id: entry for slide_id, entry in self.given_by_id.items() if slide_id not in listed}

    def has(self, slide_id: str) -> bool:
        """Return whether a slide is of this batch. It stays so while it is out of the tables, being scored again."""
        if slide_id not in self.ever_listed:
            self.ever_listed.update(self.slide_ids)
        return slide_id in self.ever_listed

    def latest_record(self, slide_id: str) -> Record | None:
        records = self.folder.records(slide_id).values()
        return max(records, key=lambda record: record.source.time if record.source else 0, default=None)

    def entry(self, slide_id: str) -> SlideEntry:
        """Return a slide as it was given to `predict`. Raise `SlideError` if its file is now another scan."""
        record = self.latest_record(slide_id)
        if record is None or record.source is None:
            return self.entry_without_source(slide_id, record)
        entry = self.with_any_outline(record.source.entry(record.answer, self.out))

        candidates = [entry]
        for given in (self.given_by_id.get(slide_id), self.given_by_file_name.get(entry.slide.name)):
            if given:
                candidates.append(relocated(entry, given))
        for candidate in candidates:
            if candidate.scan is not None and record.scan in (None, candidate.scan):
                return candidate
        if entry.slide.exists():
            raise SlideError(f"{entry.slide} is no longer the scan that was scored", NAME_THE_SLIDES)
        raise SlideError(f"{entry.slide} is no longer there", NAME_THE_SLIDES)

    def with_any_outline(self, entry: SlideEntry) -> SlideEntry:
        """Return the entry with an outline that an earlier model was given, if the latest was given none."""
        if entry.annotation:
            return entry
        for record in self.folder.records(entry.slide_id).values():
            if record.source and record.answer.depends_on_outline:
                earlier = record.source.entry(record.answer, self.out)
                if earlier.annotation:
                    return replace(entry, annotation=earlier.annotation, tumor_label=earlier.tumor_label)
        return entry

    def entry_without_source(self, slide_id: str, record: Record | None) -> SlideEntry:
        """Return the given slide, for one with no results or with those of release 0.1.0, which kept no path."""
        given = self.given_by_id.get(slide_id)
        if given is None:
            raise SlideError("these results do not say where the slide lies", NAME_THE_SLIDES)
        if record is None or slide_id in self.confirmed:
            return given
        with suppress(NoCall):
            if record.answer.status == Status.FAILED or record.shows(given.survey()):
                self.confirmed.add(slide_id)
                return given
        raise SlideError(f"{given.slide} is not the scan that was scored, or has another scale", NAME_THE_SLIDES)

    def has_outdated_answer(self, entry: SlideEntry, is_drawn: bool) -> bool:
        """Return whether any answer was made in another outline than the entry's."""
        outline = entry.outline_digest
        for record in self.folder.records(entry.slide_id).values():
            if not record.answer.depends_on_outline or record.outline_digest == outline:
                continue
            # A model that was simply run without the manifest's outline is not out of date.
            was_drawn = record.source is not None and record.source.drawn
            if is_drawn or was_drawn or (outline and record.outline_digest):
                return True
        return False


def relocated(entry: SlideEntry, given: SlideEntry) -> SlideEntry:
    """Return an entry with its files where `given` has them. Its own outline stays, if that is still there."""
    annotation = entry.annotation
    if given.annotation and not (annotation and annotation.exists()):
        annotation = given.annotation
    return replace(entry, slide=given.slide, annotation=annotation, manifest=given.manifest or entry.manifest)


def with_manifest_columns(entry: SlideEntry) -> SlideEntry:
    """Return an entry with its manifest's other columns, which the results do not hold, if it can still be read."""
    if entry.manifest:
        with suppress(UserError):
            for row in read_manifest(entry.manifest, labelled=False):
                if row.slide_id == entry.slide_id and row.patient in ("", entry.patient):
                    return replace(entry, covariates=row.covariates, site=row.site, row=row.row)
    return replace(entry, row=None)
