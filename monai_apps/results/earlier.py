"""The answers that a new outline of the tumour has replaced. They stay on record in the slide's folder."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from monai_apps.base.errors import UserError
from monai_apps.output.files import write_csv, write_text
from monai_apps.output.ownership import discard
from monai_apps.results import conversion
from monai_apps.results.stored_answers import answer_from_stored, answer_to_stored
from monai_apps.results.tables import slide_table
from monai_apps.tasks.answer import Answer

EARLIER_TABLE = "earlier.csv"
EARLIER_ANSWERS = ".earlier.answers.json"


@dataclass(frozen=True)
class ReplacedAnswer:
    """An answer that was given for an earlier outline."""

    answer: Answer
    replaced_on: str
    """The date, as 2027-01-31."""


@dataclass(frozen=True)
class EarlierAnswers:
    """One slide's replaced answers. The table shows them. Once a user has deleted it, no page shows them either."""

    slide_folder: Path

    @property
    def table(self) -> Path:
        return self.slide_folder / EARLIER_TABLE

    @property
    def store(self) -> Path:
        return self.slide_folder / EARLIER_ANSWERS

    def read(self) -> list[ReplacedAnswer]:
        if not self.table.is_file():
            return []
        if not self.store.is_file():
            rows = conversion.read_rows(self.table)
            return [ReplacedAnswer(conversion.answer_from_row(row), row["replaced"]) for row in rows]
        try:
            stored = json.loads(self.store.read_bytes())
            return [ReplacedAnswer(answer_from_stored(item["answer"]), item["replaced"]) for item in stored]
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{self.store} is damaged", "delete that file, and the table is read instead") from error

    def save(self, replaced: Sequence[ReplacedAnswer]) -> None:
        stored = [{"answer": answer_to_stored(item.answer), "replaced": item.replaced_on} for item in replaced]
        write_text(self.store, json.dumps(stored))

    def add(self, answers: Sequence[Answer]) -> None:
        """Keep answers that are replaced today."""
        if not answers:
            return
        replaced = self.read() + [ReplacedAnswer(answer, date.today().isoformat()) for answer in answers]
        self.save(replaced)
        dates = [item.replaced_on for item in replaced]
        write_csv(self.table, slide_table([item.answer for item in replaced], replaced=dates))

    def discard(self) -> None:
        discard([self.table, self.store])
