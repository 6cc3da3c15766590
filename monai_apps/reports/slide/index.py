"""The page of a batch: `index.html`, and the same page in the viewer."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from markupsafe import Markup

from monai_apps.base.errors import Status, remarks, without_folders
from monai_apps.output.files import write_text
from monai_apps.output.growing_table import Remembered
from monai_apps.output.ownership import discard
from monai_apps.reports.slide.cards import mailable_cause
from monai_apps.reports.templating import render
from monai_apps.results.folder import INDEX
from monai_apps.results.history import History
from monai_apps.results.record_folder import RecordFolder
from monai_apps.results.slide_files import REPORT
from monai_apps.results.tables import TABLE_FILES, AnswerTables
from monai_apps.tasks.answer import Answer
from monai_apps.tasks.promise import Checked
from monai_apps.tasks.wording import CardKind, ListCell

NOT_COMPARED = "the error rate is known only for the lab that it was fitted in, and has not been checked for this batch"
# Their `order` is below that of any answer, so they come first when the page is sorted.
CELLS_WITHOUT_ANSWER = {
    Status.NO_CALL: ListCell(kind=CardKind.NO_CALL, text="no call", group="no call", mark="–", order=-1),
    Status.FAILED: ListCell(kind=CardKind.FAILED, text="failed", group="failed", mark="✕", order=-2),
}


class Tally(NamedTuple):
    """What one answer adds to the counts and the warnings that stand above the table."""

    model: str
    title: str
    mark: str
    group: str
    cautions: tuple[str, ...]
    note: str


@dataclass
class SlideLine:
    """One slide's line in the page's table."""

    slide_id: str
    patient: str
    link: str
    cells: dict[str, ListCell] = field(default_factory=dict)
    """By the models' names."""
    tallies: list[Tally] = field(default_factory=list)
    rendered: dict[tuple[tuple[str, ...], str], str] = field(default_factory=dict)

    def html(self, models: tuple[str, ...], note: str) -> str:
        if (models, note) not in self.rendered:
            self.rendered[models, note] = render("index_line.html", slide=self, models=models, note=note)
        return self.rendered[models, note]


@dataclass
class ModelColumn:
    """One model's column, with the counts and the cautions that stand above the table."""

    title: str
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By the mark and the name of each group."""
    cautions: Counter[str] = field(default_factory=Counter)
    """How many answers each is true of."""
    answered: int = 0

    def add(self, tally: Tally, count: int) -> None:
        self.counts[tally.mark, tally.group] += count
        if tally.group not in {cell.group for cell in CELLS_WITHOUT_ANSWER.values()}:
            self.answered += count
        for caution in tally.cautions:
            self.cautions[caution] += count


def cell_of(answer: Answer) -> ListCell:
    """Return an answer's cell. Without an answer only the cause is shown, since the slide's page has the remedy."""
    if not answer.is_ok:
        return replace(CELLS_WITHOUT_ANSWER[answer.status], detail=mailable_cause(answer))
    cell = answer.task.list_cell(answer)
    return replace(cell, detail=remarks(cell.detail, without_folders(answer.reason)))


def tally_of(answer: Answer, cell: ListCell) -> Tally:
    cautions = []
    if answer.estimate is not None:
        cautions = [str(doubt) for doubt in answer.doubts]
        promise = answer.promise
        if promise and promise.doubt:
            cautions.append(str(promise.doubt))
        elif promise and promise.is_made and promise.checked == Checked.NOT_YET:
            cautions.append(NOT_COMPARED)
        if not answer.caution and cell.kind == CardKind.UNPROVEN:
            cautions.append("it is not known how often this model is wrong")
    return Tally(answer.model, answer.task.title, cell.mark, cell.group, tuple(cautions), answer.note)


class IndexPage:
    """The page. Each rendering makes only the lines that have changed since the last."""

    def __init__(self, has_report: Callable[[str], bool]) -> None:
        self.has_report = has_report
        self.lines = Remembered(self.line_of)

    def blank_line(self, slide_id: str, patient: str) -> SlideLine:
        link = f"{quote(slide_id, safe='')}/{REPORT}" if self.has_report(slide_id) else ""
        return SlideLine(slide_id, patient, link)

    def line_of(self, answers: tuple[Answer, ...]) -> SlideLine:
        line = self.blank_line(answers[0].slide_id, answers[0].patient)
        for answer in answers:
            line.cells[answer.model] = cell_of(answer)
            line.tallies.append(tally_of(answer, line.cells[answer.model]))
        return line

    def html(
        self,
        answers_by_slide: Mapping[str, tuple[Answer, ...]],
        unscored: Mapping[str, str] | None = None,
        notes: Mapping[str, str] | None = None,
    ) -> str:
        """Return the page.

        Only the viewer gives the last two, both by slide id: `unscored` has the patient of each slide that has no
        answer yet, and `notes` has a remark for each slide on which someone has drawn.
        """
        lines = self.lines.of(answers_by_slide)
        lines += [self.blank_line(slide_id, patient) for slide_id, patient in (unscored or {}).items()]
        tallies = Counter(chain.from_iterable(line.tallies for line in lines))
        models: dict[str, ModelColumn] = {}
        for tally, count in tallies.items():
            models.setdefault(tally.model, ModelColumn(tally.title)).add(tally, count)
        names = tuple(models)
        notes = notes or {}
        body = Markup("".join([line.html(names, notes.get(line.slide_id, "")) for line in lines]))
        return render("index.html", count=len(lines), body=body, models=models, answers=list(tallies))


def answers_by_slide(histories: Mapping[str, History]) -> dict[str, tuple[Answer, ...]]:
    return {slide_id: history.answers for slide_id, history in histories.items()}


class FolderViews:
    """A results folder's two tables and its index.html."""

    def __init__(self, out: Path) -> None:
        self.tables = AnswerTables(out)
        self.index = IndexPage(has_report=lambda slide_id: (out / slide_id / REPORT).is_file())

    def write(self, folder: RecordFolder) -> None:
        answers = answers_by_slide(folder.listed)
        if not answers:
            discard(folder.out / name for name in (*TABLE_FILES, INDEX))
            return
        self.tables.write(answers)
        write_text(folder.out / INDEX, self.index.html(answers))
