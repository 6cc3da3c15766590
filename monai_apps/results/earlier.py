"""The answers that later ones have replaced. A slide's `earlier.csv` and its page show them."""

from dataclasses import dataclass
from datetime import date
from enum import StrEnum
from pathlib import Path

from monai_apps.output.files import write_csv
from monai_apps.results.history import History
from monai_apps.results.record import Record
from monai_apps.results.slide_files import EARLIER_TABLE
from monai_apps.results.tables import slide_table
from monai_apps.tasks.answer import Answer


class Change(StrEnum):
    """What was new when an answer was replaced. These are the values of the column `replaced_by`."""

    RESCAN = "rescan"
    SCALE = "scale"
    OUTLINE = "outline"
    MODEL = "model"
    RUN = "run"
    """Anything else, such as other features, another clinical value or another version of melapath."""


@dataclass(frozen=True)
class ReplacedAnswer:
    answer: Answer
    replaced_on: str
    """The date, as 2027-01-31."""
    replaced_by: Change


def replaced_answers(history: History) -> list[ReplacedAnswer]:
    """Return the answers that no longer stand, without those that were only given again."""
    replaced = []
    for earlier, later in history.replaced:
        if later is None:
            replaced.append(ReplacedAnswer(earlier.answer, earlier.replaced_on, Change(earlier.content["replaced_by"])))
        elif later.is_rescan or substance_of(earlier.answer) != substance_of(later.answer):
            replaced_on = date.fromtimestamp(later.time).isoformat()
            replaced.append(ReplacedAnswer(earlier.answer, replaced_on, change_between(earlier, later)))
    return replaced


def substance_of(answer: Answer) -> tuple[object, ...]:
    numbers = answer.task.estimate_cells(answer)
    return answer.model, answer.model_version, answer.status, answer.call, numbers, answer.tiles, answer.tumor_mm2


def change_between(earlier: Record, later: Record) -> Change:
    if later.is_rescan:
        return Change.RESCAN
    if None not in (earlier.mpp, later.mpp) and earlier.mpp != later.mpp:
        return Change.SCALE
    if earlier.answer.depends_on_outline and earlier.outline_digest != later.outline_digest:
        return Change.OUTLINE
    if earlier.answer.model_version != later.answer.model_version:
        return Change.MODEL
    return Change.RUN


def write_earlier(out: Path, history: History) -> None:
    """Write a slide's earlier.csv, if any of its answers has been replaced."""
    if replaced := replaced_answers(history):
        table = slide_table(
            [item.answer for item in replaced],
            replaced=[item.replaced_on for item in replaced],
            replaced_by=[item.replaced_by.value for item in replaced],
        )
        write_csv(out / history.slide_id / EARLIER_TABLE, table)
