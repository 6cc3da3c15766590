"""The page of a batch: `index.html`, and the same page in the viewer."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import quote

from monai_apps.base.errors import Status, remarks
from monai_apps.output.files import write_text
from monai_apps.output.ownership import discard
from monai_apps.reports.templating import render
from monai_apps.results.folder import INDEX, ResultsFolder
from monai_apps.results.record import REPORT
from monai_apps.tasks.answer import Answer
from monai_apps.tasks.wording import CardKind, ListCell

# Their `order` is below that of any answer, so they come first when the page is sorted.
CELLS_WITHOUT_ANSWER = {
    Status.NO_CALL: ListCell(kind=CardKind.NO_CALL, text="no call", group="no call", mark="–", order=-1),
    Status.FAILED: ListCell(kind=CardKind.FAILED, text="failed", group="failed", mark="✕", order=-2),
}


@dataclass
class SlideLine:
    """One slide's line in the page's table."""

    patient: str
    link: str
    cells: dict[str, ListCell] = field(default_factory=dict)
    """By the models' names."""


@dataclass
class ModelColumn:
    """One model's column, with the counts and the cautions that stand above the table."""

    title: str
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By the mark and the name of each group."""
    cautions: list[str] = field(default_factory=list)

    def add(self, answer: Answer, cell: ListCell) -> None:
        self.counts[cell.mark, cell.group] += 1
        caution = answer.caution
        if not caution and cell.kind == CardKind.UNPROVEN:
            caution = "it is not known how often this model is wrong"
        if caution and caution not in self.cautions:
            self.cautions.append(caution)


def cell_of(answer: Answer) -> ListCell:
    """Return an answer's cell. Without an answer only the cause is shown, since the slide's page has the remedy."""
    if not answer.is_ok:
        return replace(CELLS_WITHOUT_ANSWER[answer.status], detail=answer.cause)
    cell = answer.task.list_cell(answer)
    return replace(cell, detail=remarks(cell.detail, answer.reason))


def index_page(
    answers: Sequence[Answer],
    has_report: Callable[[str], bool],
    unscored: Mapping[str, str] | None = None,
    notes: Mapping[str, str] | None = None,
) -> str:
    """Return the page.

    Only the viewer gives the last two, both by slide id: `unscored` has the patient of each slide that has no answer
    yet, and `notes` has a remark for each slide on which someone has drawn.
    """
    patients = {answer.slide_id: answer.patient for answer in answers}
    for slide_id, patient in (unscored or {}).items():
        patients.setdefault(slide_id, patient)
    slides = {}
    for slide_id, patient in patients.items():
        link = f"{quote(slide_id, safe='')}/{REPORT}" if has_report(slide_id) else ""
        slides[slide_id] = SlideLine(patient, link)

    models: dict[str, ModelColumn] = {}
    for answer in answers:
        cell = cell_of(answer)
        slides[answer.slide_id].cells[answer.model] = cell
        models.setdefault(answer.model, ModelColumn(answer.task.title)).add(answer, cell)
    return render("index.html", slides=slides, models=models, answers=answers, notes=notes or {})


def write_index(folder: ResultsFolder, answers: Sequence[Answer]) -> None:
    """Write a results folder's index.html or, if it lists no slide, remove it."""
    path = folder.out / INDEX
    if answers:
        write_text(path, index_page(answers, has_report=lambda slide_id: folder.report(slide_id).is_file()))
    else:
        discard([path])
