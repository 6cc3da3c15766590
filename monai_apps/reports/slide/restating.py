"""Putting a later verdict on the promise into a slide's files. This needs no slide, which may have been archived."""

from dataclasses import replace
from pathlib import Path

from monai_apps.output.files import write_text
from monai_apps.reports.picture import add_caption
from monai_apps.reports.slide.page import cards_html
from monai_apps.results.history import History
from monai_apps.results.record import Record
from monai_apps.results.slide_files import REPORT, SlideFiles, stored_report

CARDS_MARK = "<!-- cards -->"
"""It stands before and after the cards of report.html."""


def restate_files(out: Path, history: History, record: Record) -> Record:
    """Change the files that show the call of a result which `record` restates. Return it with their new sizes."""
    answer = record.answer
    before = history.current[record.model].answer
    restate_report(out, history.extended([record]))
    if answer.caution == before.caution:
        return record

    files = SlideFiles(out, record.slide_id, record.model)
    changed = []
    if answer.promise and answer.promise.doubt:
        for picture in filter(Path.is_file, (files.heatmap, files.attention)):
            add_caption(picture, f"Unproven: {answer.promise.doubt}")
            changed.append(picture)
    if files.dicom["sr"].is_file():
        from monai_apps.reports.slide.dicom_report import restate_structured_report  # highdicom is slow to import.

        restate_structured_report(files.dicom["sr"], answer)
        changed.append(files.dicom["sr"])
    sizes = {file.relative_to(out).as_posix(): file.stat().st_size for file in changed}
    return replace(record, files=record.files | sizes)


def restate_report(out: Path, history: History) -> None:
    path = out / history.slide_id / REPORT
    parts = stored_report(path).split(CARDS_MARK)
    if len(parts) == 3:
        parts[1] = cards_html(history)
        write_text(path, CARDS_MARK.join(parts))
