"""The slides of a results folder, and where their files are now."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from monai_apps.base.digests import stamp
from monai_apps.base.errors import NoCall, SlideError, UserError
from monai_apps.cohort.manifest import SlideEntry, read_manifest
from monai_apps.reports.cohort.evaluation import STUDY_RECORD
from monai_apps.reports.slide.page import shows_slide
from monai_apps.results.corrections import drawn_in, moved, outline_of
from monai_apps.results.folder import TABLES, Answer, ResultsFolder
from monai_apps.results.prediction import uses_tumor

FIND = "start the viewer again with --slides FOLDER, naming the folder or the manifest of the slides"


class ViewedBatch:
    """`given` are slides that the user has named, for those that have moved or have no results."""

    def __init__(self, out: Path, given: Sequence[SlideEntry]) -> None:
        if (out / STUDY_RECORD).is_file():
            raise UserError(f"{out}: a study, whose slides have their results in its folds; view {out}/folds/*/results")
        if not given and not (out / TABLES[0]).is_file():
            raise UserError(
                f"{out}: no {TABLES[0]} here; name the folder that melapath predict wrote or, to draw on slides "
                "that have no results, add --slides"
            )
        self.out, self.given = out.absolute(), {entry.slide_id: entry for entry in given}
        self.by_name = {entry.slide.name: entry for entry in given}
        self.confirmed: set[str] = set()
        self.seen: set[str] = set()
        self.read = stamp(out / TABLES[0]), ResultsFolder(self.out)
        self.for_drawing = not self.folder.listed or any(one.record["unscored"] for one in drawn_in(out).values())

    @property
    def folder(self) -> ResultsFolder:
        """As it is now, since `predict` may be adding to it."""
        if (version := stamp(self.out / TABLES[0])) != self.read[0]:
            self.read = version, ResultsFolder(self.out)
        return self.read[1]

    @property
    def slide_ids(self) -> list[str]:
        return [*self.folder.listed, *self.unscored]

    @property
    def unscored(self) -> dict[str, SlideEntry]:
        """Given slides only say where the results' slides lie, unless the folder was begun by drawing."""
        listed = self.folder.listed
        return {name: entry for name, entry in self.given.items() if self.for_drawing and name not in listed}

    def has(self, slide_id: str) -> bool:
        """A slide leaves the tables while it is scored again."""
        if slide_id not in self.seen:
            self.seen.update(self.slide_ids)
        return slide_id in self.seen

    def latest(self, slide_id: str) -> Answer | None:
        answers = self.folder.answers(slide_id).values()
        return max(answers, key=lambda answer: answer.source.get("time", 0), default=None)

    def entry(self, slide_id: str) -> SlideEntry:
        """As it was given to `predict`. Raises `SlideError` unless the file is the scan that was scored."""
        answer, named = self.latest(slide_id), self.given.get(slide_id)
        if answer is None or not answer.source:
            return self.unrecorded(slide_id, answer, named)
        entry = self.as_given(answer)
        # Another model may have been given an outline that the latest was not.
        given = (
            self.as_given(one) for one in self.folder.answers(slide_id).values() if one.source and uses_tumor(one.row)
        )
        if not entry.annotation and (outlined := next((one for one in given if one.annotation), None)):
            entry = replace(entry, annotation=outlined.annotation, tumor_label=outlined.tumor_label)
        others = filter(None, [named, self.by_name.get(entry.slide.name)])
        for candidate in (entry, *(relocated(entry, other) for other in others)):
            if candidate.scan is not None and answer.scan in (None, candidate.scan):
                return candidate
        what = "is no longer the scan that was scored" if entry.slide.exists() else "is no longer there"
        raise SlideError(f"{entry.slide} {what}; {FIND}")

    def as_given(self, answer: Answer) -> SlideEntry:
        source, row = answer.source, answer.row
        files = {name: moved(Path(path), source["out"], self.out) for name, path in source["files"].items()}
        return SlideEntry(slide_id=row["slide_id"], patient=row["patient"], **files, **source["settings"])  # type: ignore[arg-type]

    def is_stale(self, slide_id: str, entry: SlideEntry, drawn: bool) -> bool:
        """Whether an answer was made in another outline than that of `case`."""
        answers, outline = self.folder.answers(slide_id).values(), outline_of(entry)
        return any(
            one.outline != outline and (drawn or one.source.get("drawn") or (outline and one.outline))
            for one in answers
            if uses_tumor(one.row)
        )

    def unrecorded(self, slide_id: str, answer: Answer | None, named: SlideEntry | None) -> SlideEntry:
        """Release 0.1.0 kept no path, but its report has the slide's picture."""
        if named is None:
            raise SlideError(f"these results do not say where the slide lies; {FIND}")
        if answer is None or slide_id in self.confirmed:
            return named
        with suppress(NoCall):
            if answer.row["status"] == SlideError.status or shows_slide(self.folder.report(slide_id), named.survey()):
                self.confirmed.add(slide_id)
                return named
        raise SlideError(f"{named.slide} is not the scan that was scored, or has another scale; {FIND}")


def relocated(entry: SlideEntry, other: SlideEntry) -> SlideEntry:
    """`other` is a row of today's manifest, or a file in today's folder."""
    kept = entry.annotation and entry.annotation.exists()
    annotation = entry.annotation if kept else other.annotation or entry.annotation
    return replace(entry, slide=other.slide, annotation=annotation, manifest=other.manifest or entry.manifest)


def with_columns(entry: SlideEntry) -> SlideEntry:
    """With its manifest's other columns, which the results do not hold."""
    with suppress(UserError):
        for row in read_manifest(entry.manifest, labelled=False) if entry.manifest else []:
            if row.slide_id == entry.slide_id and row.patient in ("", entry.patient):
                return replace(entry, covariates=row.covariates, site=row.site, row=row.row)
    return replace(entry, row=None)
